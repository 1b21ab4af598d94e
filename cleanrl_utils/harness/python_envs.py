"""The adapter to Gymnasium and other Python environments, which compiled code steps through a callback."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from jax import Array
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from cleanrl_utils.harness.envs import Outcome, Simulator, Timestep
from cleanrl_utils.harness.errors import UserError


def gymnasium_simulator(env_id: str, seeds: list[int], kwargs: dict[str, Any]) -> Simulator:
    sys.path.insert(0, "")  # for my_module:MyEnv-v0 in the current folder
    try:
        pool = gym.make_vec(env_id, len(seeds), "sync", **kwargs)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "argument" not in str(error):  # a fault in the environment's own code
            raise
        raise UserError(f"Gymnasium cannot make {env_id}: {error}") from error
    return vector_simulator(pool, seeds, {})


def vector_simulator(pool: Any, seeds: list[int], info_types: dict[str, type]) -> Simulator:
    """For one of Gymnasium's vector environments. Of its infos, the keys of `info_types` are passed on."""
    first_obs, _ = pool.reset(seed=seeds)
    flags: Any = np.zeros(len(seeds), bool)
    info: dict[str, Any] = {key: flags.astype(kind) for key, kind in info_types.items()}
    example = Outcome(first_obs, flags.astype(float), flags, flags, info)

    def host_step(action: np.ndarray) -> Outcome:
        outcome = Outcome(*pool.step(action.astype(pool.action_space.dtype)))
        return outcome._replace(info={key: outcome.info[key].astype(kind) for key, kind in info_types.items()})

    def step(handle: None, action: Array) -> tuple[None, Outcome]:
        return handle, call_python(host_step, example, action)

    return Simulator("gymnasium", pool, first_obs, None, step, lambda index: pool.envs[index].render())


def call_python(f: Callable[[np.ndarray], Any], example: Any, action: Array) -> Any:
    """`f(action)` from inside compiled code. Its results are shaped like `example`."""
    shapes = jax.eval_shape(lambda: example)

    def fill(_: Any, buffers: Any, action: Any) -> None:
        results = f(np.asarray(action))
        for buffer, result in zip(jax.tree.leaves(buffers), jax.tree.leaves(results), strict=True):
            np.asarray(buffer)[:] = result

    if jax.default_backend() == "cpu":  # Where NumPy can reach XLA's buffers, filling them is twice as fast.
        return buffer_callback(fill, shapes, has_side_effect=True)(action)
    return io_callback(lambda action: f(np.asarray(action)), shapes, action, ordered=True)


def call_host(step: Callable[[np.ndarray], Timestep], first_obs: Any, action: Array) -> Timestep:
    """`step(action)`, a Python function, from inside compiled code."""
    numbers: Any = np.zeros(len(first_obs))
    flags: Any = np.zeros(len(first_obs), bool)
    return call_python(step, Timestep(first_obs, numbers, flags, flags, numbers, flags), action)


def called_back(make_envs: Callable) -> Callable:
    """From a maker of environments whose `step(action)` is plain Python, a maker of ones that can be jitted."""

    def make(args: Any, seeds: list[int]) -> Any:
        envs = make_envs(args, seeds)
        host_step = envs.step
        envs.step = lambda handle, action: (handle, call_host(host_step, envs.first_obs, action))
        return envs

    return make
