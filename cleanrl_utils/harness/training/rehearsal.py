"""What the launcher asks a script by $CLEANRL_DESCRIBE: a seed's size, and whether a sweep can share a program."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import jax
from jax.experimental import io_callback

from cleanrl_utils.harness.simulators.simulator import MOST_COPIES, MOST_STEPS, count_rows
from cleanrl_utils.harness.storage.args import MAX_SEEDS
from cleanrl_utils.harness.system.device import size_in_bytes
from cleanrl_utils.harness.system.errors import require
from cleanrl_utils.harness.training.loading import DryRun
from cleanrl_utils.harness.training.members import Varied, refuse


class Unread(jax.ShapeDtypeStruct):
    """In the place of a result. Python that acts on the results would let one member steer the others."""

    __repr__ = __str__ = __reduce_ex__ = refuse


def traced(compiled: Any, *arguments: Any, **named: Any) -> Any:
    shapes, structure = jax.tree.flatten(compiled.eval_shape(*arguments, **named))
    require("Trace" not in str(structure), "a flag is written into a tag")
    return jax.tree.unflatten(structure, [Unread(x.shape, x.dtype, weak_type=x.weak_type) for x in shapes])


class Rehearsal(DryRun):
    """For members of a sweep, it goes through the whole of `train`. That is traced, and computes nothing."""

    answer: ClassVar[dict[str, Any]] = {}  # of the last one

    def prepare(self) -> None:
        if self.args._members:
            self.dir = Varied("dir", [])  # type: ignore[assignment]

    def start(self, state: Any, envs: Any) -> Any:
        num_steps = getattr(self.args, "num_steps", 1)
        size = size_in_bytes(state) + num_steps * size_in_bytes(envs.first_obs)
        copies = count_rows(envs.first_obs) // self.args.num_seeds
        most = min(MOST_STEPS // num_steps, MOST_COPIES.get(envs.backend, MOST_STEPS)) // copies
        Rehearsal.answer = {
            "bytes_per_seed": size // self.args.num_seeds,
            "most_seeds": min(most, MAX_SEEDS),
            "backend": envs.backend,
        }
        if not self.args._members:
            print(json.dumps(self.answer))
            sys.exit(0)
        if envs.backend != "jax":
            envs.raw_step = partial(with_effect, envs.raw_step)
        envs.get_attr = envs.env_method = refuse
        self.state = state
        return state

    def compute(self, f: Callable[[], Any]) -> Any:
        return traced(jax.jit(f)) if self.args._members else super().compute(f)

    def jit(self, *arguments: Any, **options: Any) -> Callable:
        compiled = jax.jit(super().jit(*arguments, **options))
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
