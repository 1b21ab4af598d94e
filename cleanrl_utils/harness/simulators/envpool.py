"""The adapter to EnvPool, whose environments are written in C++."""

import ctypes
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax import Array

from cleanrl_utils.harness.checks import check_copies
from cleanrl_utils.harness.envs import Outcome, Simulator
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.simulators.override import overridable

with suppress(OSError):  # EnvPool 1.2.5 can render MuJoCo only if EGL is loaded before it.
    ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
try:
    import envpool
except ModuleNotFoundError:
    raise
except ImportError as error:
    sys.exit(f"error: EnvPool cannot load: {error}\nOn Debian or Ubuntu: sudo apt-get install libegl1 libopengl0")


def envpool_families() -> dict[str, str]:
    """Each of EnvPool's ids, and the module that has it, such as `envpool.atari`."""
    return {env_id: module for env_id, (module, *_) in envpool.registration.registry.specs.items()}


def make_pool(env_id: str, seeds: list[int], kwargs: dict[str, Any]) -> Any:
    require(env_id in envpool_families(), f"EnvPool has no {env_id}: envpool.list_all_envs() gives its ids")
    check_copies("envpool", len(seeds))
    warnings.filterwarnings("ignore", ".*precision lowered by casting")  # about the bounds of EnvPool's spaces
    try:
        pool = envpool.make(env_id, "gymnasium", num_envs=len(seeds), seed=seeds, **kwargs)
    except TypeError as error:
        raise UserError(f"EnvPool cannot make {env_id} with {kwargs}: {str(error).splitlines()[0]}") from error
    require(pool.config["max_num_players"] == 1, f"{env_id} has several players, and this script trains one")
    parts = [name for name in pool.spec.action_array_spec if not name.endswith("env_id")]
    require(parts == ["action"], f"{env_id} takes its actions as {', '.join(parts)}, and this script gives one array")
    return pool


def without_side_effects(xla_step: Callable) -> Callable:
    """EnvPool's step, with its calls declared to have no side effect. The handle keeps them in order.

    JAX starts a program that has one from Python, which on a CPU can take longer than a hundred steps.
    """

    def step(handle: Any, action: Array) -> Any:
        program, shapes = jax.make_jaxpr(xla_step, return_shape=True)(handle, action)
        calls = [
            eqn.replace(params=eqn.params | {"has_side_effect": False}) if "has_side_effect" in eqn.params else eqn
            for eqn in program.eqns
        ]
        results = jax.core.eval_jaxpr(program.jaxpr.replace(eqns=calls), program.consts, handle, action)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return step if jax.default_backend() == "cpu" else xla_step


@overridable
def envpool_simulator(env_id: str, seeds: list[int], kwargs: dict[str, Any], on_host: bool = False) -> Simulator:
    """Its step runs inside XLA, or with `on_host` takes and gives NumPy's arrays."""
    require(on_host or sys.platform == "linux", "EnvPool's XLA interface exists on Linux alone")
    pool = make_pool(env_id, seeds, kwargs)
    handle = None
    if not on_host:
        with jax.enable_x64(True):  # Some tasks write 64-bit numbers, which overrun 32-bit buffers.
            handle, _, _, xla_step = pool.xla()
        xla_step = without_side_effects(xla_step)

    def step(handle: Any, action: Array) -> tuple[Any, Outcome]:
        if on_host:
            return handle, Outcome(*pool.step(action))
        with jax.enable_x64(True):
            handle, results = xla_step(handle, action.astype(pool.spec.action_array_spec["action"].dtype))
            return handle, Outcome(*jax.tree.map(lambda x: x.astype(x.dtype.name.replace("64", "32")), results))

    first_obs, _ = pool.reset()
    return Simulator(
        backend="envpool",
        pool=pool,
        first_obs=first_obs,
        handle=handle,
        step=step,
        render=lambda index: np.asarray(pool.render([index]))[0],
        time_limit=pool.config["max_episode_steps"],
    )
