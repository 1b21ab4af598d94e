"""The agent meets exactly what a JAX task's own calls give in a plain loop."""

import gymnax
import imageio.v3 as imageio
import jax
import jax_wild
import numpy as np
import pytest
from gymnasium import spaces
from gymnax.wrappers import purerl
from hypothesis import given, settings
from hypothesis import strategies as st
from scripts import quick, result

from cleanrl import ppo, ppo_cnn, ppo_continuous_action, ppo_general
from cleanrl_utils import load_policy
from cleanrl_utils.harness.backends import open_simulator
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.pictures import picture_scales

SEED = 7
NEEDS_A_DOWNLOAD = {"MNISTBandit-bsuite"}
QUICK_TASKS = {"CartPole-v1", "Catch-bsuite"}
WRAPPERS = {
    "log": purerl.LogWrapper,
    "flat": purerl.FlattenObservationWrapper,
    "sticky": lambda env: purerl.StickyActionWrapper(env, 0.5),
}


def simulator_of(env_id, kwargs=None):
    return open_simulator(ppo.Args(env_id=env_id, env_backend="jax", env_kwargs=kwargs or {}), [SEED])


def through_the_harness(simulator, actions):
    """The first observation, and then a row of (observation, reward, terminated, truncated) for each action."""
    _, steps = jax.jit(lambda: jax.lax.scan(simulator.step, simulator.handle, np.array(actions)[:, None]))()
    return simulator.first_obs[0], [np.asarray(x)[:, 0] for x in steps[:4]]


def plain_loop(reset, step, actions):
    """The same, from `reset(key) -> obs, state` and `step(key, state, action) -> obs, state, reward, both flags`."""
    first_key, key = jax.random.split(jax.random.PRNGKey(SEED))
    first_obs, state = reset(first_key)
    rows, ended = [], False
    for t, action in enumerate(actions):
        if ended:
            obs, state = reset(jax.random.fold_in(key, t))
            reward, terminated, truncated = 0, False, False
        else:
            obs, state, reward, terminated, truncated = step(jax.random.fold_in(key, t), state, action)
        ended = terminated or truncated
        rows.append((obs, np.ravel(reward)[0], np.ravel(terminated)[0], np.ravel(truncated)[0]))
    return first_obs, [np.array(column) for column in zip(*rows, strict=True)]


def assert_same_play(ours, theirs):
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(np.float32(x), np.float32(y), rtol=1e-4, atol=1e-4)


def random_actions(simulator, count):
    simulator.pool.single_action_space.seed(0)
    return [jax.numpy.asarray(simulator.pool.single_action_space.sample()) for _ in range(count)]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK_TASKS else pytest.mark.slow)
        for name in sorted(set(gymnax.registered_envs) - NEEDS_A_DOWNLOAD)
    ],
)
def test_each_of_gymnaxs_tasks(name):
    env, params = gymnax.make(name)
    params = params.replace(max_steps_in_episode=12)

    @jax.jit
    def step(key, state, action):
        obs, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return obs, state, reward, terminated, env.is_truncated(state, params)

    simulator = simulator_of(f"gymnax/{name}", {"max_steps_in_episode": 12})
    actions = random_actions(simulator, 30)
    expected = plain_loop(lambda key: env.reset(key, params), step, actions)
    assert_same_play(through_the_harness(simulator, actions), expected)


@pytest.mark.parametrize("order", [["log"], ["flat", "sticky", "log"]], ids="+".join)
def test_gymnaxs_wrappers(order, monkeypatch):
    env, params = gymnax.make("Catch-bsuite")
    for name in order:
        env = WRAPPERS[name](env)
    monkeypatch.setattr(jax_wild, "made", lambda: (env, params), raising=False)

    def step(key, state, action):
        obs, state, reward, terminated, truncated, info = env.step(key, state, action, params)
        return info["final_observation"] if terminated or truncated else obs, state, reward, terminated, truncated

    simulator = simulator_of("jax_wild:made")
    actions = random_actions(simulator, 30)
    expected = plain_loop(lambda key: env.reset(key, params), step, actions)
    assert_same_play(through_the_harness(simulator, actions), expected)


@settings(max_examples=12)
@given(
    starts=st.lists(st.sampled_from([0, 1, 0.5, False]), min_size=1, max_size=3),
    gain=st.sampled_from([0.25, 2]),
    episode_length=st.integers(2, 5),
    falls_at=st.integers(1, 7),
    done_at_limit=st.booleans(),
)
def test_generated_tasks_whose_state_changes_its_type(**rules):
    env = jax_wild.Chain(**rules)

    def reset(key):
        return env.reset(key).obs, env.reset(key)

    def step(key, state, action):
        state = env.step(state, action)
        t = state.info["t"]
        return state.obs, state, state.reward, t == env.falls_at, t >= env.episode_length

    simulator = simulator_of("jax_wild:Chain", rules)
    actions = random_actions(simulator, 12)
    assert_same_play(through_the_harness(simulator, actions), plain_loop(reset, step, actions))


