"""What the Procgen scripts add: the games, the IMPALA network, scaled rewards and gradients in parts."""

from functools import partial
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scripts import SCRIPTS, assert_close, curves, each, one_score, play, random_rollout, result

from cleanrl import ppo
from cleanrl import ppo_procgen as procgen
from cleanrl_utils.harness import convolutions
from cleanrl_utils.harness.device import jit_convolutions
from cleanrl_utils.harness.training.evaluation import Evaluator

GAMES = "bigfish bossfight caveflyer chaser climber coinrun dodgeball fruitbot heist jumper leaper maze miner ninja"
STAND_STILL = 4


@pytest.mark.parametrize("mode", ["easy", "hard"])
def test_all_16_games_open_by_their_plain_names(mode):
    for game in [*GAMES.split(), "plunder", "starpilot"]:
        envs = procgen.Envs(procgen.Args(env_id=game, distribution_mode=mode), [1])
        assert (envs.first_obs.shape, envs.first_obs.dtype, envs.num_actions) == ((1, 64, 64, 3), np.uint8, 15)
        assert (envs.pool.config["env_name"], envs.pool.config["distribution_mode"]) == (game, mode == "hard")


def test_a_time_limit_shows_the_final_image_and_a_death_terminates():
    envs = procgen.Envs(procgen.Args(env_id="maze"), [1])
    steps = play(envs, envs.handle, np.full((502, 1), STAND_STILL))[1]
    assert (np.flatnonzero(steps.truncated).tolist(), steps.terminated.any()) == ([499], False)
    assert np.array_equal(steps.obs[499], envs.first_obs)
    assert not np.array_equal(steps.obs[500], envs.first_obs)
    envs = procgen.Envs(procgen.Args(), [1])
    steps = play(envs, envs.handle, np.full((500, 1), STAND_STILL))[1]
    assert (steps.terminated.any(), steps.truncated.any()) == (True, False)


def test_the_seeds_choose_the_levels_and_held_out_ones_are_others():
    def levels(args, seeds):
        return procgen.Envs(args, seeds).pool.reset()[1]["level_seed"].tolist()

    first, second, third = levels(procgen.Args(), [7, 8, 7])
    assert first == third != second
    args = procgen.Args(start_level=10, num_levels=3)
    assert set(levels(args, list(range(40)))) == {10, 11, 12}
    assert min(levels(procgen.held_out(args), list(range(40)))) > 12
    assert procgen.held_out(args).start_level == 13


@pytest.mark.parametrize("script", [procgen])
def test_rewards_are_scaled_by_the_spread_of_the_discounted_returns(script, probe):
    envs = procgen.ScaledEnvs(probe("Count", {"pay": 5.0}, gamma=0.5), [1, 2])
    steps = play(envs, envs.begin(procgen.Moments.initial(())).handle, np.zeros((8, 2), int))[1]
    returns = [5, 7.5, 8.75] * 2
    expected = [10, *(5 / np.std(returns[:n]) for n in (2, 3)), 0, *(5 / np.std(returns[:n]) for n in (4, 5, 6)), 0]
    np.testing.assert_allclose(steps.reward[:, 0], expected, rtol=2e-3)
    assert steps.raw_reward[:, 0].tolist() == [5, 5, 5, 0] * 2


def test_the_network_has_its_published_size_and_first_weights():
    params = jax.eval_shape(procgen.Agent(15).init, jax.random.key(0), np.zeros((1, 64, 64, 3), np.uint8))
    assert sum(x.size for x in jax.tree.leaves(params)) == 626_256
    variables = jax.jit(procgen.Impala().init)(jax.random.key(0), np.zeros((1, 8, 8, 3)))
    layers = jax.device_get(variables["params"]).values()
    for part in ("kernel", "bias"):
        scaled = np.hstack([layer[part].ravel() * np.sqrt(layer["kernel"][..., 0].size) for layer in layers])
        assert (np.abs(scaled).max(), scaled.std()) == pytest.approx((1, 3**-0.5), rel=0.05)


@each(script for script in SCRIPTS if hasattr(script, "Impala"))
@pytest.mark.slow
def test_the_impala_network_equals_a_plain_one_with_its_gradients(script):
    obs = np.random.default_rng(0).integers(256, size=(33, 16, 16, 3), dtype=np.uint8)
    network, both_sides = script.Impala(), ((1, 1), (1, 1))
    params = jax.jit(network.init)(jax.random.key(0), obs[:1])

    def plain(params, obs):
        def conv(x, name):
            layer = params["params"][name]
            return nn.Conv(len(layer["bias"]), (3, 3), padding=both_sides).apply({"params": layer}, x)

        x = obs / 255
        for stage in range(3):
            x = nn.max_pool(conv(x, f"entry_{stage}"), (3, 3), (2, 2), both_sides)
            for i in (0, 2):
                x += conv(nn.relu(conv(nn.relu(x), f"block_{stage}_{i}")), f"block_{stage}_{i + 1}")
        dense = params["params"]["dense"]
        return nn.relu(nn.relu(x.reshape(33, -1)) @ dense["kernel"] + dense["bias"])

    def with_gradients(apply):
        outputs, backward = jax.vjp(lambda params: apply(params, obs), params)
        return jax.tree.leaves((outputs, backward(outputs)))

    fast = jit_convolutions(lambda: with_gradients(network.apply))()
    for ours, theirs in zip(fast, jax.jit(lambda: with_gradients(plain))(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def test_pooling_sends_the_gradient_of_a_tie_where_the_plain_one_does():
    x = np.random.default_rng(0).integers(3, size=(2, 8, 6, 2)).astype(np.float32)
    plain = partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
    assert_close(*(jax.jit(jax.grad(lambda x, f=f: jnp.sum(f(x) ** 2)))(x) for f in (convolutions.max_pool, plain)))


@pytest.mark.parametrize("norm_adv", [True, False])
def test_an_update_in_parts_equals_ppos(norm_adv):
    args = procgen.Args(num_envs=4, num_steps=35, num_minibatches=2, norm_adv=norm_adv, learning_rate=0.01)
    agent, (rollout, advantage) = ppo.Agent(3, (64, 64)), random_rollout(35, 4)  # 70 samples leave the third part short
    state = jax.jit(lambda obs: procgen.initialise(args, agent, SimpleNamespace(first_obs=obs)))(rollout.obs[0])
    updates = [jax.jit(partial(update, args, agent)) for update in (procgen.update, ppo.update)]
    assert_close(*(update(state, rollout, advantage, 1.0, state.key) for update in updates))


@pytest.mark.parametrize("script", [procgen])
def test_an_evaluation_reports_both_kinds_of_level(script, probe, tmp_path, monkeypatch):
    monkeypatch.setattr(Evaluator, "evaluate", lambda _, args, **others: one_score(args.start_level))
    procgen.train(probe("Count", start_level=2, num_levels=3, eval_episodes=1))
    assert (result(tmp_path)["eval_returns"], result(tmp_path)["held_out_returns"]) == ([2], [5])
    assert curves(tmp_path)["eval/held_out_return"].tolist() == [[128, 5]]
