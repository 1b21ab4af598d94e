"""A checkpoint: the training state and a few notes on it, as MessagePack with checksums."""

import zlib
from functools import reduce
from pathlib import Path
from typing import Any

import jax
import msgpack
import numpy as np
from flax import serialization

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.files import open_atomically
from cleanrl_utils.harness.packing import StoredArray, flat_pieces, pack, unpack

BUFFER = "buffer"  # the field of a state that only training needs


def checksums(state: Any) -> list[int]:
    def checksum(x: Any) -> int:
        return reduce(lambda crc, piece: zlib.crc32(np.ascontiguousarray(piece).data, crc), flat_pieces(x), 0)

    return [checksum(x) for x in jax.tree.leaves(state)]


def all_finite(state: Any) -> bool:
    return all(np.isfinite(piece).all() for x in jax.tree.leaves(state) for piece in flat_pieces(x))


def without_buffer(state: Any) -> Any:
    """As nested dictionaries."""
    fields = serialization.to_state_dict(state)
    return fields | {BUFFER: None} if BUFFER in fields else fields


def write_checkpoint(path: Path, notes: dict[str, Any], state: Any) -> None:
    fields = serialization.to_state_dict(state)
    with open_atomically(path) as file:
        file.writelines(pack(notes | {"crc": checksums(fields), "state": fields}))


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its notes, and its `state` as nested dictionaries. The file stays open for as long as its large arrays live."""
    try:
        file = open(path, "rb")
        saved = dict(unpack(file))
        intact = not file.read(1) and saved.get("crc") == checksums(saved.get("state"))
    except (OSError, ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error
    if not any(isinstance(x, StoredArray) for x in jax.tree.leaves(saved.get("state"))):
        file.close()
    require(intact, f"{path} is damaged")
    return saved


def checkpoint_path(folder: Path, choice: str) -> Path:
    """For `latest`, `best` or a step."""
    name = f"step-{choice}" if choice.isdigit() else choice
    path = folder / "checkpoints" / f"{name}.msgpack"
    if choice != "latest" and not path.exists():
        kept = ", ".join(sorted(other.stem.removeprefix("step-") for other in path.parent.glob("*.msgpack")))
        cure = "an evaluation keeps the best, and with --keep-checkpoints its own step"
        raise UserError(f"{folder} has no checkpoint {choice}, only {kept or 'none'}: {cure}")
    return path
