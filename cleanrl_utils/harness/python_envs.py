"""The adapter to Gymnasium and other Python environments, which compiled code steps through a callback."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from jax import Array
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from cleanrl_utils.harness.checks import check_copies
from cleanrl_utils.harness.envs import NO_LOGS, Outcome, Simulator, Timestep, TimestepWithLogs
from cleanrl_utils.harness.simulators.python.env import make_python_env
from cleanrl_utils.harness.simulators.python.hidden import PRIVILEGED
from cleanrl_utils.harness.simulators.python.pool import PythonPool
from cleanrl_utils.harness.simulators.python.workers import ProcessWorkers, ThreadWorkers
from cleanrl_utils.harness.simulators.reuse import kept, relayed


def gymnasium_simulator(
    env_id: str,
    seeds: list[int],
    kwargs: dict[str, Any],
    wrappers: Sequence[str] = (),
    last_wrapper: Callable | None = None,
    info_keys: Sequence[str] = (),
    in_processes: bool = False,
    hidden: Sequence[str] = (PRIVILEGED,),
    per_process: int = 1,
) -> Simulator:
    # Another process has not seen what the script itself has registered.
    env = gym.registry.get(env_id, env_id) if in_processes else env_id
    make = partial(make_python_env, env, kwargs, wrappers, last_wrapper, hidden)
    return python_simulator(make, seeds, info_keys, in_processes, per_process)


def python_simulator(
    make: Callable[[], gym.Env],
    seeds: list[int],
    info_keys: Sequence[str] = (),
    in_processes: bool = False,
    per_process: int = 1,
) -> Simulator:
    """Of each step's `info`, the numbers under `info_keys` are passed on, with NaN for a missing one."""
    workers = ProcessWorkers(per_process) if in_processes else ThreadWorkers()
    check_copies(workers.backend, len(seeds))
    pool = PythonPool(workers, make, seeds, info_keys)
    numbers: Any = np.zeros(len(seeds))
    example = Outcome(pool.obs, numbers, numbers > 0, numbers > 0, dict.fromkeys(info_keys, numbers))
    host_step = relayed(lambda action: Outcome(*pool.step(action)))

    def step(handle: None, action: Any) -> tuple[None, Outcome]:
        return handle, call_python(host_step, example, action)

    return Simulator(
        backend=workers.backend,
        pool=pool,
        first_obs=pool.obs,
        handle=None,
        step=step,
        render=lambda index: pool.call_each("render", (), [index])[0],
        left_out=pool.description.left_out,
        mask_source=pool.description.mask_source,
        offered_mask=pool.description.offered_mask,
        time_limit=pool.description.time_limit,
    )


def on_host(action: Any) -> Any:
    return jax.tree.map(np.asarray, action) if isinstance(action, dict | tuple) else np.asarray(action)


def call_python(f: Callable[[Any], Any], example: Any, action: Any) -> Any:
    """`f(action)` from inside compiled code. Its results are shaped like `example`."""
    shapes = jax.eval_shape(lambda: example)

    def fill(_: Any, buffers: Any, action: Any) -> None:
        results = f(on_host(action))
        for buffer, result in zip(jax.tree.leaves(buffers), jax.tree.leaves(results), strict=True):
            np.asarray(buffer)[:] = result

    if jax.default_backend() == "cpu":  # Where NumPy can reach XLA's buffers, filling them is twice as fast.
        return buffer_callback(fill, shapes, has_side_effect=True)(action)
    return io_callback(lambda action: f(on_host(action)), shapes, action, ordered=True)


def call_pure(f: Callable[..., np.ndarray], shape: tuple[int, ...], *arrays: Array) -> Array:
    """`f(*arrays)` from inside compiled code, for an `f` that changes nothing. `vmap` gives its arrays more axes."""
    result = jax.ShapeDtypeStruct(shape, np.float32)

    def on_arrays(*arrays: Any) -> np.ndarray:
        return np.asarray(f(*map(np.asarray, arrays)), np.float32)

    def fill(_: Any, buffer: Any, *arrays: Any) -> None:
        np.asarray(buffer)[:] = on_arrays(*arrays)

    if jax.default_backend() == "cpu":
        return buffer_callback(fill, result, vmap_method="broadcast_all")(*arrays)
    return jax.pure_callback(on_arrays, result, *arrays, vmap_method="broadcast_all")


def call_host(
    step: Callable[[np.ndarray], Timestep], first_obs: Any, action: Array, info_keys: Sequence[str] = ()
) -> Timestep:
    """`step(action)`, a Python function, from inside compiled code."""
    numbers: Any = np.zeros(len(first_obs))
    flags: Any = np.zeros(len(first_obs), bool)
    example = Timestep(first_obs, numbers, flags, flags, numbers, flags)
    if info_keys:
        example = TimestepWithLogs(*example, NO_LOGS._replace(logged=dict.fromkeys(info_keys, numbers)))
    return call_python(step, example, action)


def called_back(make_envs: Callable) -> Callable:
    """From a maker of environments whose `step(action)` is plain Python, a maker of ones that can be jitted."""

    def make(args: Any, seeds: list[int]) -> Any:
        envs = make_envs(args, seeds)
        host_step = relayed(envs.step)

        def step(handle: Any, action: Array) -> tuple[Any, Timestep]:
            return handle, call_host(host_step, envs.first_obs, action, args.log_info)

        envs.step = kept("called back", lambda: step)
        return envs

    return make
