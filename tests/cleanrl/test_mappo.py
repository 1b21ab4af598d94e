"""What mappo.py adds to PPO."""

from functools import partial

import games
import imageio.v2 as imageio
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scripts import assert_close, checkpoint, curves, edited_copy, quick, result

from cleanrl import mappo
from cleanrl_utils import export, load_policy
from cleanrl_utils.harness.envs import first_env_state
from cleanrl_utils.harness.errors import UserError

FAST = {"num_envs": 4, "update_epochs": 2, "total_timesteps": 64 * 150, "learning_rate": 1e-2, "clip_vloss": False}
AB = FAST | {"gamma": 0.9, "gae_lambda": 0.0, "total_timesteps": 64 * 300, "norm_obs": False}
SIDE_BY_SIDE = {"env_id": "games:SideBySide"}
JAX_AB = {"env_id": "jax_games:AB", "env_backend": "jax"}
ABSENT = np.nan


def first_episode(args, state):
    """The critic's values [steps, agents] in a copy's first steps."""
    envs = mappo.Envs(args, list(range(args.num_envs)))
    collect = jax.jit(partial(mappo.collect, args, mappo.make_network(args, envs), envs))
    _, (rollout, _) = collect(state, first_env_state(envs), state.key)
    mean, deviation = state.normaliser.value_scale(args)
    return np.where(rollout.valid, mean + deviation * rollout.value, ABSENT)[:5, 0]


@given(st.integers(0, 2**32).map(np.random.default_rng))
def test_late_rewards_go_to_the_last_step_before_them(rng):
    reward, valid = np.float32(rng.normal(size=12)), rng.random(12) < 0.5
    expected = reward.copy()
    for t in np.flatnonzero(~valid):
        for last in np.flatnonzero(valid[:t])[-1:]:
            expected[last] += 0.9 ** (t - last) * reward[t]
    assert_close(jax.jit(mappo.credit_late_rewards)(reward, valid, 0.9)[valid], expected[valid])


def test_padding_adds_nothing_to_a_policys_log_probability_or_entropy():
    logits = np.float32([[[[0.0, 1.0, -1e8], [0.0, -1e8, -1e8]]]])
    policy = mappo.Policy(logits, np.float32([[[0.5, 7]]]), np.float32([[-1, 3]]), np.array([[True, False]]))
    action = mappo.Action(discrete=np.array([[[1, 0]]]), continuous=np.float32([[[0.2, 99]]]))
    choice, number = stats.bernoulli(np.e / (1 + np.e)), stats.norm(0.5, np.exp(-1))
    assert_close(policy.log_prob(action), choice.logpmf(1) + number.logpdf(0.2))
    assert_close(policy.entropy(), choice.entropy() + number.entropy())


def test_each_agent_has_its_own_values_though_they_end_apart_and_in_different_ways(tmp_path, optimised):
    agents = {
        "cut_0": ["probes:AB-v0", {}, 0],
        "ended_0": ["probes:AB-v0", {"terminate": True}, 0],
        "late_0": ["probes:AB-v0", {}, 1],
        "long_0": ["probes:Count-v0", {"length": 1}, 3],
    }
    args = quick(mappo, tmp_path, env_kwargs=agents, central_critic=False, **SIDE_BY_SIDE, **AB)
    expected = np.full((5, 4), ABSENT)
    expected[:2, 0], expected[:2, 1], expected[1:3, 2], expected[3, 3] = (9, 10), (0.9, 1), (9, 10), 1
    np.testing.assert_allclose(first_episode(args, mappo.train(args)), expected, rtol=0.02)


@pytest.mark.parametrize(
    ("kwargs", "early", "late"),
    [
        ({}, [0.9, 1], [9, 10, 10, 10]),
        # A win at the time limit is a termination. The last step of `early` is worth 1 + 0.9 * 2 + 0.81 * 2.
        pytest.param({"max_steps": 2, "wins_at": 2}, [0.9, 1], [0.9, 1], marks=pytest.mark.slow),
        pytest.param({"bonus": 2.0}, [3.978, 4.42], [9, 10, 10, 10], marks=pytest.mark.slow),
    ],
)
def test_a_central_critic_bootstraps_jaxmarls_unmarked_time_limit(tmp_path, optimised, kwargs, early, late):
    args = quick(mappo, tmp_path, env_kwargs=kwargs, **JAX_AB, **AB | {"num_steps": 15})  # whole episodes
    values = first_episode(args, mappo.train(args))
    np.testing.assert_allclose(values[:3, 0], [*early, ABSENT], rtol=0.02)
    np.testing.assert_allclose(values[: len(late) + 1, 1], [*late, ABSENT], rtol=0.02)


