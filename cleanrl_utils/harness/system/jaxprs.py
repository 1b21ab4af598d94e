"""Changing single operations in a traced program, where a library offers no option for it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, subjaxprs

Rule = Callable[[JaxprEqn], Callable | None]  # an operation -> a function of its inputs to take its place, or None


def with_replacements(f: Callable, rule: Rule) -> Callable:
    """`f`, in which each operation that `rule` has a function for is replaced by that, also inside loops."""

    @wraps(f)
    def changed(*arguments: Any, **named: Any) -> Any:
        compiled = jax.jit(lambda: f(*arguments, **named), inline=True)  # so that it is traced once
        program, shapes = jax.make_jaxpr(compiled, return_shape=True)()
        if not applies(rule, program.jaxpr):
            return compiled()
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(rewrite(program, rule))())

    return changed


def applies(rule: Rule, jaxpr: Jaxpr) -> bool:
    return any(map(rule, jaxpr.eqns)) or any(applies(rule, inner) for inner in subjaxprs(jaxpr))


def rewrite(x: Any, rule: Rule) -> Any:
    """For a program, or for a parameter of an operation, which may hold programs."""
    if isinstance(x, Jaxpr):
        return x.replace(eqns=[rewrite_operation(eqn, rule) for eqn in x.eqns]) if applies(rule, x) else x
    if isinstance(x, ClosedJaxpr):
        return x.replace(jaxpr=rewrite(x.jaxpr, rule))
    return tuple(rewrite(part, rule) for part in x) if type(x) is tuple else x


def rewrite_operation(eqn: JaxprEqn, rule: Rule) -> JaxprEqn:
    replacement = rule(eqn)
    if replacement is None:
        return eqn.replace(params={name: rewrite(value, rule) for name, value in eqn.params.items()})
    inputs = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars]  # type: ignore[attr-defined]
    (call,) = jax.make_jaxpr(jax.jit(replacement))(*inputs).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)
