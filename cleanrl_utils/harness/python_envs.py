"""For a script whose environments step in plain Python, which compiled code then calls back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from cleanrl_utils.harness.simulators.envs import Timestep
from cleanrl_utils.harness.simulators.simulator import NO_LOGS, call_python


def call_host(
    step: Callable[[np.ndarray], Timestep], first_obs: Any, action: Array, info_keys: Sequence[str] = ()
) -> Timestep:
    """`step(action)`, a Python function, from inside compiled code."""
    numbers: Any = np.zeros(len(first_obs))
    flags = numbers > 0
    logs = NO_LOGS._replace(logged=dict.fromkeys(info_keys, numbers))
    return call_python(step, Timestep(first_obs, numbers, flags, flags, numbers, flags, logs), action)


def called_back(make_envs: Callable) -> Callable:
    """From a maker of environments whose `step(action)` is plain Python, a maker of ones that can be jitted."""

    def make(args: Any, seeds: list[int]) -> Any:
        envs = make_envs(args, seeds)
        host_step = envs.step
        envs.step = lambda handle, action: (handle, call_host(host_step, envs.first_obs, action, args.log_info))
        return envs

    return make