@pytest.mark.parametrize("backend", ["gymnasium", pytest.param("subprocess", marks=pytest.mark.slow)])
def test_each_agents_episodes_are_logged_and_an_absent_one_enters_no_statistic(tmp_path, backend):
    agents = {
        "short": ["probes:Count-v0", {"length": 1}, 0],
        "long": ["probes:Count-v0", {}, 0],
        "late": ["probes:Count-v0", {"length": 2, "pay": 4.0}, 1],
        "never": ["probes:Count-v0", {}, 99],
    }
    flags = {"env_backend": backend, "num_envs": 4, "num_steps": 2, "total_timesteps": 64, "eval_episodes": 3}
    state = mappo.train(quick(mappo, tmp_path, env_kwargs=agents, **SIDE_BY_SIDE, **flags))
    logged = curves(tmp_path)
    steps = [16 * episode + 8 + copy for episode in range(4) for copy in range(1, 5)]
    for tag, value in {"length": 3, "return": 4, "return-short": 1, "return-long": 3, "return-late": 8}.items():
        assert logged[f"charts/episodic_{tag}"].tolist() == [[step, value] for step in steps]
    assert not [tag for tag in logged if "never" in tag]
    assert result(tmp_path)["eval_returns"] == [4] * 3
    assert result(tmp_path)["eval_agent_returns"] == {"short": 1, "long": 3, "late": 8}
    assert state.normaliser.features.seen.tolist() == state.normaliser.values.seen.tolist() == [16, 48, 32, 0]


@pytest.mark.slow
def test_without_bootstrapping_a_time_limit_is_a_termination(tmp_path, optimised):
    args = quick(mappo, tmp_path, env_kwargs={"max_steps": 2}, bootstrap=False, **JAX_AB, **AB)
    np.testing.assert_allclose(first_episode(args, mappo.train(args))[:2, 1], [0.9, 1], rtol=0.02)


@pytest.mark.slow
def test_one_agents_large_rewards_do_not_drown_anothers_who_has_its_own_network(tmp_path):
    def small_ones_actor(pay):
        agents = {"small": ["probes:Offset-v0", {}, 0], "large": ["probes:Count-v0", {"pay": pay}, 0]}
        flags = {"sharing": "none", "max_grad_norm": 1e9, "total_timesteps": 32, "env_kwargs": agents}
        return mappo.train(quick(mappo, tmp_path / str(pay), **SIDE_BY_SIDE, **flags)).params["params"]["actor_0"]

    assert_close(small_ones_actor(1.0), small_ones_actor(1000.0))


def test_an_agent_that_never_joins_is_not_learned_from(tmp_path):
    agents = {"here": ["probes:Count-v0", {}, 0], "never": ["probes:Count-v0", {}, 99]}
    args = quick(mappo, tmp_path, env_kwargs=agents, sharing="none", **SIDE_BY_SIDE)
    params = mappo.train(args).params["params"]
    has_moved = {name: bool(params[name]["Dense_1"]["bias"].any()) for name in params if name != "log_std"}
    assert has_moved == {"actor_0": True, "critic_0": True, "actor_1": False, "critic_1": False}


@pytest.mark.parametrize(
    ("central_critic", "has_state", "explained", "remark"),
    [
        (True, True, 1, "also reads the global state"),
        pytest.param(True, False, 1, "also reads all observations", marks=pytest.mark.slow),
        pytest.param(False, True, 0, "reads its own agent's observation alone", marks=pytest.mark.slow),
    ],
)
def test_only_a_central_critic_explains_a_secret(tmp_path, capsys, central_critic, has_state, explained, remark):
    flags = FAST | {"central_critic": central_critic, "total_timesteps": 64 * 60}
    mappo.train(quick(mappo, tmp_path, env_id="games:Secret", env_kwargs={"has_state": has_state}, **flags))
    assert curves(tmp_path)["losses/explained_variance"][-5:, 1].mean() == pytest.approx(explained, abs=0.05)
    assert remark in capsys.readouterr().out


