"""The adapter to EnvPool, whose environments are written in C++."""

import ctypes
import math
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

import jax
import numpy as np
import psutil
from jax import Array, lax

from cleanrl_utils.harness.checks import check_copies
from cleanrl_utils.harness.envs import OUTSIDE_RUN_JIT, SEEDS_AXIS, Outcome, Simulator
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.python_envs import call_python
from cleanrl_utils.harness.simulators.override import overridable
from cleanrl_utils.harness.simulators.reuse import REUSE, relayed
from cleanrl_utils.harness.system.cores import all_threads, usable_cores
from cleanrl_utils.harness.system.ram import ram_left

FEW_ROBOTS = 64  # copies, which are opened without asking whether they fit

with suppress(OSError):  # EnvPool 1.2.5 can render MuJoCo only if EGL is loaded first. A script may import it too.
    ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)


@cache
def library() -> ModuleType:
    """EnvPool. It takes a second to import, which a run on another backend is spared."""
    try:
        import envpool
    except ModuleNotFoundError:
        raise
    except ImportError as error:
        fix = "On Debian or Ubuntu: sudo apt-get install libegl1 libopengl0"
        raise UserError(f"EnvPool cannot load: {error}\n{fix}") from error
    return envpool


def envpool_families() -> dict[str, str]:
    """Each of EnvPool's ids, and the module that has it, such as `envpool.atari`."""
    return {env_id: module for env_id, (module, *_) in library().registration.registry.specs.items()}


@cache
def bytes_per_copy(env_id: str) -> float:
    """Measured on a few copies. The first pool pays for what all share."""
    pools = [library().make(env_id, "gymnasium", num_envs=1)]
    before = psutil.Process().memory_info().rss
    pools.append(library().make(env_id, "gymnasium", num_envs=8))
    return (psutil.Process().memory_info().rss - before) / 8


def check_robots_fit(env_id: str, count: int) -> None:
    """Each copy loads its own meshes, so thousands would fill the RAM, and take minutes to do it."""
    needed = count * bytes_per_copy(env_id)
    left, whose = ram_left()
    message = f"{count:,} copies of {env_id} take {needed / 1e9:,.1f} GB, and {whose} has {left / 1e9:,.1f} GB"
    require(
        needed < left, f"{message}: lower --num-envs, or use playground/{env_id.split('/')[-1].removesuffix('-v1')}"
    )


def make_pool(env_id: str, seeds: list[int], kwargs: dict[str, Any]) -> Any:
    require(env_id in envpool_families(), f"EnvPool has no {env_id}: envpool.list_all_envs() gives its ids")
    check_copies("envpool", len(seeds))
    warnings.filterwarnings("ignore", ".*precision lowered by casting")  # about the bounds of EnvPool's spaces
    if envpool_families()[env_id] == "envpool.mujoco.playground" and len(seeds) > FEW_ROBOTS:
        check_robots_fit(env_id, len(seeds))
    try:
        pool = library().make(env_id, "gymnasium", num_envs=len(seeds), seed=seeds, **kwargs)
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


def xla_interface(pool: Any) -> tuple[Any, Callable]:
    """A handle, and a step that runs inside XLA. The pool's address is compiled into that step."""
    with jax.enable_x64(True):  # Some tasks write 64-bit numbers, which overrun 32-bit buffers.
        handle, _, _, xla_step = pool.xla()
    xla_step = without_side_effects(xla_step)

    def step(handle: Any, action: Array) -> tuple[Any, Outcome]:
        with jax.enable_x64(True):
            handle, results = xla_step(handle, action.astype(pool.spec.action_array_spec["action"].dtype))
            return handle, Outcome(*jax.tree.map(lambda x: x.astype(x.dtype.name.replace("64", "32")), results))

    return handle, step


class Pools:
    """All the copies in one pool. If the seeds are spread over devices, a pool for each device takes its place."""

    def __init__(self, env_id: str, seeds: list[int], kwargs: dict[str, Any]) -> None:
        self.make = partial(make_pool, env_id)
        self.seeds = seeds
        self.kwargs = kwargs
        self.whole = self.make(seeds, kwargs)
        self.first_obs, _ = self.whole.reset()
        self.in_use: list[Any] = []  # from the first step on
        self.steps: list[Callable] = []

    def step(self, handle: Any, action: Array) -> tuple[Any, Outcome]:
        """Of all the copies, or of one device's."""
        if not self.in_use:
            self.in_use = [self.whole] if len(action) == len(self.seeds) else self.split(len(action))
            self.steps = [step for _, step in map(xla_interface, self.in_use)]
        require(len(action) == self.in_use[0].config["num_envs"], OUTSIDE_RUN_JIT)
        if len(self.steps) == 1:
            return self.steps[0](handle, action)
        return lax.switch(lax.axis_index(SEEDS_AXIS), self.steps, handle, action)

    def split(self, size: int) -> list[Any]:
        """Pools of this size. A copy depends on its own seed alone, so each begins as it did in the whole."""
        count = math.ceil(len(self.seeds) / size)
        seeds = np.pad(self.seeds, (0, count * size - len(self.seeds)), "edge").reshape(count, size)
        threads = {"num_threads": min(size, math.ceil(len(usable_cores()) / count))}
        pools = [self.make(own.tolist(), threads | self.kwargs) for own in seeds]
        for pool in pools:
            pool.reset()
        return pools

    def render(self, index: int) -> np.ndarray:
        pools = self.in_use or [self.whole]
        number, row = divmod(index, pools[0].config["num_envs"])
        return np.asarray(pools[number].render([row]))[0]


def through_python(pool: Any) -> Callable:
    """A step that can serve later pools too, since it has no address in it."""
    _, xla_step = xla_interface(pool)
    host_step = relayed(lambda action: Outcome(*pool.step(action)))

    def step(handle: Any, action: Array) -> tuple[Any, Outcome]:
        _, example = jax.eval_shape(xla_step, handle, action)
        return handle, call_python(host_step, jax.tree.map(lambda x: np.empty(x.shape, x.dtype), example), action)

    return step


@overridable
def envpool_simulator(env_id: str, seeds: list[int], kwargs: dict[str, Any], on_host: bool = False) -> Simulator:
    """Its step runs inside XLA, or with `on_host` takes and gives NumPy's arrays."""
    require(on_host or sys.platform == "linux", "EnvPool's XLA interface exists on Linux alone")
    earlier_threads = all_threads()
    pools = Pools(env_id, seeds, kwargs)
    pool = pools.whole
    simulator = Simulator(
        backend="envpool",
        pool=pool,
        first_obs=pools.first_obs,
        handle=None,
        step=lambda handle, action: (handle, Outcome(*pool.step(action))),
        render=pools.render,
        time_limit=pool.config["max_episode_steps"],
        threads=sorted(all_threads() - earlier_threads)[-pool.config["num_threads"] :],  # It starts these last.
    )
    if on_host:
        return simulator
    handle, _ = xla_interface(pool)
    if REUSE.get():
        return simulator._replace(handle=handle, step=through_python(pool))
    return simulator._replace(handle=handle, step=pools.step, can_spread=lambda: not pools.in_use)
