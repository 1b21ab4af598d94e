"""A robot's task is played as its makers train on it."""

import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
import robots
from scripts import play, refused
from toy_runs import Run

from cleanrl_utils.harness.backends import open_simulator
from cleanrl_utils.harness.envs import VectorEnvs
from cleanrl_utils.harness.simulators.brax import open_playground
from cleanrl_utils.harness.system.device import WIDE_VECTORS, choose_device


def open_task(env_id, copies=1, **kwargs):
    return VectorEnvs(
        open_simulator(Run().args(env_id=env_id, env_backend="jax", env_kwargs=kwargs), list(range(copies)))
    )


def two_episodes(copies=1, **kwargs):
    """Their four steps in the last copy."""
    envs = open_task("robots:School", copies, **kwargs)
    _, steps = play(envs, envs.handle, np.zeros((5, copies, 1), np.float32))
    return steps.reward[[0, 1, 3, 4], -1].tolist(), steps.obs[[0, 1, 3, 4], -1].T.tolist()


@pytest.mark.parametrize("copies", [1, 9])
def test_a_curriculum_outlasts_an_episode_and_a_goal_is_that_of_the_fresh_start(copies):
    assert two_episodes(copies) == ([1, 2, 3, 4], [[0, 0, 0, 0]])


def test_the_count_of_a_time_limit_starts_again():
    _, (_, clock, steps) = two_episodes(also=["clock", "steps"])
    assert (clock, steps) == ([0, 1, 2, 3], [0, 1, 0, 1])


def test_a_task_that_names_what_to_preserve_keeps_nothing_else():
    levels, (_, clock) = two_episodes(key="AutoResetWrapper_preserve_info", also=["clock"])
    assert (levels, clock) == ([1, 2, 3, 4], [0, 1, 0, 1])


def test_no_nan_outlasts_an_episode():
    _, (_, history) = two_episodes(also=["history"], blows_up=True)
    assert history == [0, 1, 0, 1]


def test_a_task_on_warp_is_refused():
    with refused("Warp.*set `impl` to jax"):
        open_task("robots:School", impl="warp")


def install_playground(monkeypatch, folder, load):
    registry = SimpleNamespace(load=load, get_domain_randomizer=lambda name: None)
    source = SimpleNamespace(mjx_env=SimpleNamespace(EXTERNAL_DEPS_PATH=folder))
    monkeypatch.setitem(sys.modules, "mujoco_playground", SimpleNamespace(registry=registry, _src=source))


def test_a_second_run_waits_for_the_first_ones_download(monkeypatch, tmp_path):
    folder, has_begun = tmp_path / "robots", threading.Event()

    def load(name, config_overrides):
        if not folder.exists():
            folder.mkdir()
            has_begun.set()
            time.sleep(0.2)
            (folder / name).touch()
        (folder / name).read_text()
        return robots.School(**config_overrides)

    install_playground(monkeypatch, folder, load)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(open_playground, "Go1", {})
        assert has_begun.wait(30)
        assert open_playground("Go1", {}).time_limit == first.result().time_limit == 2


def test_a_failed_download_ends_in_a_line(monkeypatch, tmp_path):
    install_playground(monkeypatch, tmp_path / "robots", mock.Mock(side_effect=subprocess.CalledProcessError(1, "git")))
    with refused("cannot download its robots"):
        open_task("playground/Go1")


def test_on_a_gpu_the_simulator_multiplies_in_float32_and_the_agent_as_it_likes():
    def act_and_step(handle, obs):
        return envs.step(handle, (obs @ np.ones((2, 7), np.float32))[:, :2])

    with jax.default_matmul_precision(None):
        envs = open_task("robots:Arm")
        traced = jax.jit(act_and_step).trace(envs.handle, envs.first_obs)
    products = re.findall(r"dot_general.*precision = \[(\w+).*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert products == ["DEFAULT", "HIGHEST", "HIGHEST"]  # the agent's, the step's and the reset's


@pytest.mark.parametrize("deterministic", [True, False])
def test_deterministic_scatters_are_parallel_unless_the_users_own_flags_forbid_it(monkeypatch, deterministic):
    own = "--xla_gpu_enable_scatter_determinism_expander=false"
    monkeypatch.setenv("XLA_FLAGS", own)
    choose_device(Run().args(deterministic=deterministic))
    ours = ["--xla_gpu_deterministic_ops=true"] + [own.replace("false", "true")] * (jax.__version_info__ < (0, 11))
    assert os.environ["XLA_FLAGS"].split() == [*ours * deterministic, WIDE_VECTORS, own]  # XLA takes the last.
