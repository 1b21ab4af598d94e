"""Shuffling, as JAX does it but sooner."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax


def permutation(key: Array, size: int) -> Array:
    """`jax.random.permutation(key, size)`. A CPU sorts one array of numbers far faster than two arrays by one."""
    if jax.default_backend() != "cpu":
        return jax.random.permutation(key, size)
    order = jnp.arange(size)
    for _ in range(math.ceil(3 * math.log(size) / math.log(2**32 - 1))):  # enough rounds for ties not to matter
        key, round_key = jax.random.split(key)
        ranks = jax.random.bits(round_key, (size,), jnp.uint32)
        order = order[stable_argsort(ranks)]
    return order


@jax.custom_batching.custom_vmap
def stable_argsort(ranks: Array) -> Array:
    with jax.enable_x64(True):
        places = lax.broadcasted_iota(jnp.uint64, ranks.shape, ranks.ndim - 1)
        both = ranks.astype(jnp.uint64) << 32 | places
        return lax.sort(both, is_stable=False).astype(jnp.uint32).astype(jnp.int32)


# JAX's own rule would redo those steps later, with 64-bit numbers turned off again.
stable_argsort.def_vmap(lambda _, stacked, ranks: (stable_argsort(ranks), True))
