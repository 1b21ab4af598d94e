"""The bonus of Random Network Distillation."""

from types import SimpleNamespace

import jax
import numpy as np
from scripts import jitted, updates

from cleanrl import ppo_rnd_envpool as rnd


def test_the_discounted_sum_runs_over_time_in_each_environment_and_skips_resets():
    bonus, valid = np.float32([[1, 10], [2, 99], [4, 20]]), np.array([[1, 1], [1, 0], [1, 1]], bool)
    assert rnd.discounted_sums(bonus, valid, np.float32([2, 0]), 0.5).tolist() == [[2, 10], [3, 10], [5.5, 25]]


def test_the_bonuss_advantage_runs_through_an_ending():
    rollout = SimpleNamespace(int_value=np.float32([1, 99, 2]), valid=np.array([True, False, True]))
    args = rnd.Args(int_gamma=0.5, gae_lambda=0.5)
    first, _, last = rnd.non_episodic_gae(args, rollout, np.float32([3, 99, 1]), np.float32(4)).tolist()
    assert (first, last) == (3 + 0.5 * 2 - 1 + 0.25 * 1, 1 + 0.5 * 4 - 2)


def test_the_bonus_falls_for_frames_that_it_has_seen_and_stays_for_new_ones(monkeypatch, rng):
    monkeypatch.setattr(
        rnd, "nature_cnn", lambda _, activation=jax.nn.relu: lambda x: activation(rnd.dense(64)(x.reshape(len(x), -1)))
    )
    args = rnd.Args(
        num_envs=8, num_steps=1, num_minibatches=1, update_epochs=25, update_proportion=0.5, learning_rate=3e-4
    )
    seen, new = np.uint8(rng.integers(240, size=(2, 1, 4, 8, 8)) + rng.integers(16, size=(2, 8, 4, 8, 8)))  # two rooms
    agent = rnd.Agent(2)
    state, _ = jitted(rnd.initialise, args, agent, SimpleNamespace(first_obs=seen, handle=None))
    state = state._replace(
        frames=rnd.update_frame_moments(state.frames, np.vstack([seen, new])[:, -1], np.ones(16, bool))
    )
    zeros = np.zeros((1, 8), np.float32)
    old = rnd.Transition(0 * seen[None], zeros.astype(int), *[zeros] * 4, seen[None, :, -1], *[zeros] * 3, zeros == 0)
    after, _ = jitted(rnd.update, args, agent, state, rnd.Sample(old, zeros, zeros, zeros), 1.0, state.key)

    def bonus(state, obs):
        return jax.jit(rnd.prediction_errors)(state, state.params["predictor"], obs[:, -1]).mean()

    assert updates(after) == 25
    assert bonus(after, seen) < 0.1 * bonus(state, seen)
    assert bonus(after, new) > 0.5 * bonus(state, new)
