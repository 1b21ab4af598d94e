"""PQN's mathematics."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytest import approx
from scripts import KEY, Parts

from cleanrl import pqn, pqn_atari_envpool


def returns(reward, terminated, truncated, next_value, gamma, q_lambda):
    rollout = pqn.Transition(None, None, None, reward, terminated, truncated, None)
    return jax.jit(pqn.lambda_returns)(rollout, next_value, gamma, q_lambda)


def test_worked_returns():
    # The last is 1 + 0.9 * 3. The middle one is cut off: 1 + 0.9 * 2. The first is 1 + 0.9 * (0.5 * 2.8 + 0.5 * 1).
    found = returns(np.ones(3), np.zeros(3, bool), np.array([False, True, False]), np.array([1.0, 2, 3]), 0.9, 0.5)
    assert found.tolist() == approx([2.71, 2.8, 3.7])


@given(st.integers(0, 2**32), st.floats(0, 1, width=16), st.floats(0, 1, width=16))
def test_returns_are_the_weighted_mean_of_all_n_step_returns(seed, gamma, q_lambda):
    rng = np.random.default_rng(seed)
    (reward, next_value), (terminated, truncated) = rng.normal(size=(2, 8)), rng.random((2, 8)) < 0.2
    expected = np.zeros(8)
    for start in range(8):
        for t in range(start, 8):
            n = t - start
            last = terminated[t] or truncated[t] or t == 7
            n_step = (
                reward[start : t + 1] @ gamma ** np.arange(n + 1) + gamma ** (n + 1) * next_value[t] * ~terminated[t]
            )
            expected[start] += q_lambda**n * (1 if last else 1 - q_lambda) * n_step
            if last:
                break
    assert_allclose(returns(reward, terminated, truncated, next_value, gamma, q_lambda), expected, atol=1e-4)


def test_the_loss_is_over_the_actions_taken_in_real_steps():
    old = pqn.Transition(None, np.array([1, 0, 0]), None, None, None, None, np.array([True, True, False]))
    loss, metrics = pqn.pqn_loss(np.array([[9.0, 1], [2, 9], [99, 99]]), old, np.array([2.0, 5, 0]))
    assert (loss, metrics["losses/q_values"]) == (5, 1.5)


@pytest.mark.parametrize(
    "script, env_id, scales",
    [
        (pqn, "CartPole-v1", [120, 84]),
        (pqn, "gymnax/Breakout-MinAtar", [16, 128]),
        (pqn_atari_envpool, "Breakout-v5", [32 * 20 * 20, 64 * 9 * 9, 64 * 7 * 7, 512]),
    ],
)
def test_each_network_normalises_what_its_authors_do(script, env_id, scales):
    parts = Parts(script, script.Args(env_id=env_id))
    layers = jax.eval_shape(parts.network.init, KEY, parts.envs.first_obs)["params"]
    assert [layer["scale"].size for name, layer in layers.items() if name.startswith("LayerNorm")] == scales
