"""A training state, which is any pytree of arrays, as the nested dictionaries that a checkpoint holds.

They are laid out as Flax does it: a field is known by its name, and an element of a tuple by its index.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.storage.packing import flat_pieces

BUFFER = "buffer"  # the field of a state that only training needs


def is_leaf(node: Any) -> bool:
    return jax.tree_util.all_leaves([node])


def open_node(node: Any, path: str) -> tuple[dict[str, Any], Any]:
    """The children of a container by their names, and the tree definition that puts them together again."""
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    named = {jax.tree_util.keystr(keys, simple=True): child for keys, child in children}
    require(len(named) == len(children), f"a checkpoint cannot hold {path}, in which two keys are spelt alike")
    return named, structure


def to_fields(node: Any, path: str = "state") -> Any:
    """Nested dictionaries of arrays. Anything that a checkpoint could not hold is refused by name."""
    if node is None:
        return None
    if not is_leaf(node):
        children, _ = open_node(node, path)
        return {name: to_fields(child, f"{path}/{name}") for name, child in children.items()}
    leaf = key_to_data(node)
    is_array = isinstance(leaf, Array | np.ndarray | np.generic | int | float)
    dtype = getattr(leaf, "dtype", np.dtype(float))
    if not (is_array and (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)):
        fix = "keep it outside the state, or register its class as a pytree"
        raise UserError(f"a checkpoint holds arrays of numbers, and {path} is of type {type(node).__name__}: {fix}")
    return leaf


def has_buffer(fields: Any) -> bool:
    return isinstance(fields, dict) and fields.get(BUFFER) is not None


def is_in_buffer(keys: Any) -> bool:
    """For the path of a leaf in a state, or in a tuple that holds one."""
    names = [jax.tree_util.keystr((key,), simple=True) for key in keys]
    return next((name for name in names if not name.isdigit()), None) == BUFFER


def without_buffer(fields: Any) -> Any:
    return fields | {BUFFER: None} if isinstance(fields, dict) and BUFFER in fields else fields


def named_leaves(fields: Any) -> dict[str, Any]:
    """Each array by its path, such as state/params/Dense_0/kernel."""
    leaves = jax.tree.leaves_with_path({"state": fields})
    return {jax.tree_util.keystr(keys, simple=True, separator="/"): leaf for keys, leaf in leaves}


def not_finite(fields: Any) -> set[str]:
    """A phrase such as "state/scores has -inf" for each array, and each such value that it has."""
    found = set()
    for path, leaf in named_leaves(fields).items():
        if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            for piece in flat_pieces(leaf):
                found |= {f"{path} has {value}" for value in np.unique(piece[~np.isfinite(piece)].tolist())}
    return found


def is_typed_key(x: Any) -> bool:
    """True for what `jax.random.key` makes, which NumPy cannot read."""
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def key_to_data(x: Any) -> Any:
    return jax.random.key_data(x) if is_typed_key(x) else x


def data_to_key(like: Any, data: Any) -> Any:
    """The inverse of `key_to_data`, for a leaf that is of the same kind as `like`."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like)) if is_typed_key(like) else data
