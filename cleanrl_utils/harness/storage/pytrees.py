"""A training state, which is any pytree of arrays, as the nested dictionaries that a checkpoint holds.

They are laid out as Flax does it: a field is known by its name, and an element of a tuple by its index.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.system.errors import require

BUFFER = "buffer"  # the field of a state that only training needs
CHUNK = 2**25  # bytes, of an array that is too large to handle whole


class StoredArray:
    """A large array that is still on disk. Each of the `readers` gives the next stretch of its elements."""

    def __init__(self, shape: Iterable[int], readers: Iterable[Callable], is_frames: bool = False) -> None:
        self.shape = tuple(shape)
        self.readers = readers
        self.is_frames = is_frames

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.concatenate(list(flat_pieces(self))).reshape(self.shape)


def flat_pieces(x: Any) -> Iterator[np.ndarray]:
    if isinstance(x, StoredArray):
        return (read() for read in x.readers)
    flat = np.asarray(x).ravel()
    length = CHUNK // flat.itemsize
    return (flat[start : start + length] for start in range(0, len(flat), length))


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
    is_array = isinstance(node, Array | np.ndarray | np.generic | int | float)
    fix = "keep it outside the state, or register its class as a pytree"
    message = f"a checkpoint holds arrays of numbers, and {path} is of type {type(node).__name__}: {fix}"
    require(is_array and (isinstance(node, Array) or np.asarray(node).dtype.kind not in "OSUMm"), message)
    return key_to_data(node)


def is_in_buffer(keys: Any) -> bool:
    """For the path of a leaf in a state, or in a tuple that holds one."""
    return jax.tree_util.keystr(keys, simple=True, separator="/").lstrip("0123456789/").partition("/")[0] == BUFFER


def without_buffer(tree: Any) -> Any:
    return jax.tree.map_with_path(lambda keys, x: None if is_in_buffer(keys) else x, tree)


def agent_fields(state: Any) -> Any:
    """What a checkpoint of the agent alone holds."""
    fields = to_fields(state)
    return fields | {BUFFER: None} if isinstance(fields, dict) and BUFFER in fields else fields


def named_leaves(tree: Any, stem: str = "state", separator: str = "/") -> dict[str, Any]:
    """Each array by its path, such as state/params/Dense_0/kernel."""
    leaves = jax.tree.leaves_with_path({stem: tree})
    return {jax.tree_util.keystr(keys, simple=True, separator=separator): leaf for keys, leaf in leaves}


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
