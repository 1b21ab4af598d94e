"""From `--env-id` and `--env-backend` to a library's environments."""

import ctypes.util
import os
import re
import sys
import warnings
from typing import Any

import gymnasium as gym

from cleanrl_utils.harness.envpool_envs import envpool_families, envpool_simulator
from cleanrl_utils.harness.envs import Simulator
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs, TaskArgs
from cleanrl_utils.harness.jax_envs import jax_simulator
from cleanrl_utils.harness.jax_tasks import JAX_LIBRARIES
from cleanrl_utils.harness.python_envs import gymnasium_simulator


def open_simulator(args: TaskArgs, seeds: list[int]) -> Simulator:
    """One copy of the environment for each of `seeds`."""
    env_id, backend = locate(args)
    if backend == "jax":
        require(not args.capture_video, "an environment written in JAX cannot be filmed: drop --capture-video")
        return jax_simulator(env_id, seeds, args.env_kwargs)
    if backend == "gymnasium":
        return gymnasium_simulator(env_id, seeds, env_options(args))
    # Handing small environments to several threads costs more than it saves.
    threads = {} if is_mujoco(env_id) else {"num_threads": 1}
    return envpool_simulator(env_id, seeds, threads | env_options(args))


def env_options(args: RunArgs) -> dict[str, Any]:
    return args.env_kwargs | ({"render_mode": "rgb_array"} if args.capture_video else {})


def locate(args: TaskArgs) -> tuple[str, str]:
    """The id to open, and the backend to open it with."""
    env_id = args.env_id
    if task := re.fullmatch(r"dm_control/(\w+-\w+)-v0", env_id):  # EnvPool calls cheetah-run CheetahRun-v1.
        env_id = "".join(word[:1].upper() + word[1:] for word in re.split("[-_]", task[1])) + "-v1"
        require(env_id in envpool_families(), f"EnvPool has no {args.env_id}, which it would call {env_id}")
        require(args.env_backend != "gymnasium", f"{args.env_id} runs on EnvPool alone")
    prepare_mujoco(env_id, args.capture_video)
    if args.env_backend != "auto":
        return env_id, args.env_backend
    if env_id.partition("/")[0] in JAX_LIBRARIES:
        return env_id, "jax"
    prefer_gymnasium = env_id in gym.registry and (args.env_kwargs or sys.platform != "linux")
    return env_id, "envpool" if env_id in envpool_families() and not prefer_gymnasium else "gymnasium"


def is_mujoco(env_id: str) -> bool:
    return envpool_families().get(env_id, "").startswith("envpool.mujoco")


def prepare_mujoco(env_id: str, filmed: bool) -> None:
    stem = env_id.removesuffix("-v2")
    retired = env_id != stem and is_mujoco(f"{stem}-v5")
    require(not retired, f"{env_id} was retired with mujoco-py: use {stem}-v4 or {stem}-v5")
    if filmed and is_mujoco(env_id) and sys.platform == "linux":
        require(ctypes.util.find_library("EGL"), "to film MuJoCo: sudo apt-get install libegl1 libgl1-mesa-dri")
        os.environ.setdefault("MUJOCO_GL", "egl")  # or Gymnasium looks for a display
    warnings.filterwarnings("ignore", ".*-v4 is out of date")  # The published scores are for v4.
