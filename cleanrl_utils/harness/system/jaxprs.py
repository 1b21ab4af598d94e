"""Changing single operations in a traced program, where a library offers no option for it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax import Array, lax
from jax._src.core import subjaxprs  # which JAX 0.9 and 0.12 publish in different places
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

Rule = Callable[[Any], Callable | None]  # an operation -> a function of its inputs to take its place, or None
FACTORISATIONS = {"qr", "geqrf", "householder_product", "lu", "cholesky", "eig", "eigh", "svd", "triangular_solve"}


def applies(rule: Rule, jaxpr: Jaxpr) -> bool:
    return any(map(rule, jaxpr.eqns)) or any(applies(rule, inner) for inner in subjaxprs(jaxpr))


def rewrite(x: Any, rule: Rule) -> Any:
    """For a program, or for a parameter of an operation, which may hold programs."""
    if isinstance(x, Jaxpr):
        return x.replace(eqns=[rewrite_operation(eqn, rule) for eqn in x.eqns]) if applies(rule, x) else x
    if isinstance(x, ClosedJaxpr):
        return x.replace(jaxpr=rewrite(x.jaxpr, rule))
    return tuple(rewrite(part, rule) for part in x) if type(x) is tuple else x


def rewrite_operation(eqn: Any, rule: Rule) -> Any:
    replacement = rule(eqn)
    if replacement is None:
        return eqn.replace(params={name: rewrite(value, rule) for name, value in eqn.params.items()})
    inputs = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars]
    (call,) = jax.make_jaxpr(jax.jit(replacement))(*inputs).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def rewritten_for_cpu(f: Callable, rule: Rule) -> Callable:
    """`f`, with the rule applied to all its operations if they run on a CPU."""

    @wraps(f)
    def changed(*arguments: Any, **named: Any) -> Any:
        compiled = jax.jit(lambda: f(*arguments, **named), inline=True)  # so that it is traced once
        program, shapes = jax.make_jaxpr(compiled, return_shape=True)()
        if not applies(rule, program.jaxpr):
            return compiled()
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(rewrite(program, rule))())

    return changed if jax.default_backend() == "cpu" else f


def without_batched_lapack(f: Callable) -> Callable:
    """`f`, which on a CPU factorises one matrix at a time, also in `vmap` of an orthogonal initialiser.

    XLA hands the matrices of a batch to its pool of threads, and waits for them in a thread of that pool. With as many
    batches at a time as there are threads, all wait for ever, and the process hears no signal.
    """
    return rewritten_for_cpu(f, one_at_a_time)


def one_at_a_time(eqn: Any) -> Callable | None:
    def factorise(*matrices: Array) -> Any:
        if matrices[0].ndim == 2:
            return eqn.primitive.bind(*matrices, **eqn.params)
        return lax.map(lambda rows: factorise(*rows), matrices)

    return factorise if eqn.primitive.name in FACTORISATIONS and eqn.invars[0].aval.ndim > 2 else None
