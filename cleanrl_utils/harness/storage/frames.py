"""A replay buffer's large arrays of bytes, such as Atari's frames, as compressed pieces in a folder of their own.

A piece's file is named by the hash of its content. So a checkpoint writes only the pieces that have changed, and never
alters one that the checkpoint before it lists.
"""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash
import zstandard

from cleanrl_utils.harness.storage.paths import write_atomically
from cleanrl_utils.harness.storage.pytrees import BUFFER, StoredArray, window
from cleanrl_utils.harness.system.errors import refusing, require

PIECE = 2**24  # bytes at most, before compression
HASHES = "piece_hashes"  # the key that marks a listing, which a checkpoint holds in place of such an array


def corners(shape: Any, piece_shape: Any) -> Iterator[tuple[int, ...]]:
    """Where each piece begins in the array."""
    return itertools.product(*map(range, [0] * len(shape), shape, piece_shape))


def piece_paths(folder: Path, hashes: Any) -> list[Path]:
    return [folder / f"{bytes(digest).hex()}.zst" for digest in hashes]


def read_pieces(folder: Path, listing: dict[str, np.ndarray]) -> Iterator[tuple[Any, np.ndarray]]:
    fix = "Restore it from a copy, or start a new run from this agent with --init-from."
    shape, piece_shape = listing["shape"], listing["piece_shape"]
    for corner, path in zip(corners(shape, piece_shape), piece_paths(folder, listing[HASHES]), strict=True):
        message = f"{path}, a piece of the replay buffer, is missing or damaged"
        with refusing(message, OSError, MemoryError, zstandard.ZstdError, fix=fix):  # A header may claim any size.
            content = zstandard.decompress(path.read_bytes())
        require(xxhash.xxh3_128_hexdigest(content) == path.stem, f"{message}.\n{fix}")
        yield corner, np.frombuffer(content, np.uint8).reshape(np.minimum(piece_shape, shape - corner))


def write_pieces(folder: Path, array: Any) -> Any:
    """For a large array of bytes, write the pieces that the folder lacks, and return the listing of all."""
    if getattr(array, "dtype", None) != np.uint8 or array.size <= PIECE:
        return array
    if jax.default_backend() == "cpu":  # NumPy then reads it in place. From a GPU, one piece is fetched at a time.
        array = np.asarray(array)
    # As many whole rows as fit in a piece. A row that is too large is cut in the same way.
    piece_shape = np.clip([PIECE // math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)], 1, array.shape)
    hashes = []
    for corner in corners(array.shape, piece_shape):
        content = np.ascontiguousarray(array[window(corner, piece_shape)]).data
        hashes.append(np.frombuffer(xxhash.xxh3_128_digest(content), np.uint8))
        (path,) = piece_paths(folder, hashes[-1:])
        if not path.exists():
            write_atomically(path, zstandard.compress(content))
    sync_folder(folder)
    return {"shape": np.array(array.shape), "piece_shape": piece_shape, HASHES: np.stack(hashes)}


def is_listing(node: Any) -> bool:
    return isinstance(node, dict) and HASHES in node


def store_frames(folder: Path, fields: Any) -> Any:
    """`fields`, with a listing for each large array of bytes in its buffer. The agent itself needs no pieces."""
    if not (isinstance(fields, dict) and BUFFER in fields):
        return fields
    return fields | {BUFFER: jax.tree.map(partial(write_pieces, folder), fields[BUFFER])}


def open_frames(folder: Path, fields: Any) -> Any:
    """`fields`, with a `StoredArray` for each listing. No file is opened until its pieces are asked for."""
    if is_listing(fields):
        return StoredArray(tuple(fields["shape"].tolist()), partial(read_pieces, folder, fields))
    return {name: open_frames(folder, child) for name, child in fields.items()} if isinstance(fields, dict) else fields


def delete_unlisted(folder: Path, fields: Any) -> None:
    """The pieces that a new checkpoint of these `fields` has no use for, and any that a kill left half written."""
    hashes = [digest for x in jax.tree.leaves(fields, is_listing) if is_listing(x) for digest in x[HASHES]]
    if unlisted := {*folder.glob("*.zst"), *folder.glob("*.partial")} - set(piece_paths(folder, hashes)):
        sync_folder(folder.parent)  # or a power cut could bring back the earlier checkpoint, which needs them
        for path in unlisted:
            path.unlink()


def sync_folder(folder: Path) -> None:
    """Make the names of its files last through a power cut."""
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
