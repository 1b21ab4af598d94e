"""What the launcher asks a script by $CLEANRL_DESCRIBE: a seed's size, and whether a sweep can share a program."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
from jax.experimental import io_callback

from cleanrl_utils.harness.simulators.simulator import MOST_COPIES, MOST_STEPS, count_rows
from cleanrl_utils.harness.storage.args import MAX_SEEDS
from cleanrl_utils.harness.system.device import size_in_bytes
from cleanrl_utils.harness.system.errors import require
from cleanrl_utils.harness.training.loading import DryRun
from cleanrl_utils.harness.training.members import Varied, refuse
from cleanrl_utils.harness.training.seeds import for_each_seed


class Unread(jax.ShapeDtypeStruct):
    """In the place of a result. Python that acts on the results would let one member steer the others."""

    __repr__ = __str__ = __reduce_ex__ = refuse


def traced(compiled: Any, *arguments: Any, **named: Any) -> Any:
    shapes, structure = jax.tree.flatten(compiled.eval_shape(*arguments, **named))
    require("Trace" not in str(structure), "a flag is written into a tag")
    return jax.tree.unflatten(structure, [Unread(x.shape, x.dtype, weak_type=x.weak_type) for x in shapes])


def size_of_a_seed(args: Any, state: Any, envs: Any) -> dict[str, Any]:
    num_steps = getattr(args, "num_steps", 1)
    size = size_in_bytes(state) + num_steps * size_in_bytes(envs.first_obs)
    copies = count_rows(envs.first_obs) // args.num_seeds
    most = min(MOST_STEPS // num_steps, MOST_COPIES.get(envs.backend, MOST_STEPS)) // copies
    answer = {"bytes_per_seed": size // args.num_seeds, "most_seeds": min(most, MAX_SEEDS)}
    return answer | ({"steps_in_jax": args.total_timesteps} if envs.backend == "jax" else {})


class Sizing(DryRun):
    """For seeds alone."""

    def start(self, state: Any, envs: Any) -> NoReturn:
        print(json.dumps(size_of_a_seed(self.args, state, envs)))
        sys.exit(0)


class Rehearsal(DryRun):
    """For members of a sweep, the whole of `train`. It is traced, and computes nothing."""

    answer: ClassVar[dict[str, Any]] = {}  # of the last one

    def prepare(self) -> None:
        self.dir = Varied("dir", [])  # type: ignore[assignment]

    def start(self, state: Any, envs: Any) -> Any:
        Rehearsal.answer = size_of_a_seed(self.args, state, envs)
        if envs.backend != "jax":
            envs.raw_step = partial(with_effect, envs.raw_step)
        envs.get_attr = envs.env_method = refuse
        self.state = state
        return state

    def compute(self, f: Callable[[], Any]) -> Any:
        return traced(jax.jit(f))

    def marked(self, fixed: Sequence[Any]) -> Sequence[Any]:
        return jax.tree.map(lambda x: jnp.zeros_like(x) if isinstance(x, Unread) else x, super().marked(fixed))

    def jit(self, f: Callable, *fixed: Any, convolutions: bool = False, **options: Any) -> Callable:
        compiled = jax.jit(for_each_seed(self.args.num_seeds, f, *self.marked(fixed)), **options)
        results = {}

        def call(*arguments: Any, **named: Any) -> Any:
            if (structure := jax.tree.structure((arguments, named))) not in results:
                results[structure] = traced(compiled, *arguments, **named)
            return results[structure]

        return call

    def iterations(self, batch_size: int, shorten_last: bool = False) -> Iterator[float]:
        total = self.args.total_timesteps
        for self.step in range(0, total + batch_size, batch_size):
            yield 1 - self.step / total


def with_effect(step: Callable, *arguments: Any) -> Any:
    """`vmap` runs both sides of a `cond` on a flag, which would step a simulator twice. It refuses that for I/O."""
    io_callback(int, None)
    return step(*arguments)
