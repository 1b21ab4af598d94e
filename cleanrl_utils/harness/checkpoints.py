"""A checkpoint: the training state and a few notes on it, as MessagePack with checksums."""

import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from cleanrl_utils.harness.config import read
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.files import write_atomically


def checksums(state: Any) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(x).data) for x in jax.tree.leaves(state)]


def write_checkpoint(path: Path, notes: dict[str, Any], state: Any) -> None:
    fields = serialization.to_state_dict(state)
    write_atomically(path, serialization.msgpack_serialize(notes | {"crc": checksums(fields), "state": fields}))


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its notes, and its `state` as nested dictionaries."""
    saved = read(path, serialization.msgpack_restore)
    require(saved.get("crc") == checksums(saved.get("state")), f"{path} is damaged")
    return saved


def restore_state(like: Any, fields: dict[str, Any]) -> Any:
    """A checkpoint's `state`, in the types of `like`."""
    return serialization.from_state_dict(like, chain_adam(serialization.to_state_dict(like), fields))


def chain_adam(like: Any, fields: Any) -> Any:
    """Format 1 may hold Adam's moments bare, where `optax.adam` has them as the first link of a chain."""
    if not (isinstance(like, dict) and isinstance(fields, dict)):
        return fields
    if set(fields) == {"count", "mu", "nu"} and set(like) == {"0", "1"}:
        return {"0": fields, "1": {}}
    return {name: chain_adam(like.get(name), part) for name, part in fields.items()}