def test_a_level_that_starts_as_an_integer_rises_by_quarters(tmp_path):
    flags = {"env_id": "jax_wild:Chain", "env_kwargs": {"episode_length": 8}, "env_backend": "jax"}
    ppo_continuous_action.train(quick(ppo_continuous_action, tmp_path, eval_episodes=1, **flags))
    assert (result(tmp_path)["final_return"], result(tmp_path)["eval_returns"]) == (9, [9])


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("falls_at", "terminates"), [(9, False), (3, True)])
def test_a_done_that_includes_the_time_limit_is_no_termination(wrapped, falls_at, terminates):
    simulator = simulator_of("jax_wild:old_done", {"falls_at": falls_at, "wrapped": wrapped})
    _, (obs, _, terminated, truncated) = through_the_harness(simulator, [0, 0, 0])
    assert (obs[-1], terminated.tolist(), truncated.tolist()) == (3, [0, 0, terminates], [0, 0, 1])


def test_playgrounds_actions_are_repeated_and_its_limit_counts_the_repeats():
    _, (_, reward, _, truncated) = through_the_harness(simulator_of("jax_wild:playground"), np.zeros((3, 1)))
    assert (reward.tolist(), truncated.tolist()) == ([1 + 2, 3 + 4, 5 + 6], [0, 0, 1])


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("hidden_coin", {}, r"must change info\['final_observation'\]"),
        ("looping", {"reports_cuts": True, "length": 100_000}, "resets by itself"),
        ("looping", {"reports_cuts": False, "length": 5}, "resets by itself"),
        ("Growing", {}, "state.info.late is absent after `reset`"),
    ],
)
def test_what_would_differ_from_a_plain_loop_is_refused(env_id, kwargs, message):
    with pytest.raises(UserError, match=message):
        simulator_of(f"jax_wild:{env_id}", kwargs)


def test_a_wrapper_is_not_judged_by_its_name():
    _, (_, _, _, truncated) = through_the_harness(simulator_of("jax_wild:misnamed"), np.zeros((5, 1)))
    assert truncated.tolist() == [0, 0, 0, 0, 1]


def test_a_wrapper_that_changes_only_late_observations_stops_the_run(tmp_path):
    flags = {"env_id": "jax_wild:hidden_coin", "env_kwargs": {"start": 40}, "env_backend": "jax"}
    with pytest.raises(UserError, match=r"final_observation.* at step 79"):
        ppo.train(quick(ppo, tmp_path, **flags))


def test_an_image_keeps_its_declared_bounds():
    envs = ppo_cnn.Envs(ppo_cnn.Args(env_id="jax_wild:bright_coin", env_backend="jax"), [1])
    assert picture_scales(envs.observation_space) == (255,)


def test_a_dataclass_is_observed_and_a_dictionary_acted_by(tmp_path):
    flags = {"env_id": "jax_wild:structured_coin", "env_backend": "jax", "num_seeds": 2}
    ppo_general.train(quick(ppo_general, tmp_path, **flags))
    policy = load_policy(tmp_path / "seed-2")
    assert policy.agent.spaces.observation["side"] == spaces.Discrete(2)
    assert policy(jax_wild.Sight(1, np.ones(1))) in policy.agent.spaces.action


@pytest.mark.parametrize(
    ("env_id", "backend", "features"),
    [
        ("jax_wild:privileged_coin", "jax", 3),
        ("wild:Privileged-v0", "auto", 1),
        ("Go1JoystickFlatTerrain-v1", "auto", 48),
    ],
)
def test_no_policy_sees_a_privileged_state(env_id, backend, features):
    script = ppo_continuous_action if "Go1" in env_id else ppo
    envs = script.Envs(script.Args(env_id=env_id, env_backend=backend), [1])
    _, timestep = jax.eval_shape(envs.step, envs.handle, np.array([envs.action_space.sample()]))
    assert envs.first_obs.shape == timestep.obs.shape == (1, features)
    assert envs.simulator.left_out == ["obs['privileged_state']"]


def test_each_seed_gets_a_video_of_its_tasks_own_drawings(tmp_path):
    flags = {"env_id": "jax_wild:Chain", "env_backend": "jax", "eval_episodes": 3, "num_seeds": 2}
    ppo_continuous_action.train(quick(ppo_continuous_action, tmp_path, capture_video=True, **flags))
    for folder in tmp_path.iterdir():
        frames = imageio.imread(folder / "videos/128.mp4")
        assert frames.mean(axis=(1, 2, 3)) == pytest.approx([0, 50, 100, 150], abs=3)


@pytest.mark.parametrize("name", ["Breakout-MinAtar", "Catch-bsuite", "CartPole-v1"])
def test_gymnaxs_tasks_are_drawn(name, tmp_path):
    flags = {"env_id": f"gymnax/{name}", "eval_episodes": 1, "eval_max_steps": 5, "total_timesteps": 32}
    ppo.train(quick(ppo, tmp_path, capture_video=True, **flags))
    frames = imageio.imread(tmp_path / "videos/32.mp4").astype(int)
    assert len(frames) == 5
    assert np.abs(frames[0] - frames[-1]).max() > 50
