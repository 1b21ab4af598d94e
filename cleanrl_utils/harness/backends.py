"""From `--env-id` and `--env-backend` to a library's environments."""

import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from cleanrl_utils.harness.envs import Simulator, with_info, without_parts
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs, TaskArgs
from cleanrl_utils.harness.offline.catalogue import is_dataset
from cleanrl_utils.harness.python_envs import gymnasium_simulator
from cleanrl_utils.harness.simulators.envpool import envpool_families, envpool_simulator
from cleanrl_utils.harness.simulators.jax.libraries import JAX_LIBRARIES
from cleanrl_utils.harness.simulators.jax.pool import jax_simulator
from cleanrl_utils.harness.simulators.override import overridable
from cleanrl_utils.harness.simulators.python.hidden import PRIVILEGED
from cleanrl_utils.harness.system.display import draw_without_display

# Gymnasium's versions show contact forces. EnvPool leaves those at 0 unless it is asked.
SHOW_CONTACTS = ("Humanoid-v4", "HumanoidStandup-v4")


def open_simulator(
    args: TaskArgs,
    seeds: list[int],
    last_wrapper: Callable | None = None,
    prefer_gymnasium: bool = False,
    privileged: bool = False,
    randomised: bool = False,
) -> Simulator:
    """One copy of the environment for each of `seeds`. A Python environment gets `last_wrapper` after the user's.

    With `privileged`, observations keep their privileged state. With `randomised`, each copy has its own physics.
    """
    hidden = [] if privileged else [PRIVILEGED]
    return with_info(open_backend(args, seeds, last_wrapper, prefer_gymnasium, hidden, randomised), args.log_info)


@overridable
def open_backend(
    args: TaskArgs,
    seeds: list[int],
    last_wrapper: Callable | None,
    prefer_gymnasium: bool,
    hidden: list[str],
    randomised: bool,
) -> Simulator:
    env_id, backend = locate(args, prefer_gymnasium)
    fix = "use a task such as playground/Go1JoystickFlatTerrain, or your own with --env-backend jax"
    require(backend == "jax" or not randomised, f"{env_id} runs on {backend}, which has no domain randomisation: {fix}")
    if backend in ("gymnasium", "subprocess"):
        in_processes = backend == "subprocess"
        set_up = env_options(args), args.env_wrappers, last_wrapper
        return gymnasium_simulator(env_id, seeds, *set_up, args.log_info, in_processes, hidden, args.envs_per_process)
    fix = "name Gymnasium's version, as in minigrid:MiniGrid-Empty-5x5-v0, or edit the script's `Envs`"
    require(not args.env_wrappers, f"--env-wrappers needs a Python environment, and {env_id} runs on {backend}: {fix}")
    if backend == "jax":
        return without_parts(jax_simulator(env_id, seeds, args.env_kwargs, randomised), hidden)
    # Handing small environments to several threads costs more than it saves.
    threads = {} if is_mujoco(env_id) else {"num_threads": 1}
    contacts = {"post_constraint": True} if env_id in SHOW_CONTACTS else {}
    simulator = envpool_simulator(env_id, seeds, threads | contacts | env_options(args))
    # EnvPool gives MiniGrid's mission as the codes of its characters, which would drown the rest.
    text = ["mission"] if envpool_families()[env_id] == "envpool.minigrid" else []
    return without_parts(simulator, [*text, *hidden])


def env_options(args: RunArgs) -> dict[str, Any]:
    return args.env_kwargs | ({"render_mode": "rgb_array"} if args.capture_video else {})


def locate(args: TaskArgs, prefer_gymnasium: bool = False) -> tuple[str, str]:
    """The id to open, and the backend to open it with."""
    env_id = args.env_id
    require(not env_id.startswith("jaxmarl/"), f"{env_id} has several agents, and this script trains one: use mappo.py")
    require(not is_dataset(env_id), f"{env_id} is a data set: use bc.py, td3_bc.py, iql.py or rebrac.py")
    if task := re.fullmatch(r"dm_control/(\w+-\w+)-v0", env_id):  # EnvPool calls cheetah-run CheetahRun-v1.
        env_id = "".join(word[:1].upper() + word[1:] for word in re.split("[-_]", task[1])) + "-v1"
        require(env_id in envpool_families(), f"EnvPool has no {args.env_id}, which it would call {env_id}")
        require(args.env_backend in ("auto", "envpool"), f"{args.env_id} runs on EnvPool alone")
    is_recorded = args.capture_video or args.env_kwargs.get("render_mode") == "rgb_array"
    prepare_mujoco(env_id, is_recorded)
    if args.env_backend != "auto":
        return env_id, args.env_backend
    if env_id.partition("/")[0] in JAX_LIBRARIES:
        return env_id, "jax"
    if ":" in env_id:  # a module's own
        return env_id, "gymnasium"
    wants_python = prefer_gymnasium or args.env_kwargs or args.env_wrappers or sys.platform != "linux"
    takes_envpool = env_id in envpool_families() and not (wants_python and env_id in gym.registry)
    return env_id, "envpool" if takes_envpool else "gymnasium"


def is_mujoco(env_id: str) -> bool:
    return envpool_families().get(env_id, "").startswith("envpool.mujoco")


def prepare_mujoco(env_id: str, recorded: bool) -> None:
    stem = env_id.removesuffix("-v2")
    retired = env_id != stem and is_mujoco(f"{stem}-v5")
    require(not retired, f"{env_id} was retired with mujoco-py: use {stem}-v4 or {stem}-v5")
    if recorded and (is_mujoco(env_id) or env_id.startswith(("brax/", "playground/"))):
        require(draw_without_display(), "to record videos of MuJoCo: sudo apt-get install libegl1 libgl1-mesa-dri")
    warnings.filterwarnings("ignore", ".*-v4 is out of date")  # The published scores are for v4.
