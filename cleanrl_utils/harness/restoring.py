"""Putting what checkpoints hold into a script's first state."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax import Array, lax

from cleanrl_utils.harness.checkpoints import BUFFER
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.packing import StoredArray, flat_pieces
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.seeds import stack_seeds


def restore_state(like: Any, each_seed: list[Any], source: Path, stays: Callable[[str], bool] = lambda _: False) -> Any:
    """`like`, with the `state` of each seed's checkpoint in it. A part whose path `stays` is left as it is.

    So is a buffer that the checkpoint lacks. The large arrays of `like` are used up.
    """
    misfits: list[str] = []

    def overlay(own: Any, saved: list[Any], path: str) -> Any:
        if stays(path) or (path == f"state/{BUFFER}" and saved[0] is None) or (own is None and saved[0] is None):
            return own
        if isinstance(own, dict) and isinstance(saved[0], dict):
            saved = [chain_adam(own, fields) for fields in saved]
            misfits.extend(
                f"{path}/{key} is absent here" for key in saved[0] if key not in own and not stays(f"{path}/{key}")
            )
            return {
                key: overlay(part, [fields.get(key) for fields in saved], f"{path}/{key}") for key, part in own.items()
            }
        needed = describe_part(own, seeds_axis=len(saved) > 1)
        if describe_part(saved[0]) != needed:
            misfits.append(f"{path} is {describe_part(saved[0])} there and {needed} here")
            return own
        if isinstance(saved[0], StoredArray) and isinstance(own, Array):
            return fill_in(own, saved)
        return stack_seeds([np.asarray(x) for x in saved])

    fields = overlay(serialization.to_state_dict(like), each_seed, "state")
    more = f", and {len(misfits) - 2} more" if len(misfits) > 2 else ""
    cause = "The observations, the actions or the network differ in size."
    require(not misfits, f"the agent in {source} does not fit: {', '.join(misfits[:2])}{more}.\n{cause}")
    return serialization.from_state_dict(like, fields)


def describe_part(x: Any, seeds_axis: bool = False) -> str:
    if x is None or isinstance(x, dict):
        return "absent" if x is None else "a group of arrays"
    shape = x.shape if hasattr(x, "shape") else ()
    return str(shape[1:] if seeds_axis else shape)


def chain_adam(like: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 may hold Adam's moments bare, where `optax.adam` has them as the first link of a chain."""
    return {"0": fields, "1": {}} if set(fields) == {"count", "mu", "nu"} and set(like) == {"0", "1"} else fields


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


def only_training_needs(path: str) -> bool:
    return path in (f"state/{BUFFER}", "state/key") or path.endswith("opt_state")


def inherit_state(like: Any, each_seed: list[Any], source: Path) -> Any:
    """`like` with the weights and normalisers of other runs. A field that only one side has is passed over."""
    own = {name for name in serialization.to_state_dict(like) if not only_training_needs(f"state/{name}")}
    theirs = {name for name in each_seed[0] if not only_training_needs(f"state/{name}")}
    require(own & theirs, f"the agent in {source} does not fit: it has {sorted(theirs)}, and this one {sorted(own)}")
    if own != theirs:
        say(f"warning: of the agent in {source}, only {', '.join(sorted(own & theirs))} has a place in this one")
    shared = [{name: fields[name] for name in own & theirs} for fields in each_seed]
    fresh = {f"state/{name}" for name in own - theirs}
    return restore_state(like, shared, source, lambda path: only_training_needs(path) or path in fresh)
