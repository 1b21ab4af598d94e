"""What mappo.py adds to PPO."""

from functools import partial

import games
import imageio.v2 as imageio
import jax
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats
from scripts import (
    KEY,
    Parts,
    among_seeds,
    assert_close,
    edited_copy,
    exported,
    generators,
    jitted,
    refused,
    result,
    train,
)
from selection import slow

from cleanrl import mappo
from cleanrl_utils import load_policy

FAST = {"num_envs": 4, "update_epochs": 2, "total_timesteps": 64 * 150, "learning_rate": 1e-2, "clip_vloss": False}

SIDE_BY_SIDE = {"env_id": "games:SideBySide"}

ABSENT = np.nan


def learned_values(**flags):
    """The trained critic's values [steps, agents] in a copy's first steps."""
    learning = {"gamma": 0.9, "gae_lambda": 0.0, "total_timesteps": 64 * 300, "norm_obs": False}
    run = train(mappo, **FAST | learning | flags)
    parts = Parts(mappo, run.args, range(4))
    _, (rollout, _) = parts.jit(mappo.collect)(run.state, parts.initialise()[1], KEY)
    mean, deviation = run.state.normaliser.value_scale(run.args)
    return np.where(rollout.valid, mean + deviation * rollout.value, ABSENT)[:5, 0]


@given(generators)
def test_late_rewards_go_to_the_last_step_before_them(rng):
    reward, valid = np.float32(rng.normal(size=12)), rng.random(12) < 0.5
    expected = reward.copy()
    for t in np.flatnonzero(~valid):
        for last in np.flatnonzero(valid[:t])[-1:]:
            expected[last] += 0.9 ** (t - last) * reward[t]
    assert_close(jax.jit(mappo.credit_late_rewards)(reward, valid, 0.9)[valid], expected[valid])


