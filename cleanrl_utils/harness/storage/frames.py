"""A replay buffer's large arrays of bytes, such as Atari's frames, as compressed pieces in a folder of their own.

A piece's file is named by the hash of its content. So a checkpoint writes only the pieces that have changed, and never
alters one that the checkpoint before it lists.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash
import zstandard

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.storage.files import sync_folder, write_atomically
from cleanrl_utils.harness.storage.pytrees import BUFFER

PIECE = 2**24  # bytes at most, before compression
HASHES = "piece_hashes"  # the key that marks a listing, which a checkpoint holds in place of such an array


def piece_shape_for(shape: Sequence[int]) -> list[int]:
    """As many whole rows as fit in a piece. A row that is too large is cut in the same way."""
    fitting = [PIECE // math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return np.clip(fitting, 1, shape).tolist()


def piece_slices(shape: Sequence[int], piece_shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Where each piece lies in the array."""
    each_axis = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, piece_shape, strict=True)
    ]
    return itertools.product(*each_axis)


def piece_path(folder: Path, digest: bytes) -> Path:
    return folder / f"{digest.hex()}.zst"


class StoredFrames:
    """An array of bytes that is still in its pieces. No file is opened until they are asked for."""

    dtype = np.dtype(np.uint8)

    def __init__(self, folder: Path, listing: dict[str, np.ndarray]) -> None:
        self.shape = tuple(listing["shape"].tolist())
        self.piece_shape = listing["piece_shape"].tolist()
        self.paths = [piece_path(folder, digest.tobytes()) for digest in listing[HASHES]]

    def pieces(self) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
        """Each one's place in the array, and its content."""
        for place, path in zip(piece_slices(self.shape, self.piece_shape), self.paths, strict=True):
            yield place, read_piece(path).reshape([side.stop - side.start for side in place])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        whole = np.empty(self.shape, self.dtype)
        for place, piece in self.pieces():
            whole[place] = piece
        return whole


def read_piece(path: Path) -> np.ndarray:
    message = f"{path}, a piece of the replay buffer, is missing or damaged"
    fix = "Restore it from a copy, or start a new run from this agent with --init-from."
    try:
        content = zstandard.decompress(path.read_bytes())
    except (OSError, MemoryError, zstandard.ZstdError) as error:  # A damaged header may claim any size.
        raise UserError(f"{message}: {error}\n{fix}") from error
    require(xxhash.xxh3_128_hexdigest(content) == path.stem, f"{message}.\n{fix}")
    return np.frombuffer(content, np.uint8)


def is_in_ram(array: Any) -> bool:
    return isinstance(array, np.ndarray) or all(device.platform == "cpu" for device in array.devices())


def write_pieces(folder: Path, array: Any) -> dict[str, np.ndarray]:
    """Write those that the folder lacks, and return the listing of all."""
    if is_in_ram(array):  # NumPy then reads it in place. From a GPU, one piece is fetched at a time.
        array = np.asarray(array)
    piece_shape = piece_shape_for(array.shape)
    hashes = []
    for place in piece_slices(array.shape, piece_shape):
        content = np.ascontiguousarray(array[place]).data
        digest = xxhash.xxh3_128_digest(content)
        path = piece_path(folder, digest)
        if not path.exists():
            write_atomically(path, zstandard.compress(content))
        hashes.append(np.frombuffer(digest, np.uint8))
    sync_folder(folder)
    return {"shape": np.array(array.shape), "piece_shape": np.array(piece_shape), HASHES: np.stack(hashes)}


def is_listing(node: Any) -> bool:
    return isinstance(node, dict) and HASHES in node


def store_frames(folder: Path, fields: Any) -> Any:
    """`fields`, with a listing for each large array of bytes in its buffer. The agent itself needs no pieces."""

    def store(x: Any) -> Any:
        is_frames = getattr(x, "dtype", None) == np.uint8 and x.size > PIECE
        return write_pieces(folder, x) if is_frames else x

    if not (isinstance(fields, dict) and BUFFER in fields):
        return fields
    return fields | {BUFFER: jax.tree.map(store, fields[BUFFER])}


def open_frames(folder: Path, fields: Any) -> Any:
    """`fields`, with `StoredFrames` for each listing."""
    if is_listing(fields):
        return StoredFrames(folder, fields)
    if isinstance(fields, dict):
        return {name: open_frames(folder, child) for name, child in fields.items()}
    return fields


def frames_in(fields: Any) -> list[StoredFrames]:
    return [x for x in jax.tree.leaves(fields) if isinstance(x, StoredFrames)]


def delete_unlisted(folder: Path, fields: Any) -> None:
    """The pieces that a new checkpoint of these `fields` has no use for, and any that a kill left half written."""
    listed = {path for frames in frames_in(open_frames(folder, fields)) for path in frames.paths}
    unlisted = {*folder.glob("*.zst"), *folder.glob("*.partial")} - listed
    if unlisted:
        sync_folder(folder.parent)  # or a power cut could bring back the earlier checkpoint, which needs them
    for path in unlisted:
        path.unlink()
