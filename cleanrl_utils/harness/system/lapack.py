"""Keeping a CPU from deadlocking on batches of matrix factorisations, as in `vmap` of an orthogonal initialiser.

XLA hands the matrices of a batch to its pool of threads, and waits for them in a thread of that pool. With as many
batches at a time as there are threads, all wait for ever, and the process hears no signal.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from cleanrl_utils.harness.system.jaxprs import with_replacements

FACTORISATIONS = {"qr", "geqrf", "householder_product", "lu", "cholesky", "eig", "eigh", "svd", "triangular_solve"}


def without_batched_lapack(f: Callable) -> Callable:
    """`f`, which on a CPU factorises one matrix at a time."""
    return with_replacements(f, one_at_a_time) if jax.default_backend() == "cpu" else f


def one_at_a_time(eqn: JaxprEqn) -> Callable | None:
    if eqn.primitive.name not in FACTORISATIONS or eqn.invars[0].aval.ndim == 2:  # type: ignore[attr-defined]
        return None

    def factorise(*matrices: Array) -> Any:
        if matrices[0].ndim == 2:
            return eqn.primitive.bind(*matrices, **eqn.params)
        return lax.map(lambda rows: factorise(*rows), matrices)

    return factorise
