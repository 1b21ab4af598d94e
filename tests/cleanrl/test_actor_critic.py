"""The mathematics of DDPG, TD3 and SAC."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy.stats import norm
from scripts import jitted, same

from cleanrl import ddpg_continuous_action as ddpg
from cleanrl import sac_continuous_action as sac
from cleanrl import td3_continuous_action as td3

HALF_WIDTH, KEY = np.float32([1, 20]), jax.random.PRNGKey(3)


def prepare(script, **flags):
    """A state whose target networks differ from its networks, and a batch."""
    args, rng = script.Args(buffer_size=1, gamma=0.9, hidden_sizes=(32, 32), **flags), np.random.default_rng(0)
    (obs, next_obs), action = rng.normal(size=(2, 16, 3)), rng.uniform(-1, 1, (16, 2))
    actor = sac.GaussianActor(HALF_WIDTH, args.hidden_sizes) if script is sac else script.Actor(2, args.hidden_sizes)
    state = jitted(script.TrainState.initial, args, actor, obs)
    actor_weights, critics = (w._replace(target=optax.tree.scale(-2, w.target)) for w in state[:2])
    batch = script.Experience(obs, action, rng.normal(size=16), next_obs, np.arange(16) < 4)
    return args, actor, batch, state._replace(actor=actor_weights, critics=critics)


def mlp(params, *inputs):
    x = np.hstack(inputs)
    for i, layer in enumerate(params["params"].values()):
        x = (np.maximum(x, 0) if i else x) @ layer["kernel"] + layer["bias"]
    return x.squeeze()


def assert_critics_aim_at(next_value, batch, state, metrics):
    target = batch.reward + 0.9 * ~batch.terminated * next_value
    errors = [np.mean((mlp(params, batch.obs, batch.action) - target) ** 2) for params in state.critics.params]
    assert [metrics[f"losses/qf{i + 1}_loss"] for i in range(len(errors))] == approx(errors, rel=1e-4)
    assert metrics["losses/qf_loss"] == approx(np.mean(errors), rel=1e-4)


def test_ddpg_aims_at_the_target_critics_value_of_the_target_actors_action():
    args, actor, batch, state = prepare(ddpg)
    action = np.tanh(mlp(state.actor.target, batch.next_obs))
    _, metrics = jitted(ddpg.update_ddpg_critic, args, actor, batch, state)
    assert_critics_aim_at(mlp(state.critics.target[0], batch.next_obs, action), batch, state, metrics)


def test_td3_aims_at_the_lower_value_of_a_smoothed_action_within_the_bounds():
    args, actor, batch, state = prepare(td3, policy_noise=1.0, noise_clip=0.9)
    noise = np.clip(np.array(jax.random.normal(KEY, (16, 2))), -0.9, 0.9)
    unit = np.tanh(mlp(state.actor.target, batch.next_obs)) + noise
    assert (np.abs(unit) > 1).any(axis=0).all()
    action = np.clip(unit, -1, 1)
    _, metrics = jitted(td3.update_td3_critics, args, actor, batch, state, KEY)
    lower = np.min([mlp(params, batch.next_obs, action) for params in state.critics.target], axis=0)
    assert_critics_aim_at(lower, batch, state, metrics)


def test_the_actor_climbs_the_first_critic_and_then_the_targets_follow():
    args, actor, batch, state = prepare(td3, tau=0.25)
    after, metrics = jitted(td3.update_actor, args, actor, batch, state)
    before_value, after_value = (
        mlp(state.critics.params[0], batch.obs, np.tanh(mlp(s.actor.params, batch.obs))).mean() for s in (state, after)
    )
    assert metrics["losses/actor_loss"] == approx(-before_value, rel=1e-4)
    assert after_value > before_value
    assert same(after.critics.params, state.critics.params)
    for old, new in zip(state[:2], after[:2], strict=True):
        expected = jax.tree.map(lambda target, params: 0.75 * target + 0.25 * params, old.target, new.params)
        jax.tree.map(partial(assert_allclose, atol=1e-6), new.target, expected)


def test_the_squashed_density_is_the_slope_of_the_distribution_function(rng):
    mean, std, noise = np.array([0.3, -0.5]), np.array([0.5, 1.0]), rng.uniform(-2, 2, (9, 2))
    action, log_prob = map(np.float64, sac.squashed_gaussian(HALF_WIDTH, mean, np.log(std), noise))
    below, above = (norm(mean, std).cdf(np.arctanh(action + h / HALF_WIDTH)) for h in (-1e-4, 1e-4))
    assert_allclose(log_prob, np.log((above - below) / 2e-4).sum(axis=1), atol=1e-3)


def test_sac_adds_the_entropy_bonus_to_both_losses():
    args, actor, batch, state = prepare(sac, autotune=False, alpha=0.3)

    def soft_value(critics, obs, key):
        mean, spread = np.split(mlp(state.actor.params, obs), 2, axis=1)
        log_std = np.interp(np.tanh(spread), [-1, 1], [-5, 2])
        action, log_prob = sac.squashed_gaussian(HALF_WIDTH, mean, log_std, jax.random.normal(key, (16, 2)))
        return np.min([mlp(params, obs, action) for params in critics], axis=0) - 0.3 * np.array(log_prob)

    _, metrics = jitted(sac.update_sac_critics, args, actor, batch, state, KEY)
    assert_critics_aim_at(soft_value(state.critics.target, batch.next_obs, KEY), batch, state, metrics)
    _, metrics = jitted(sac.update_sac_actor, args, actor, batch, state, KEY)
    expected = -soft_value(state.critics.params, batch.obs, jax.random.split(KEY)[0]).mean()
    assert metrics == {"losses/actor_loss": approx(expected, rel=1e-4)}


@pytest.mark.parametrize("spread, direction", [(-9, 1), (0, -1)])
def test_alpha_starts_at_1_and_moves_against_the_entropy(spread, direction):
    args, actor, batch, state = prepare(sac)
    state.actor.params["params"]["Dense_2"]["bias"] = np.float32([0, 0, spread, spread])
    after, _ = jitted(sac.update_alpha, args, actor, batch, state, KEY)
    assert state.alpha(args) == 1
    assert after.log_alpha.params == approx(direction * args.q_lr, rel=1e-3)


def test_each_dimension_is_rescaled_to_its_own_bounds():
    envs = td3.UnitEnvs(td3.Args(env_id="probes:Skew-v0"), [1, 2, 3])
    actions = np.float32([[-1, 1], [1, -1], [0, -0.5]])
    # What the probe pays for [2, 100], [4.1, -100] and [3.05, -50].
    assert_allclose(jitted(envs.step, None, actions)[1].reward, [-4.5, -0.61, -0.2025], rtol=1e-5)


def test_descend_is_adam():
    params, grads = np.float32([1, 2]), np.float32([[0.5, -1e-3], [0.1, 4]])
    weights, adam = sac.Weights.initial(params), optax.adam(0.1, eps=1e-3)
    opt_state = adam.init(params)
    for grad in grads:
        change, opt_state = adam.update(grad, opt_state)
        weights, params = weights.descend(grad, 0.1, eps=1e-3), params + change
    assert_allclose(weights.params, params, rtol=1e-6)