@pytest.mark.parametrize(("sharing", "sizes"), [("all", (3,)), ("team", (2, 1)), ("none", (1, 1, 1))])
def test_a_change_to_one_network_reaches_those_who_share_it(sharing, sizes):
    agents = dict.fromkeys(["red_0", "blue_0", "red_1"], ("probes:AB-v0", {}, 0))
    args = mappo.Args(env_kwargs=agents, sharing=sharing, hidden_sizes=(4,), **SIDE_BY_SIDE)
    envs = mappo.Envs(args, [1])
    network = mappo.make_network(args, envs)
    params = jax.tree.map(lambda x: np.zeros(x.shape), jax.eval_shape(network.init, jax.random.key(0), envs.first_obs))
    params["params"]["critic_0"]["Dense_1"]["bias"] += 1
    _, values = jax.jit(network.apply)(params, envs.first_obs)
    assert (envs.names, envs.group_sizes) == (["red_0", "red_1", "blue_0"], sizes)
    assert values[0].tolist() == [1] * sizes[0] + [0] * (3 - sizes[0])


@pytest.mark.slow
def test_one_network_serves_agents_whose_spaces_differ(tmp_path, optimised):
    import onnxruntime

    agents = {
        "box": ["probes:Skew-v0", {}, 0],
        "choice": ["probes:Offset-v0", {}, 0],
        "cue": ["probes:ContinuousCue-v0", {"delay": 0}, 0],
        "nested": ["probes:Nested-v0", {"length": 1}, 0],
    }
    flags = FAST | {"num_envs": 8, "total_timesteps": 128 * 100, "eval_episodes": 10, "eval_greedy": True}
    mappo.train(quick(mappo, tmp_path / "run", env_kwargs=agents, **SIDE_BY_SIDE, **flags))
    scores = {"box": 0, "choice": 1, "cue": 1, "nested": 1}
    assert result(tmp_path / "run")["eval_agent_returns"] == pytest.approx(scores, abs=0.03)
    export.main([str(tmp_path / "run"), "--out", str(tmp_path / "policy.onnx")])
    outputs = onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_outputs()
    assert [output.name for output in outputs] == [f"action.{name}" for name in agents]


@pytest.mark.parametrize("masks", ["infos", pytest.param("undeclared", marks=pytest.mark.slow)])
def test_masks_are_heeded_in_training_and_by_the_policy_in_a_plain_loop(tmp_path, optimised, masks):
    flags = FAST | {"log_info": ("is_success",), "total_timesteps": 64 * 60}
    mappo.train(quick(mappo, tmp_path, env_id="games:Doors", env_kwargs={"masks": masks}, **flags))
    assert curves(tmp_path)["info/is_success"][-100:, 1].mean() > 0.95
    policy, game = load_policy(tmp_path, greedy=True), games.Doors(masks)
    for seed in range(10):
        obs, infos = game.reset(seed)
        assert policy(obs, infos if masks == "infos" else None) == game.last
    assert policy({0: obs[0], "extra": 1}, infos if masks == "infos" else None) == {0: game.last[0]}
    with pytest.raises(UserError, match="mask=infos" if masks == "infos" else "take no `mask`"):
        policy(obs, None if masks == "infos" else infos)


@pytest.mark.slow
def test_an_actor_that_reads_the_global_state_does_not_load_as_if_it_did_not(tmp_path):
    copy = edited_copy(mappo, tmp_path, {'"actor", own,': '"actor", jnp.dstack([own, whole_game(obs)]),'})
    copy.train(quick(copy, tmp_path / "run", env_id="games:Secret"))
    with pytest.raises(UserError, match="read the game's global state"):
        load_policy(tmp_path / "run")


@pytest.mark.slow
def test_a_seed_among_several_learns_as_it_does_alone(tmp_path):
    flags = {"env_id": "games:Doors", "total_timesteps": 32, "eval_episodes": 4}
    mappo.train(quick(mappo, tmp_path, seed=4, num_seeds=2, **flags))
    mappo.train(quick(mappo, tmp_path / "alone", seed=5, **flags))
    assert_close(*(checkpoint(tmp_path / run)["state"] for run in ("seed-5", "alone")))
    assert result(tmp_path / "seed-5")["eval_agent_returns"] == result(tmp_path / "alone")["eval_agent_returns"]


@pytest.mark.slow
def test_smax_is_played_with_its_masks_and_global_state_and_recorded(tmp_path, capsys):
    task = {"env_id": "jaxmarl/HeuristicEnemySMAX", "env_kwargs": {"scenario": "3m"}, "log_info": ("is_success",)}
    mappo.train(quick(mappo, tmp_path, eval_episodes=1, capture_video=True, **task))
    assert "get_avail_actions" in (output := capsys.readouterr().out)
    assert "reads the global state" in output
    assert not curves(tmp_path)["info/is_success"][:, 1].any()  # Random play loses.
    frames = imageio.mimread(tmp_path / "videos/128.mp4")
    assert not np.array_equal(frames[0], frames[-1])
