"""Resetting the copies whose episodes have ended, at a cost in proportion to their number.

Compiled code works on arrays of fixed shapes, so the plain way computes a reset for every copy and keeps a few. One
reset can cost as much as many steps.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

MANY = 8  # If one copy in this many has ended, all are reset at once.
FEW = 256  # Otherwise a CPU resets them in turns, each for one copy in this many.
FEW_ON_GPU = 16  # A GPU waits for the host in each turn, and does a turn's resets side by side.


def with_resets(ended: Array, reset: Callable[[Any], Any], inputs: Any, stepped: Any) -> Any:
    """`stepped`, with the rows of `reset(inputs)` where `ended` is true. All have a row for each copy."""
    copies = len(ended)

    def reset_all(before: Any) -> Any:
        return jax.tree.map(partial(choose_rows, ended), reset(inputs), before)

    if copies <= MANY:
        return lax.cond(ended.any(), reset_all, lambda before: before, stepped)
    count = ended.sum()
    are_many = count * MANY >= copies
    per_turn = math.ceil(copies / (FEW if jax.default_backend() == "cpu" else FEW_ON_GPU))
    ended_so_far = jnp.cumsum(ended)

    def reset_some(turn: Array, before: Any) -> Any:
        ranks = turn * per_turn + jnp.arange(per_turn)
        rows = jnp.sum(ended_so_far <= ranks[:, None], axis=1)
        fresh = reset(jax.tree.map(lambda x: x.at[rows].get(mode="clip"), inputs))
        rows = jnp.where(ranks < count, rows, copies + ranks)  # past the end is dropped
        return jax.tree.map(lambda x, new: x.at[rows].set(new, mode="drop", unique_indices=True), before, fresh)

    turns = jnp.where(are_many, 0, -(-count // per_turn))
    return lax.cond(are_many, reset_all, lambda before: before, lax.fori_loop(0, turns, reset_some, stepped))


def choose_rows(chosen: Array, ours: Array, others: Array) -> Array:
    return jnp.where(jnp.expand_dims(chosen, range(1, ours.ndim)), ours, others)
