"""Running code that is written for one agent for many seeds at once. Their arrays are stacked on a first axis.

A shape cannot tell whether an array is stacked so: a teacher may have as many actions as the run has seeds. So the
arrays that the run has stacked are remembered, for as long as they live.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.envs import VectorEnvs, is_on_several_devices
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.flags import RunArgs, with_flags
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.storage.pytrees import is_typed_key, open_node
from cleanrl_utils.harness.training.spread import Spread, row_of

STACKED: dict[int, weakref.ref] = {}  # by their ids


def env_seeds(seed: int, purpose: Literal["train", "eval"], step: int, count: int) -> list[int]:
    """Unrelated 31-bit seeds. With `seed + i`, neighbouring runs would share most of their environments."""
    return (np.random.SeedSequence(seed, spawn_key=(purpose == "eval", step)).generate_state(count) >> 1).tolist()


def all_env_seeds(args: RunArgs, purpose: Literal["train", "eval"], step: int, count: int) -> list[int]:
    """`count` of them for each of the run's seeds in turn."""
    return [own for i in range(args.num_seeds) for own in env_seeds(args.seed + i, purpose, step, count)]


def mark_stacked(tree: Any, num_seeds: int) -> Any:
    if num_seeds > 1:
        for x in jax.tree.leaves(tree):
            if not isinstance(x, jax.ShapeDtypeStruct):  # which stands for a buffer that was not made
                STACKED[id(x)] = weakref.ref(x)
    return tree


def is_stacked(x: Any, num_seeds: int) -> bool:
    is_marked = id(x) in STACKED and STACKED[id(x)]() is x
    return is_marked and np.shape(x)[0] == num_seeds


def has_stacked(tree: Any, num_seeds: int) -> bool:
    return any(is_stacked(x, num_seeds) for x in jax.tree.leaves(tree))


def has_axes(x: Any) -> bool:
    return getattr(x, "ndim", 0) > 0


def looks_stacked(tree: Any, num_seeds: int) -> bool:
    """Whether each of its arrays has as many rows as there are seeds."""
    return {len(x) for x in jax.tree.leaves(tree) if has_axes(x)} == {num_seeds}


def for_each_seed(num_seeds: int, f: Callable, *fixed: Any, spread: Spread | None = None) -> Callable:
    """`partial(f, *fixed)`, mapped over the seeds. All share an argument of a call, unless it `looks_stacked`."""
    if num_seeds == 1:
        return partial(f, *fixed)
    per_device = spread.per_device if spread else num_seeds

    def for_all(*arguments: Any, **named: Any) -> Any:
        leaves, structure = jax.tree.flatten([*arguments, *named.values()])
        is_split = []
        for argument in (*arguments, *named.values()):
            is_split += [looks_stacked(argument, num_seeds) and has_axes(x) for x in jax.tree.leaves(argument)]

        def for_one(own_part: tuple[Array, dict[int, Array]], shared: dict[int, Array]) -> Any:
            index, rows = own_part
            own = jax.tree.unflatten(structure, [rows.get(i, shared.get(i, x)) for i, x in enumerate(leaves)])
            own_named = dict(zip(named, own[len(arguments) :], strict=True))
            views = [seeds_view(x, index, num_seeds, per_device) for x in fixed]
            return f(*views, *own[: len(arguments)], **own_named)

        stacked = jnp.arange(num_seeds), {i: jnp.asarray(x) for i, x in enumerate(leaves) if is_split[i]}
        if not spread:
            return jax.vmap(for_one, (0, None))(stacked, {})
        shared = {i: x for i, x in enumerate(leaves) if is_on_several_devices(x) and not is_split[i]}
        return spread.map(for_one, stacked, shared)

    return for_all


def one_by_one(num_seeds: int, f: Callable, *fixed: Any) -> Callable:
    """The same in a loop, for an `f` that takes no more. So a seed's first weights are those that it gets alone."""
    if num_seeds == 1:
        return partial(f, *fixed)

    def refuse(*_: Any) -> None:
        raise UserError("with --num-seeds, environments are stepped under `run.jit`, and not under `run.once`")

    def for_one(index: Array) -> Any:
        views = [seeds_view(x, index, num_seeds, num_seeds) for x in fixed]
        for view in jax.tree.leaves(views):
            if isinstance(view, VectorEnvs):
                view.raw_step = refuse  # type: ignore[assignment]
        return f(*views)

    return partial(lax.map, for_one, jnp.arange(num_seeds))


def seeds_view(argument: Any, index: Array, num_seeds: int, per_device: int) -> Any:
    """Flags with one seed's `seed`, environments with its copies alone, and its rows of stacked arrays."""

    def is_personal(x: Any) -> bool:
        return isinstance(x, RunArgs | VectorEnvs) or is_stacked(x, num_seeds)

    def view(x: Any) -> Any:
        if isinstance(x, RunArgs):
            return with_flags(x, seed=jnp.uint32(x.seed) + index.astype(jnp.uint32))
        if isinstance(x, VectorEnvs):
            return x.share(index, num_seeds, per_device)
        return jnp.asarray(x)[index] if is_stacked(x, num_seeds) else x

    return jax.tree.map(view, argument) if any(map(is_personal, jax.tree.leaves(argument))) else argument


def check_arguments(f: Callable, fixed: Sequence[Any], arguments: Sequence[Any], num_seeds: int) -> None:
    """Say how an argument is taken where it could be meant either way, and refuse one that is both."""
    for position, argument in enumerate([*fixed, *arguments] if num_seeds > 1 else [], start=1):
        name = f"argument {position} of {getattr(f, '__name__', 'the compiled function')}"
        is_fixed = position <= len(fixed)
        if has_stacked(argument, num_seeds):
            fix = "pass the shared ones as an argument of their own"
            is_mixed = not (is_fixed or looks_stacked(argument, num_seeds))
            require(not is_mixed, f"{name} has arrays for each seed beside arrays for all: {fix}")
        elif looks_stacked(argument, num_seeds) and is_fixed:
            say(f"Every seed gets the whole of {name}. To give each its own row, make it with run.per_seed.")
        elif looks_stacked(argument, num_seeds):
            say(f"Each seed gets its own row of {name}. To give all the whole, put it among run.jit's arguments.")


def stack_state(node: Any, num_seeds: int, path: str = "state") -> Any:
    """A first state with a row for each seed in every array. A part that was made outside `run.once` is repeated."""
    if num_seeds == 1 or not jax.tree.leaves(node) or is_stacked(node, num_seeds):
        return node
    if has_stacked(node, num_seeds):
        children, structure = open_node(node, path)
        return structure.unflatten(stack_state(child, num_seeds, f"{path}/{name}") for name, child in children.items())
    if looks_stacked(node, num_seeds) and all(map(has_axes, jax.tree.leaves(node))):
        say(f"Each seed starts with its own row of {path}. To give all the whole, add it within run.once.")
        return node
    say(f"Every seed starts with the same {path}, since it was made outside run.once.")
    return stack_seeds([node] * num_seeds)


def take_seed(stacked: Any, index: int, num_seeds: int) -> Any:
    if num_seeds == 1:
        return stacked
    return jax.tree.map(lambda x: x[index] if is_typed_key(x) else row_of(x, index), stacked)


def stack_seeds(trees: Sequence[Any]) -> Any:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
