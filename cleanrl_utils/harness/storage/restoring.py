"""Putting what checkpoints hold into a script's first state."""

import math
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.storage.frames import StoredFrames
from cleanrl_utils.harness.storage.older_formats import upgrade_fields
from cleanrl_utils.harness.storage.packing import StoredArray, flat_pieces
from cleanrl_utils.harness.storage.pytrees import BUFFER, data_to_key, is_leaf, key_to_data, open_node


def restore_state(like: Any, each_seed: list[Any], source: Path, skipped: Container[str] = ()) -> Any:
    """`like`, with the `state` of each seed's checkpoint in it. The large arrays of `like` are used up.

    The parts at the `skipped` paths stay as they are, and so does a buffer that the checkpoint lacks.
    """
    misfits: list[str] = []

    def overlay(own: Any, saved: list[Any], path: str) -> Any:
        if path in skipped or (saved[0] is None and (own is None or path == f"state/{BUFFER}")):
            return own
        if own is not None and not is_leaf(own) and isinstance(saved[0], dict):
            children, structure = open_node(own, path)
            saved = [upgrade_fields(children, fields) for fields in saved]
            extra = [f"{path}/{name}" for name in saved[0] if name not in children]
            misfits.extend(f"{part} is absent here" for part in extra if part not in skipped)
            return structure.unflatten(
                overlay(child, [fields.get(name) for fields in saved], f"{path}/{name}")
                for name, child in children.items()
            )
        needed = describe_part(key_to_data(own), has_seeds=len(saved) > 1)
        if describe_part(saved[0]) != needed:
            misfits.append(f"{path} is {describe_part(saved[0])} there and {needed} here")
            return own
        if isinstance(saved[0], StoredArray) and isinstance(own, Array) and saved[0].dtype == own.dtype:
            return fill_in(own, saved)
        if isinstance(saved[0], StoredFrames) and isinstance(own, Array) and saved[0].dtype == own.dtype:
            return fill_in_frames(own, saved)
        return data_to_key(own, np.stack(saved) if len(saved) > 1 else np.asarray(saved[0]))

    state = overlay(like, each_seed, "state")
    more = f", and {len(misfits) - 2} more" if len(misfits) > 2 else ""
    cause = "The observations, the actions or the network differ in size."
    require(not misfits, f"the agent in {source} does not fit: {', '.join(misfits[:2])}{more}.\n{cause}")
    return state


def describe_part(x: Any, has_seeds: bool = False) -> str:
    if x is None:
        return "absent"
    if not is_leaf(x):
        return "a group of arrays"
    shape = getattr(x, "shape", ())
    return str(shape[1:] if has_seeds else shape)


@partial(jax.jit, donate_argnums=0)
def write_rows(array: Array, rows: Array, corner: list[int]) -> Array:
    return lax.dynamic_update_slice(array, lax.expand_dims(rows, range(array.ndim - rows.ndim)), corner)


def fill_in(array: Array, each_seed: list[StoredArray]) -> Array:
    """In place, and piece by piece."""
    for seed, stored in enumerate(each_seed):
        row_size = math.prod(stored.shape[1:])
        done = 0
        rest = np.zeros(0, array.dtype)
        for piece in flat_pieces(stored):
            flat = np.concatenate([rest, piece])
            whole, rest = np.split(flat, [len(flat) // row_size * row_size])
            corner = [seed, done, *[0] * (len(stored.shape) - 1)][-array.ndim :]
            array = write_rows(array, whole.reshape(-1, *stored.shape[1:]), corner).block_until_ready()
            done += len(whole) // row_size
    return array


def fill_in_frames(array: Array, each_seed: list[StoredFrames]) -> Array:
    """In place, and piece by piece."""
    for seed, stored in enumerate(each_seed):
        for place, piece in stored.pieces():
            corner = [seed, *(side.start for side in place)][-array.ndim :]
            array = write_rows(array, piece, corner).block_until_ready()
    return array
