"""Loops and conditions for compiled code, which keep the metrics of what they ran."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from cleanrl_utils.harness.training.metrics import Metrics, Total

State = TypeVar("State")


def when(due: Array, update: Callable, state: State, key: Array | None = None) -> tuple[State, Metrics]:
    """`update(state)` if `due` is true, and else the state as it is. An update that draws is `update(state, key)`."""

    def turn(state: State, i: Array) -> tuple[State, Metrics]:
        # XLA lifts out of a loop whatever does not depend on its turn. So it would draw a batch even when none is due.
        return update(state) if key is None else update(state, jax.random.fold_in(key, i))

    # A loop of one turn or none changes the weights in place, where `lax.cond` may copy them.
    return for_range(0, due.astype(int), turn, state)


def every(period: int, step: Array, update: Callable, state: State, key: Array | None = None) -> tuple[State, Metrics]:
    """The same on every `period`-th step."""
    return when(step % period == 0, update, state, key)


def for_range(
    start: Array | int, stop: Array | int, update: Callable[[State, Array], tuple[State, Metrics]], state: State
) -> tuple[State, Metrics]:
    """`state, metrics = update(state, i)` for each i in range(start, stop), and the totals of the metrics."""
    update = jax.jit(update)  # so that it is traced once

    def turn(i: Array, carry: tuple[State, dict[str, Array]]) -> tuple[State, dict[str, Array]]:
        state, sums = carry
        state, metrics = update(state, i)
        return state, {tag: sums[tag] + jnp.stack(x if isinstance(x, Total) else [x, 1]) for tag, x in metrics.items()}

    _, tags = jax.eval_shape(update, state, jnp.int32(0))
    state, sums = lax.fori_loop(jnp.int32(start), jnp.int32(stop), turn, (state, dict.fromkeys(tags, jnp.zeros(2))))
    return state, {tag: Total(*both) for tag, both in sums.items()}


def updates_before(step: Array, updates_per_step: float) -> Array:
    """`step * updates_per_step`, rounded down. In float32 that would go wrong after 16 million steps."""
    ratio = Fraction(updates_per_step).limit_denominator(math.isqrt(int(2**30 / updates_per_step)))
    if ratio.denominator == 1:  # The same number as below, but XLA would round the loop around it otherwise.
        return step * ratio.numerator
    periods, rest = jnp.divmod(step, ratio.denominator)
    return periods * ratio.numerator + rest * ratio.numerator // ratio.denominator


def scan_until(enough: Callable[[Any], Array], f: Callable, state: State, xs: Array) -> tuple[State, Any]:
    """`lax.scan(f, state, xs)`, but skipping all that comes after an output which is `enough`.

    A skipped turn's output is the mean of the others', so that the mean over all is the mean of those that ran.
    """
    f = jax.jit(f)  # so that it is traced once
    _, output_shapes = jax.eval_shape(f, state, xs[0])

    def skip(state: State, _: Array) -> tuple[State, Any]:
        return state, jax.tree.map(jnp.zeros_like, output_shapes)

    def turn(carry: tuple[State, Array], x: Array) -> tuple[Any, Any]:
        state, stopped = carry
        state, output = lax.cond(stopped, skip, f, state, x)
        return (state, stopped | enough(output)), (output, ~stopped)

    def fill(rows: Array) -> Array:
        return jnp.where(jnp.expand_dims(ran, range(1, rows.ndim)), rows, rows.sum(axis=0) / ran.sum())

    (state, _), (outputs, ran) = lax.scan(turn, (state, jnp.array(False)), xs)
    return state, jax.tree.map(fill, outputs)
