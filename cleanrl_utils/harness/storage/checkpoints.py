"""A checkpoint: the training state and details such as its step, as MessagePack with checksums."""

import zlib
from functools import reduce
from pathlib import Path
from typing import Any

import jax
import msgpack
import numpy as np

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.storage.files import open_atomically
from cleanrl_utils.harness.storage.frames import delete_unlisted, open_frames, store_frames
from cleanrl_utils.harness.storage.packing import StoredArray, flat_pieces, pack, unpack


def checksums(state: Any) -> list[int]:
    def checksum(x: Any) -> int:
        return reduce(
            lambda crc, piece: zlib.crc32(np.ascontiguousarray(piece).view(np.uint8).data, crc), flat_pieces(x), 0
        )

    return [checksum(x) for x in jax.tree.leaves(state)]


def frames_folder(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".frames")


def write_checkpoint(path: Path, details: dict[str, Any], fields: Any) -> None:
    """`fields` is the state as nested dictionaries. In this order, a kill at any point leaves a whole checkpoint."""
    fields = store_frames(frames_folder(path), fields)
    with open_atomically(path) as file:
        file.writelines(pack(details | {"crc": checksums(fields), "state": fields}))
    delete_unlisted(frames_folder(path), fields)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its details, and its `state` as nested dictionaries. The file stays open for as long as its large arrays live."""
    try:
        file = open(path, "rb")
        saved = dict(unpack(file))
        intact = not file.read(1) and saved.get("crc") == checksums(saved.get("state"))
    except (OSError, ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error
    if not any(isinstance(x, StoredArray) for x in jax.tree.leaves(saved.get("state"))):
        file.close()
    require(intact, f"{path} is damaged")
    return saved | {"state": open_frames(frames_folder(path), saved.get("state"))}


def checkpoint_path(folder: Path, choice: str) -> Path:
    """For `latest`, `best` or a step."""
    name = f"step-{choice}" if choice.isdigit() else choice
    path = folder / "checkpoints" / f"{name}.msgpack"
    if choice != "latest" and not path.exists():
        kept = ", ".join(sorted(other.stem.removeprefix("step-") for other in path.parent.glob("*.msgpack")))
        fix = "an evaluation keeps the best, and with --keep-checkpoints its own step"
        raise UserError(f"{folder} has no checkpoint {choice}, only {kept or 'none'}: {fix}")
    return path
