"""The mathematics of RPO, CrossQ and SAC for Atari."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scripts import KEY, jitted, train

from cleanrl import crossq_continuous_action as crossq
from cleanrl import rpo_continuous_action as rpo
from cleanrl import sac_atari


def test_rpo_perturbs_each_mean_uniformly():
    policy = rpo.perturb_mean(rpo.Policy(np.ones((5000, 2)), np.zeros(2)), 0.5, KEY)
    assert_allclose(np.quantile(policy.mean, [0, 0.25, 1], axis=0).T, [[0.5, 0.75, 1.5]] * 2, atol=0.02)
    assert abs(np.corrcoef(policy.mean.T)[0, 1]) < 0.05


def test_rpo_perturbs_in_the_loss_and_not_in_acting():
    # With weights that stand still, the divergence is that of the noise alone: half its variance of 1 / 3.
    run = train(rpo, env_id="Pendulum-v1", learning_rate=0.0, rpo_alpha=1.0, total_timesteps=6400)
    assert run.values("losses/old_approx_kl").mean() == approx(1 / 6, abs=0.03)


@pytest.mark.parametrize(
    "mean, std, corrected, expected",
    [(0, 1, False, [-1, 1]), (1, 4, True, [0, 1]), (-20, 0.1, True, [2, 8])],
    ids=["plain at first", "then as by the running moments", "within limits"],
)
def test_worked_renormalisation(mean, std, corrected, expected):
    running = crossq.RunningMoments(np.float32([mean]), np.float32([std**2]), np.int32(7))
    y, after = crossq.renormalise(np.float32([[1], [5]]), running, corrected)
    assert y.ravel().tolist() == approx(expected, abs=1e-3)
    assert np.hstack(after).tolist() == approx([0.99 * mean + 0.03, 0.99 * std**2 + 0.04, 8])


def test_the_gradient_of_renormalisation_passes_through_the_batchs_moments():
    running = crossq.RunningMoments(np.ones(1), np.ones(1), 0)
    gradient = jax.grad(lambda x: crossq.renormalise(x, running, True)[0].sum())(np.float32([[1], [2], [4]]))
    assert_allclose(gradient, 0, atol=1e-6)


def test_crossq_evaluates_both_actions_in_one_pass_and_stops_only_at_a_termination(rng):
    args = crossq.Args(hidden_sizes=(4,), critic_sizes=(4,), buffer_size=9, gamma=0.9)
    obs, next_obs, action = np.float32(rng.normal(size=(3, 6, 1)))
    batch = crossq.Experience(obs, action, np.ones(6), next_obs + 3, np.arange(6) < 3)
    actor = crossq.RenormalisedActor(args, 1)

    def outcome():
        state = crossq.TrainState.initial(args, actor, obs)
        next_action, log_prob = actor.apply(state.actor.variables(), batch.next_obs, KEY)
        joined = jnp.vstack([obs, batch.next_obs]), jnp.vstack([action, next_action])
        both, _ = crossq.Critics(args).apply(state.critics.variables(), *joined, mutable="moments")
        after, metrics = crossq.update_crossq_critics(args, actor, batch, state, KEY)
        return both, log_prob, metrics, crossq.update_crossq_actor(args, actor, batch, after, KEY)[0]

    both, log_prob, metrics, after = jitted(outcome)
    target = 1 + 0.9 * ~batch.terminated * (both[:, 6:].min(axis=0) - log_prob)
    assert metrics["losses/qf_loss"] == approx(np.mean((both[:, :6] - target) ** 2), rel=1e-5)
    critic, own = (part.moments["BatchRenorm_0"]["running"] for part in (after.critics, after.actor))
    assert (critic.passes, own.passes) == (1, 1)  # Each trains only in its own update.
    assert critic.mean[0] == approx(0.01 * np.vstack([obs, batch.next_obs]).mean())
    assert own.mean[0] == approx(0.01 * obs.mean())


def test_worked_updates_of_sac_for_atari():
    args = sac_atari.Args(gamma=0.5, target_entropy_scale=0.9)
    network = SimpleNamespace(apply=lambda table, obs: table[obs])
    weights = sac_atari.Weights.initial
    critics = weights([np.float32([[1, 2], [4, 0]]), np.float32([[3, 0], [2, 8]])])
    actor = weights(np.log(np.float32([[1, 1], [1, 3]])))
    state = sac_atari.TrainState(actor, critics, weights(np.float32(0)), buffer=None, key=KEY)
    batch = sac_atari.Experience(np.zeros(2, int), np.arange(2), np.ones(2), np.ones(2, int), np.arange(2) == 1)

    _, metrics = jitted(sac_atari.update_discrete_critics, args, network, batch, state)
    target = 1 + 0.5 * (0.25 * (2 - np.log(0.25)) + 0.75 * (0 - np.log(0.75)))
    assert metrics["losses/qf1_loss"] == approx(((1 - target) ** 2 + (2 - 1) ** 2) / 2)

    after, metrics = jitted(sac_atari.update_discrete_actor, args, network, batch, state)
    assert metrics["losses/actor_loss"] == approx(-(0.5 * 1 + 0.5 * 0 + np.log(2)) / 2)
    assert metrics["losses/alpha_loss"] == approx(0.1 * np.log(2) / 2, rel=1e-4)
    assert after.log_alpha.params < 0 < after.actor.params[0, 0] - after.actor.params[0, 1]