@pytest.mark.parametrize("num_steps", [2, slow(1), slow(3), slow(7)])
def test_a_last_step_is_learned_from_once_with_all_its_late_rewards_wherever_the_rollouts_end(num_steps):
    scripts = {"early": "e", "back": "pe--e", "cut": "pc", "late": "---e", "long": "pppppe"}
    flags = {"num_envs": 10, "num_minibatches": 1, "gamma": 0.9, "gae_lambda": 0.0, "hidden_sizes": (2,)}
    args = mappo.Args(env_id="games:Scripted", env_kwargs=scripts, num_steps=num_steps, **flags)
    parts = Parts(mappo, args, seeds=range(10))  # which show the clock at their first time limit
    state, env_state = parts.initialise()
    collect = parts.jit(mappo.collect)
    estimate = jax.jit(partial(mappo.estimate_advantages, parts.args, parts.network))
    found = []
    for _ in range(42 // num_steps):  # six episodes
        env_state, (rollout, episodes) = collect(state, env_state, KEY)
        steps, value, advantage, carried = jax.device_get(estimate(state, rollout, env_state, episodes.over))
        state = state._replace(buffer=carried)
        for at in zip(*np.nonzero(steps.valid & steps.terminated), strict=True):
            found.append((parts.envs.names[at[2]], steps.obs.features[at].item(), (value + advantage)[at]))
    lives = [("early", 0, 6), ("back", 1, 4), ("back", 4, 6), ("cut", 1, 6), ("late", 3, 6), ("long", 5, 6)]
    expected = [(name, t, approx(sum(0.9**i * (t + i + 1) for i in range(end - t)), 1e-5)) for name, t, end in lives]
    assert sorted(found) == sorted(expected * 60, key=lambda row: row[:2])


@pytest.mark.slow
def test_an_agent_learns_to_pay_for_a_prize_that_comes_rollouts_after_it_has_left():
    flags = FAST | {"num_steps": 2, "num_envs": 8, "total_timesteps": 16 * 300, "eval_episodes": 2, "eval_greedy": True}
    run = train(mappo, env_id="games:Gate", env_kwargs={"delay": 5}, **flags)
    assert run.result["eval_agent_returns"] == {"scout": 9, "runner": 10}


@pytest.mark.slow
def test_the_step_that_restarts_a_game_for_a_curriculum_is_not_learned_from():
    parts = Parts(mappo, mappo.Args(env_id="games:Scripted", env_kwargs={"red": "pe"}, num_envs=2, num_steps=4))
    parts.envs.set_attr("scripts", {"red": "ppe"})
    state, env_state = parts.initialise()
    _, (rollout, _) = parts.jit(mappo.collect)(state, env_state, KEY)
    assert rollout.valid[:, 0, 0].tolist() == [False, True, True, True]


def time_limit_after(inputs, reward, terminated=(0, 0, 0), gamma=0.9, episodes=10):
    """Of one agent in one copy, whose third step is cut off in each episode."""
    truncated, terminated = (np.reshape(x, (3, 1, 1)) != 0 for x in [(0, 0, 1), terminated])
    reward, inputs = np.float32(reward).reshape(3, 1, 1), np.float32(inputs).reshape(4, 1, 1, -1)
    rollout = mappo.Transition(*[None] * 4, reward, terminated, truncated, np.ones((3, 1, 1), bool), lstm_states={})
    time_limit = mappo.TimeLimit.initial(inputs[0])
    for _ in range(episodes):
        time_limit = time_limit.merge(rollout, inputs, gamma)
    return time_limit


def test_a_few_time_limits_show_no_clock():
    assert time_limit_after([0, 1, 2, 3], [1, 1, 1], episodes=3).worth(np.float32([5])) == 5


@pytest.mark.parametrize("inputs, worth", [([0, 1, 2, 3], 0), ([3, 2, 1, 0], 0), (np.eye(4), 0), ([0, 2, 1, 2], 5)])
def test_a_time_limit_that_the_critic_can_see_is_worth_nothing(inputs, worth):
    assert time_limit_after(inputs, [1, 1, 1]).worth(np.float32([5])) == worth


@pytest.mark.parametrize(
    "reward, terminated, gamma, bounds",
    [([1, -2, 0], [0, 0, 0], 0.9, [-20, 10]), ([3, 0, 0], [1, 0, 0], 0.9, [0, 3]), ([0, 0, 1], [0, 0, 0], 1, [0, 99])],
)
def test_any_other_is_worth_no_more_than_the_rewards_allow(reward, terminated, gamma, bounds):
    assert_close(time_limit_after([0] * 4, reward, terminated, gamma).worth(np.float32([-99, 99])), bounds)


@pytest.mark.slow
def test_values_stay_within_the_rewards_of_a_game_that_shows_its_clock():
    run = train(mappo, env_id="jax_games:Clock", env_backend="jax", **FAST)
    assert run.recent("charts/time_limit_seen", 1) == 1
    assert run.recent("losses/values", 5) == approx(np.mean(0.99 ** np.arange(7)), abs=0.02)


def test_padding_adds_nothing_to_a_policys_log_probability_or_entropy():
    logits = np.float32([[[[0.0, 1.0, -1e8], [0.0, -1e8, -1e8]]]])
    policy = mappo.Policy(logits, np.float32([[[0.5, 7]]]), np.float32([[-1, 3]]), np.array([[True, False]]))
    action = mappo.Action(discrete=np.array([[[1, 0]]]), continuous=np.float32([[[0.2, 99]]]))
    choice, number = stats.bernoulli(np.e / (1 + np.e)), stats.norm(0.5, np.exp(-1))
    assert_close(policy.log_prob(action), choice.logpmf(1) + number.logpdf(0.2))
    assert_close(policy.entropy(), choice.entropy() + number.entropy())


@pytest.mark.slow
def test_each_agent_has_its_own_values_though_they_end_apart_and_in_different_ways():
    agents = {
        "cut_0": ["probes:AB-v0", {}, 0],
        "ended_0": ["probes:AB-v0", {"terminate": True}, 0],
        "late_0": ["probes:AB-v0", {}, 1],
        "long_0": ["probes:Count-v0", {"length": 1}, 3],
    }
    _ = ABSENT
    expected = [[9, 0.9, _, _], [10, 1, 9, _], [_, _, 10, _], [_, _, _, 1], [_, _, _, _]]
    assert_allclose(learned_values(env_kwargs=agents, central_critic=False, **SIDE_BY_SIDE), expected, rtol=0.02)


@pytest.mark.parametrize(
    "kwargs, bootstrap, early, late",
    [
        ({}, True, [0.9, 1], [9, 10, 10, 10]),
        slow({"max_steps": 2}, False, [0.9, 1], [0.9, 1]),
        slow({"max_steps": 2, "wins_at": 2}, True, [0.9, 1], [0.9, 1]),  # A win at the time limit is a termination.
        slow({"bonus": 2.0}, True, [3.978, 4.42], [9, 10, 10, 10]),  # 4.42 is 1 + 0.9 * 2 + 0.81 * 2.
    ],
)
def test_a_central_critic_bootstraps_jaxmarls_unmarked_time_limit_unless_told_not_to(kwargs, bootstrap, early, late):
    flags = {"env_id": "jax_games:AB", "env_backend": "jax", "num_steps": 15}  # whole episodes
    values = learned_values(env_kwargs=kwargs, bootstrap=bootstrap, **flags)
    assert_allclose(values[:3, 0], [*early, ABSENT], rtol=0.02)
    assert_allclose(values[: len(late) + 1, 1], [*late, ABSENT], rtol=0.02)


@pytest.mark.parametrize("backend", ["gymnasium", slow("subprocess")])
def test_each_agents_episodes_are_logged_and_an_absent_one_enters_no_statistic(backend):
    agents = {
        "short": ["probes:Count-v0", {"length": 1}, 0],
        "long": ["probes:Count-v0", {}, 0],
        "late": ["probes:Count-v0", {"length": 2, "pay": 4.0}, 1],
        "never": ["probes:Count-v0", {}, 99],
    }
    flags = {"env_backend": backend, "num_envs": 4, "num_steps": 2, "total_timesteps": 64, "eval_episodes": 3}
    run = train(mappo, env_kwargs=agents, **SIDE_BY_SIDE, **flags)
    steps = [step for step in range(64) if 8 < step % 16 <= 12]
    for tag, value in {"length": 3, "return": 4, "return-short": 1, "return-long": 3, "return-late": 8}.items():
        assert run.curves[f"charts/episodic_{tag}"].tolist() == [[step, value] for step in steps]
    assert not [tag for tag in run.curves if "never" in tag]
    assert run.result["eval_returns"] == [4] * 3
    assert run.result["eval_agent_returns"] == {"short": 1, "long": 3, "late": 8}
    normaliser = run.state.normaliser
    assert normaliser.features.seen.tolist() == normaliser.values.seen.tolist() == [16, 48, 32, 0]


@pytest.mark.slow
def test_one_agents_large_rewards_do_not_drown_anothers_who_has_its_own_network():
    def small_ones_actor(pay):
        agents = {"small": ["probes:Offset-v0", {}, 0], "large": ["probes:Count-v0", {"pay": pay}, 0]}
        flags = {"sharing": "none", "max_grad_norm": 1e9, "total_timesteps": 32, "env_kwargs": agents}
        return train(mappo, **SIDE_BY_SIDE, **flags).state.params["params"]["actor_0"]

    assert_close(small_ones_actor(1.0), small_ones_actor(1000.0))


def test_an_agent_that_never_joins_is_not_learned_from():
    agents = {"here": ["probes:Count-v0", {}, 0], "never": ["probes:Count-v0", {}, 99]}
    params = train(mappo, env_kwargs=agents, sharing="none", **SIDE_BY_SIDE).state.params["params"]
    has_moved = {name: bool(params[name]["Dense_1"]["bias"].any()) for name in params if name != "log_std"}
    assert has_moved == {"actor_0": True, "critic_0": True, "actor_1": False, "critic_1": False}


@pytest.mark.parametrize(
    "central_critic, has_state, explained, remark",
    [
        (True, True, 1, "also reads the global state"),
        slow(True, False, 1, "also reads all observations"),
        slow(False, True, 0, "reads its own agent's observation alone"),
    ],
)
def test_only_a_central_critic_explains_a_secret(central_critic, has_state, explained, remark):
    flags = FAST | {"central_critic": central_critic, "total_timesteps": 64 * 60}
    run = train(mappo, env_id="games:Secret", env_kwargs={"has_state": has_state}, **flags)
    assert run.recent("losses/explained_variance", 5) == approx(explained, abs=0.05)
    assert remark in run.output


@pytest.mark.parametrize("sharing, sizes", [("all", (3,)), ("team", (2, 1)), ("none", (1, 1, 1))])
def test_a_change_to_one_network_reaches_those_who_share_it(sharing, sizes):
    agents = dict.fromkeys(["red_0", "blue_0", "red_1"], ("probes:AB-v0", {}, 0))
    parts = Parts(mappo, mappo.Args(env_kwargs=agents, sharing=sharing, hidden_sizes=(4,), **SIDE_BY_SIDE))
    envs, network = parts.envs, parts.network
    inputs = envs.first_obs, {"actor": None, "critic": None}, ~envs.first_obs.acting
    params = jax.tree.map(np.zeros_like, jitted(network.init, KEY, *inputs))
    params["params"]["critic_0"]["Dense_1"]["bias"] += 1
    _, values, _ = jitted(network.apply, params, *inputs)
    assert (envs.names, envs.group_sizes) == (["red_0", "red_1", "blue_0"], sizes)
    assert values[0].tolist() == [1] * sizes[0] + [0] * (3 - sizes[0])


@pytest.mark.slow
def test_one_network_serves_agents_whose_spaces_differ():
    agents = {
        "box": ["probes:Skew-v0", {}, 0],
        "choice": ["probes:Offset-v0", {}, 0],
        "cue": ["probes:ContinuousCue-v0", {"delay": 0}, 0],
        "nested": ["probes:Nested-v0", {"length": 1}, 0],
    }
    flags = FAST | {"num_envs": 8, "total_timesteps": 128 * 100, "eval_episodes": 10, "eval_greedy": True}
    run = train(mappo, env_kwargs=agents, **SIDE_BY_SIDE, **flags)
    scores = {"box": 0, "choice": 1, "cue": 1, "nested": 1}
    assert run.result["eval_agent_returns"] == approx(scores, abs=0.03)
    outputs = exported(run.folder).get_outputs()
    assert [output.name for output in outputs] == [f"action.{name}" for name in agents]


@pytest.mark.parametrize("masks", ["infos", slow("undeclared")])
def test_masks_are_heeded_in_training_and_by_the_policy_in_a_plain_loop(masks):
    flags = FAST | {"log_info": ("is_success",), "total_timesteps": 64 * 60}
    run = train(mappo, env_id="games:Doors", env_kwargs={"masks": masks}, **flags)
    assert run.recent("info/is_success", 100) > 0.95
    policy, game = load_policy(run.folder, greedy=True), games.Doors(masks)
    for seed in range(10):
        obs, infos = game.reset(seed)
        assert policy(obs, infos if masks == "infos" else None) == game.last
    assert policy({0: obs[0], "extra": 1}, infos if masks == "infos" else None) == {0: game.last[0]}
    with refused("mask=infos" if masks == "infos" else "takes no `mask`"):
        policy(obs, None if masks == "infos" else infos)


@pytest.mark.slow
def test_an_actor_that_reads_the_global_state_does_not_load_as_if_it_did_not(tmp_path):
    copy = edited_copy(mappo, tmp_path, {'"actor", own,': '"actor", jnp.dstack([own, whole_game(obs)]),'})
    run = train(copy, env_id="games:Secret")
    with refused("read the game's global state"):
        load_policy(run.folder)


@pytest.mark.slow
def test_smax_is_played_with_its_masks_and_global_state_and_recorded():
    task = {"env_id": "jaxmarl/HeuristicEnemySMAX", "env_kwargs": {"scenario": "3m"}, "log_info": ("is_success",)}
    run = train(mappo, eval_episodes=1, eval_max_steps=4, capture_video=True, **task)
    assert "get_avail_actions" in run.output
    assert "reads the global state" in run.output
    assert not run.values("info/is_success").any()  # Random play loses.
    frames = imageio.mimread(run.folder / "videos/128.mp4")
    assert not np.array_equal(frames[0], frames[-1])


@pytest.mark.slow
def test_a_seed_among_several_learns_as_it_does_alone():
    among, alone = among_seeds(mappo, env_id="games:Doors", eval_episodes=4)
    assert result(among)["eval_agent_returns"] == alone.result["eval_agent_returns"]
