"""Classic control in JAX: beside Gymnasium's, as the default, and in runs that began on EnvPool."""

import json
import sys
from math import pi

import gymnasium as gym
import imageio.v2 as imageio
import jax
import numpy as np
import pytest
import toy
from gymnasium.envs.classic_control import CartPoleEnv
from scipy.stats import ks_2samp
from scripts import same
from toy_runs import Run, experiments, in_tmp_path, train  # noqa: F401

from cleanrl_utils.harness.backends import open_simulator
from cleanrl_utils.harness.simulators.classic import CLASSIC, open_classic
from cleanrl_utils.harness.storage.experiment import is_outdated

each_task = pytest.mark.parametrize("env_id", CLASSIC)
CAR = [-1.2, -0.07], [0.6, 0.07]
STATES = {  # bounds that take in the endings and the limits of speed
    "CartPole-v1": ([-2.6, -4, -0.25, -4], [2.6, 4, 0.25, 4]),
    "Acrobot-v1": ([-pi, -pi, -7, -14], [pi, pi, 7, 14]),
    "MountainCar-v0": CAR,
    "MountainCarContinuous-v0": CAR,
    "Pendulum-v1": ([-10, -8], [10, 8]),
}
CARTPOLE = {"env_id": "CartPole-v1", "eval_episodes": 2}


def opened(env_id, copies=1, flags=None, **choices):
    return open_simulator(toy.Args(env_id=env_id, env_backend="auto", **flags or {}), list(range(copies)), **choices)


# ---- Beside Gymnasium's ----


def beside_gymnasium(env_id, **changes):
    """Each one's observations, rewards and terminations after a step from the same states. Actions exceed a Box."""
    rng = np.random.default_rng(0)
    twin = gym.make(env_id).unwrapped
    vars(twin).update(changes)
    if "masspole" in changes:  # Gymnasium works these out only once.
        twin.total_mass, twin.polemass_length = twin.masspole + twin.masscart, twin.masspole * twin.length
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
def test_so_it_does_with_other_constants(env_id):
    made_with = open_classic(env_id).parameter
    changes = {name: (0.9 - i / 10) * made_with(name) for i, name in enumerate(CLASSIC[env_id].constants.split())}
    assert_alike(*beside_gymnasium(env_id, **changes))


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


@each_task
def test_a_state_is_drawn_as_gymnasium_draws_it(env_id):
    twin = gym.make(env_id, render_mode="rgb_array").unwrapped
    twin.reset(seed=0)
    twin.state = np.float32(twin.state).astype(float)
    first, other = open_classic(env_id).draw([twin.state, twin.state + 0.1])
    assert (same(first, twin.render()), same(first, other)) == (True, False)


# ---- Which backend is chosen ----


@pytest.mark.parametrize(
    "flags, choices, on_linux, elsewhere",
    [
        ({}, {}, "jax", "jax"),
        ({"capture_video": True, "eval_episodes": 1}, {}, "jax", "jax"),
        ({"env_kwargs": {"max_episode_steps": 5}}, {}, "gymnasium", "gymnasium"),
        ({"env_wrappers": ("wild:doubled",)}, {}, "gymnasium", "gymnasium"),
        ({}, {"prefer_gymnasium": True}, "gymnasium", "gymnasium"),
        ({}, {"last_wrapper": gym.Wrapper}, "envpool", "gymnasium"),
    ],
)
def test_auto_chooses_jax_unless_python_is_needed(monkeypatch, flags, choices, on_linux, elsewhere):
    assert opened("CartPole-v1", 1, flags, **choices).backend == on_linux
    monkeypatch.setattr(sys, "platform", "darwin")
    assert opened("CartPole-v1", 1, flags, **choices).backend == elsewhere


@pytest.mark.parametrize(
    "own, backend",
    [
        ({"entry_point": lambda: CartPoleEnv()}, "gymnasium"),
        ({"entry_point": CartPoleEnv, "kwargs": {"sutton_barto_reward": True}}, "gymnasium"),
        ({"entry_point": CartPoleEnv}, "jax"),
    ],
)
def test_a_task_that_the_user_has_registered_under_such_an_id_is_the_one_played(monkeypatch, own, backend):
    spec = gym.envs.registration.EnvSpec("CartPole-v1", max_episode_steps=7, **own)
    monkeypatch.setitem(gym.registry, "CartPole-v1", spec)
    simulator = opened("CartPole-v1")
    assert (simulator.backend, simulator.time_limit) == (backend, 7)


def test_a_test_set_is_played_in_gymnasium():
    run = train(**CARTPOLE, eval_env_kwargs={"max_episode_steps": 3})
    assert (run.config["backend"], run.result["eval_returns"]) == ("jax", [3, 3])


def test_a_run_resumes_bit_for_bit_though_it_then_records_a_video():
    whole, broken = train("whole", **CARTPOLE), Run("broken", **CARTPOLE).stop_at(64).train(capture_video=True)
    assert same([whole.saved_state, whole.curves], [broken.saved_state, broken.curves])
    assert len(imageio.mimread(broken / "videos/128.mp4")) == broken.result["eval_returns"][0]


# ---- Runs that began on EnvPool ----


def as_if_chosen(run):
    """As `auto` left a folder when that took EnvPool, and did not record it."""
    config = run.config
    del config["backend"], config["experiment"]["files"]["env_backend"]
    config["flags"]["env_backend"] = config["experiment"]["settings"]["env_backend"] = "auto"
    (run / "config.json").write_text(json.dumps(config))
    return run


def begun_on_envpool(path, **flags):
    return as_if_chosen(Run(path, **CARTPOLE, **flags).stop_at(64, env_backend="envpool"))


def test_such_a_run_resumes_and_replays_there(capsys):
    run = begun_on_envpool("run")
    capsys.readouterr()
    assert not is_outdated(run.path)
    run.train()
    assert "backend: envpool" in capsys.readouterr().out
    assert "backend: envpool" in run.replay()
    assert not is_outdated(run.path)


def test_so_it_does_in_a_group_with_a_seed_in_jax_and_the_two_are_not_pooled(capsys):
    begun_on_envpool("runs/seed-1")
    Run("runs/seed-2", **CARTPOLE, seed=2).stop_at(64)
    capsys.readouterr()
    Run("runs").command("--env-id", "CartPole-v1", "--env-backend", "auto", "--num-seeds", 2)
    assert [line[:12] for line in capsys.readouterr().out.splitlines() if "backend" in line] == [
        "backend: env",
        "backend: jax",
    ]
    assert experiments("runs", "--last", 1) == {"toy (env_backend=envpool)": 1, "toy (env_backend=jax)": 1}


def test_it_is_a_parent_for_a_run_in_jax():
    parent = begun_on_envpool("parent")
    child = train("child", **CARTPOLE, init_from=str(parent), learning_rate=0.0)
    assert child.config["backend"] == "jax"
    assert same(child.saved_state["params"], parent.saved_state["params"])


def test_one_experiment_spans_tasks_on_several_backends_whether_or_not_jax_was_typed():
    train("runs/a", env_id="CartPole-v1")
    train("runs/b", env_id="CartPole-v1", env_backend="jax", seed=2)
    assert train("runs/c", env_id="CartPole-v0").config["backend"] == "envpool"
    assert experiments("runs", "--last", 1) == {"toy": 3}
