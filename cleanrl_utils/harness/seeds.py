"""Running code that is written for one agent for many seeds at once. Their arrays are stacked on a first axis."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.envs import VectorEnvs
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.flags import RunArgs, with_flags


def env_seeds(seed: int, purpose: Literal["train", "eval"], step: int, count: int) -> list[int]:
    """Unrelated 31-bit seeds. With `seed + i`, neighbouring runs would share most of their environments."""
    return (np.random.SeedSequence(seed, spawn_key=(purpose == "eval", step)).generate_state(count) >> 1).tolist()


def all_env_seeds(args: RunArgs, purpose: Literal["train", "eval"], step: int, count: int) -> list[int]:
    """`count` of them for each of the run's seeds in turn."""
    return [own for i in range(args.num_seeds) for own in env_seeds(args.seed + i, purpose, step, count)]


def for_each_seed(num_seeds: int, f: Callable, *fixed: Any) -> Callable:
    """`partial(f, *fixed)`, mapped over the seeds. A plain number, such as the step, is shared by all."""
    if num_seeds == 1:
        return partial(f, *fixed)

    def for_one(index: Array, *arguments: Any) -> Any:
        return f(*(seeds_view(x, index, num_seeds) for x in fixed), *arguments)

    def for_all(*arguments: Any) -> Any:
        axes = [None if jnp.isscalar(x) else 0 for x in arguments]
        return jax.vmap(for_one, (0, *axes))(jnp.arange(num_seeds), *arguments)

    return for_all


def one_by_one(num_seeds: int, f: Callable, *fixed: Any) -> Callable:
    """The same in a loop, for an `f` that takes no more. Under `vmap`, orthogonal initialisers can deadlock a CPU."""
    if num_seeds == 1:
        return partial(f, *fixed)

    def refuse(*_: Any) -> None:
        raise UserError("with --num-seeds, environments are stepped under `run.jit`, and not under `run.once`")

    def for_one(index: Array) -> Any:
        views = [seeds_view(x, index, num_seeds) for x in fixed]
        for view in views:
            if isinstance(view, VectorEnvs):
                view.raw_step = refuse  # type: ignore[assignment]
        return f(*views)

    return partial(lax.map, for_one, jnp.arange(num_seeds))


def seeds_view(x: Any, index: Array, num_seeds: int) -> Any:
    """Flags with one seed's `seed`, environments with its copies alone, or its part of a state. All else is shared."""
    if isinstance(x, RunArgs):
        return with_flags(x, seed=jnp.uint32(x.seed) + index.astype(jnp.uint32))
    if isinstance(x, VectorEnvs):
        return x.share(index, num_seeds)
    if isinstance(x, tuple):
        return jax.tree.map(lambda stacked: jnp.asarray(stacked)[index], x)
    return x


def take_seed(stacked: Any, index: int, num_seeds: int) -> Any:
    return stacked if num_seeds == 1 else jax.tree.map(lambda x: np.asarray(x)[index], stacked)


def stack_seeds(trees: list[Any]) -> Any:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
