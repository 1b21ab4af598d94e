"""The compiled code of evaluations, which a run keeps from one to the next."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cleanrl_utils.harness.simulators.override import as_opened
from cleanrl_utils.harness.simulators.reuse import Reuse
from cleanrl_utils.harness.system.lapack import without_batched_lapack
from cleanrl_utils.harness.training.seeds import for_each_seed

FROM_THE_SIMULATOR = {"simulator", "pool", "raw_step", "first_obs", "handle"}  # the attributes of any `VectorEnvs`


class EvalProgram:
    """For the evaluations that have the same flags and number of copies."""

    def __init__(self, num_seeds: int) -> None:
        self.num_seeds = num_seeds
        self.reuse = Reuse()
        self.envs: Any = None  # those that the functions were compiled with
        self.functions: list[Callable] = []

    def compiled(self, envs: Any, *functions: Callable) -> list[Callable]:
        """Each `f(envs, ...)` as a compiled function of the rest, for each seed. Earlier ones serve if they can."""
        if not (self.reuse.is_in_use and as_opened(envs) and are_set_up_alike(self.envs, envs)):
            self.envs = envs
            self.functions = [jax.jit(without_batched_lapack(self.for_any_start(f, envs))) for f in functions]
        start = jax.device_put((envs.first_obs, envs.handle))
        return [jax.tree_util.Partial(f, start) for f in self.functions]

    def for_any_start(self, f: Callable, envs: Any) -> Callable:
        def call(start: Any, *arguments: Any) -> Any:
            own = copy.copy(envs)
            own.first_obs, own.handle = start
            return for_each_seed(self.num_seeds, f, own)(*arguments)

        return call


def are_set_up_alike(earlier: Any, envs: Any) -> bool:
    """False if a script's `Envs` has kept something of its own that differs, such as noise drawn from the seeds."""
    if type(earlier) is not type(envs):
        return False
    own = [{name: x for name, x in vars(one).items() if name not in FROM_THE_SIMULATOR} for one in (earlier, envs)]
    return are_equal(*own)


def are_equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | jax.Array):
        return a.shape == b.shape and bool((a == b).all())
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(are_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(are_equal, a, b))
    if type(a).__eq__ is object.__eq__ or hasattr(a, "__dataclass_fields__"):
        return hasattr(a, "__dict__") and not callable(a) and are_equal(vars(a), vars(b))
    return (a == b) is True
