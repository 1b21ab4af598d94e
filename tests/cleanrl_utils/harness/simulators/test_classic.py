"""Classic control in JAX: beside Gymnasium's, as the default, and in runs that began on EnvPool."""

from functools import cache
from math import pi

import gymnasium as gym
import jax
import numpy as np
import pytest
import toy
from scipy.stats import ks_2samp
from toy_runs import in_tmp_path  # noqa: F401

from cleanrl_utils.harness.backends import open_simulator
from cleanrl_utils.harness.simulators.classic import CLASSIC, open_classic

each_task = pytest.mark.parametrize("env_id", CLASSIC)
CAR = [-1.2, -0.07], [0.6, 0.07]
STATES = {  # the bounds of all that can occur, with the endings and the limits of speed
    "CartPole-v1": ([-2.6, -4, -0.25, -4], [2.6, 4, 0.25, 4]),
    "Acrobot-v1": ([-pi, -pi, -7, -14], [pi, pi, 7, 14]),
    "MountainCar-v0": CAR,
    "MountainCarContinuous-v0": CAR,
    "Pendulum-v1": ([-10, -8], [10, 8]),
}


def opened(env_id, copies=1, **flags):
    return open_simulator(toy.Args(env_id=env_id, **{"env_backend": "auto"} | flags), list(range(copies)))


@cache
def beside_gymnasium(env_id, **changes):
    """Each one's observations, rewards and terminations after a step from the same states. Actions exceed a Box."""
    rng = np.random.default_rng(0)
    twin = gym.make(env_id).unwrapped
    vars(twin).update(changes)
    states = np.float32(rng.uniform(*STATES[env_id], size=(2000, len(STATES[env_id][0]))))
    space = twin.action_space
    actions = np.float32(rng.uniform(-3, 3, (2000, 1))) if space.shape else rng.integers(space.n, size=2000)
    theirs = []
    for state, action in zip(states, actions, strict=True):
        twin.reset()
        twin.state = np.float64(state)
        theirs.append(twin.step(action)[:3])
    step = open_classic(env_id).step
    _, ours = jax.jit(jax.vmap(lambda state, action: step(None, state, action, 1, changes)))(states, actions)
    return ours[:3], [np.array(column) for column in zip(*theirs, strict=True)]


def assert_alike(ours, theirs):
    """To a few roundings of float32, in numbers of the size of the largest."""
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.float64(own), np.float64(other), rtol=0, atol=3e-6 * np.abs(other).max())


@each_task
def test_a_step_gives_gymnasiums_observation_reward_and_ending(env_id):
    ours, theirs = beside_gymnasium(env_id)
    assert_alike(ours, theirs)
    assert theirs[2].any() == (env_id != "Pendulum-v1")


@each_task
def test_the_spaces_and_first_observations_are_gymnasiums(env_id):
    ours, twin = opened(env_id, copies=2000), gym.make(env_id)
    assert ours.backend == "jax"
    assert (ours.observation_space, ours.action_space) == (twin.observation_space, twin.action_space)
    twin.reset(seed=0)
    theirs = np.array([twin.reset()[0] for _ in range(2000)])
    assert all(ks_2samp(*both).pvalue > 0.001 for both in zip(np.array(ours.first_obs).T, theirs.T, strict=True))


@each_task
def test_an_episode_is_truncated_at_gymnasiums_limit(env_id):
    task, limit = open_classic(env_id), gym.spec(env_id).max_episode_steps
    state, action = np.float32(STATES[env_id][0]), task.action_space.sample()
    truncated = jax.jit(lambda numbers: task.step(None, state, action, numbers, {})[1].truncated)
    assert truncated(np.array([limit - 1, limit])).tolist() == [False, True]
