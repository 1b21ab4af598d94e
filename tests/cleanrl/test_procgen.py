"""What the Procgen scripts add: the games, the IMPALA network, scaled rewards and gradients in parts."""

import dataclasses
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scripts import AGENT, KEY, Run, assert_close, each, first_state, jitted, play, random_rollout, same

from cleanrl import ppo
from cleanrl import ppo_procgen as procgen
from cleanrl_utils.harness import convolutions

GAMES = """bigfish bossfight caveflyer chaser climber coinrun dodgeball fruitbot heist jumper leaper maze miner ninja
    plunder starpilot"""
STAND_STILL = 4


@pytest.mark.parametrize("mode", ["easy", "hard"])
def test_all_16_games_open_by_their_plain_names(mode):
    for game in GAMES.split():
        envs = procgen.Envs(procgen.Args(env_id=game, distribution_mode=mode), [1])
        assert (envs.first_obs.shape, envs.first_obs.dtype, envs.num_actions) == ((1, 64, 64, 3), np.uint8, 15)
        assert {"env_name": game, "distribution_mode": mode == "hard"}.items() <= envs.pool.pools[0].config.items()


def test_a_time_limit_shows_the_final_image_and_a_death_terminates():
    envs = procgen.Envs(procgen.Args(env_id="maze"), [1])
    steps = play(envs, envs.handle, np.full((502, 1), STAND_STILL))[1]
    assert (np.flatnonzero(steps.truncated).tolist(), steps.terminated.any()) == ([499], False)
    assert same(steps.obs[499], envs.first_obs)
    assert not same(steps.obs[500], envs.first_obs)
    envs = procgen.Envs(procgen.Args(), [1])
    steps = play(envs, envs.handle, np.full((500, 1), STAND_STILL))[1]
    assert (steps.terminated.any(), steps.truncated.any()) == (True, False)


def test_the_seeds_choose_the_levels_and_held_out_ones_are_others():
    def levels(args, seeds):
        return procgen.Envs(args, seeds).pool.pools[0].reset()[1]["level_seed"].tolist()

    first, second, third = levels(procgen.Args(), [7, 8, 7])
    assert first == third != second
    args = procgen.Args(start_level=10, num_levels=3)
    assert set(levels(args, list(range(40)))) == {10, 11, 12}
    assert min(levels(procgen.held_out(args), list(range(40)))) > 12
    assert procgen.held_out(args).start_level == 13


@each([procgen])
def test_rewards_are_scaled_by_the_spread_of_the_discounted_returns(script, probe):
    envs = procgen.ScaledEnvs(probe("Count", {"pay": 5.0}, gamma=0.5), [1, 2])
    steps = play(envs, envs.begin(procgen.Moments.initial(())).handle, np.zeros((8, 2), int))[1]
    returns = [5, 7.5, 8.75] * 2
    expected = [10, *(5 / np.std(returns[:n]) for n in (2, 3)), 0, *(5 / np.std(returns[:n]) for n in (4, 5, 6)), 0]
    assert_allclose(steps.reward[:, 0], expected, rtol=2e-3)
    assert steps.raw_reward[:, 0].tolist() == [5, 5, 5, 0] * 2


def test_pooling_sends_the_gradient_of_a_tie_where_the_plain_one_does(rng):
    x = rng.integers(3, size=(2, 8, 6, 2)).astype(np.float32)
    plain = partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding=[(1, 1)] * 2)
    assert_close(*(jitted(jax.grad(lambda x, f=f: jnp.sum(f(x) ** 2)), x) for f in (convolutions.max_pool, plain)))


@pytest.mark.parametrize("norm_adv", [True, False])
def test_an_update_in_parts_equals_ppos(norm_adv):
    args = procgen.Args(num_envs=4, num_steps=35, num_minibatches=2, norm_adv=norm_adv, learning_rate=0.01)
    inputs = args, AGENT, first_state(args), *random_rollout(35, 4), 1.0, KEY  # 70 samples leave the third part short.
    assert_close(jitted(procgen.update, *inputs), jitted(ppo.update, *inputs))


@each([procgen])
def test_an_evaluation_reports_both_kinds_of_level(script, probe, monkeypatch):
    args = probe("Count", start_level=2, num_levels=3, eval_episodes=1)
    open_games = procgen.procgen_simulator

    def paying_the_first_level(args, seeds, **options):
        kwargs = {"probe": "probes:Count-v0", "kwargs": {"length": 1, "pay": options["start_level"]}}
        return open_games(dataclasses.replace(args, env_kwargs=kwargs), seeds, **options)

    monkeypatch.setattr(procgen, "procgen_simulator", paying_the_first_level)
    run = Run(procgen, args)
    assert (run.result["eval_returns"], run.result["held_out_returns"]) == ([2], [5])
    assert run.curves["eval/held_out_return"].tolist() == [[128, 5]]
