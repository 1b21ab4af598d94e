"""Sums that equal the plain ones, but lose less to rounding or need less memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from cleanrl_utils.harness.system.device import is_cpu
from cleanrl_utils.harness.training.metrics import Metrics


def add_exactly(total: Array, change: Array) -> Array:
    """Kahan's sum, as [total, what rounding lost]. After a million steps, plain float32 would drop most changes."""
    change += total[1]
    rounded = total[0] + change
    return jnp.stack([rounded, change - (rounded - total[0])])


def gradient_in_parts(loss: Callable, params: Any, valid: Array, parts: int = 1) -> tuple[Any, Metrics]:
    """The gradient and metrics of `loss(params, rows, valid)`, a mean over the valid rows, added up part by part.

    Only one part's activations exist at a time. On a CPU a part has at most 32 rows, to stay in the cache.
    """
    if is_cpu():
        parts = max(parts, math.ceil(len(valid) / 32))
    rows = jnp.arange(parts * math.ceil(len(valid) / parts)).reshape(parts, -1)
    masks = valid.at[rows].get(mode="fill", fill_value=False)  # Rows past the end only fill up the parts.
    gradient = jax.jit(jax.grad(loss, has_aux=True))

    def add(total: Any, part: tuple[Array, Array]) -> tuple[Any, None]:
        own_rows, mask = part
        share = mask.sum() / jnp.maximum(valid.sum(), 1)
        return optax.tree.add_scale(total, share, gradient(params, own_rows, mask)), None

    zeros = optax.tree.zeros_like(jax.eval_shape(gradient, params, rows[0], masks[0]))
    total, _ = lax.scan(add, zeros, (rows % len(valid), masks))
    return total
