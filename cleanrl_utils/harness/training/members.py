"""Runs of a sweep in one program. Such members take the places of seeds, and may also differ in real-valued flags.

Compiled code gets each member's own value, as a JAX scalar. Python gets a `Varied`, and fails on it. So a script that
cannot be run this way stops, and the launcher gives each value a process of its own.
"""

import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
from jax import Array

from cleanrl_utils.harness.storage.args import AnyArgs, with_flags
from cleanrl_utils.harness.system.errors import flag


def refuse(*_: Any) -> NoReturn:
    """By an exit, which a script's own handlers let pass."""
    sys.exit("The script's Python reads something that differs among the runs of this sweep.")


class Varied:
    """In the place of a flag's value."""

    __repr__ = __bool__ = __eq__ = __float__ = refuse

    def __init__(self, name: str, values: list[Any]) -> None:
        self.name = name
        self.values = values

    def rows(self) -> Array:
        if self.name == "seed":
            return jnp.array(self.values, jnp.uint32)
        # Stacked like this, they are weakly typed as a Python float is, and so leave bfloat16 as it is.
        return jnp.stack(list(map(jnp.asarray, self.values)))


def differing_reals(members: Sequence[Any]) -> list[str]:
    """The names of those flags, and of what `__post_init__` has worked out from them."""
    columns = {name: [getattr(own, name, None) for own in members] for name in vars(members[0])}
    return [name for name, values in columns.items() if set(map(type, values)) == {float} and len(set(values)) > 1]


def together(members: Sequence[AnyArgs], names: list[str]) -> AnyArgs:
    """The flags for one call of `train`. The members must be alike but for their seeds, folders and these `names`."""
    varied = {name: Varied(name, [getattr(own, name) for own in members]) for name in ["seed", *names]}
    members = [with_flags(x, _label="".join(f" {flag(name)}={vars(x)[name]}" for name in names)) for x in members]
    return with_flags(members[0], **varied, num_seeds=len(members), _members=members)
