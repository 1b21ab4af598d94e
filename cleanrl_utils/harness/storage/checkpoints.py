"""A checkpoint: the training state and details such as its step, in Flax's MessagePack format, with checksums.

It is written and read piece by piece, so that a large array is never copied whole.

A replay buffer's large arrays of bytes, such as Atari's frames, are compressed pieces in a folder beside it. A piece's
file is named by the hash of its content. So a checkpoint writes only the pieces that have changed, and never alters one
that the checkpoint before it lists.
"""

import itertools
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any, BinaryIO

import jax
import msgpack
import numpy as np
import xxhash
import zstandard
from flax import serialization

from cleanrl_utils.harness.storage.paths import write_atomically
from cleanrl_utils.harness.storage.pytrees import BUFFER, CHUNK, StoredArray, flat_pieces
from cleanrl_utils.harness.system.errors import refusing, require

IN_CHUNKS = "__msgpack_chunked_array__"  # Flax's mark on an array that is stored so
PIECE = 2**24  # bytes of frames at most, before compression
HASHES = "piece_hashes"  # the key that marks a listing of pieces, which the file holds in the place of their array


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """Its `state` and any `envs` are nested dictionaries. In this order, a kill at any point leaves a whole one."""
    folder = path.with_suffix(".frames")
    details = dict(contents)
    state = details.pop("state")
    listed: set[Path] = set()
    if isinstance(state, dict) and BUFFER in state:
        state = state | {BUFFER: jax.tree.map(partial(write_pieces, folder, listed), state[BUFFER])}
    details |= {"crc": checksums(state), "envs_crc": checksums(details.get("envs"))}
    write_atomically(path, pack(details | {"state": state}))
    # The pieces that it has no use for, and any that a kill left half written.
    if unlisted := {*folder.glob("*.zst"), *folder.glob("*.partial")} - listed:
        sync_folder(path.parent)  # or a power cut could bring back the earlier checkpoint, which needs them
        for piece in unlisted:
            piece.unlink()


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its details, and its `state` as nested dictionaries. The file stays open for as long as its large arrays live."""
    damage = OSError, ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException
    with refusing(f"{path} is missing or damaged", *damage):
        file = open(path, "rb")
        saved = unpack(scan(file, msgpack.Unpacker(file, read_size=2**16, max_buffer_size=0)))
        intact = saved["crc"] == checksums(saved["state"]) and saved.get("envs_crc", []) == checksums(saved.get("envs"))
    require(intact, f"{path} is damaged")
    if not any(isinstance(x, StoredArray) for x in jax.tree.leaves(saved)):
        file.close()
    return saved | {"state": open_listings(path.with_suffix(".frames"), saved["state"])}


def checksums(tree: Any) -> list[int]:
    def add(crc: int, piece: np.ndarray) -> int:
        return zlib.crc32(piece.view(np.uint8).data, crc)

    return [reduce(add, flat_pieces(x), 0) for x in jax.tree.leaves(tree)]


# ---- The file ----


def pack(x: Any) -> Iterator[bytes]:
    if getattr(x, "nbytes", 0) > CHUNK:
        x = serialization.to_state_dict({IN_CHUNKS: True, "shape": x.shape, "chunks": list(flat_pieces(x))})
    if not isinstance(x, dict):
        yield serialization.msgpack_serialize(x)
        return
    yield msgpack.Packer().pack_map_header(len(x))
    for key, value in x.items():
        yield msgpack.packb(key)
        yield from pack(value)


def scan(file: BinaryIO, reader: msgpack.Unpacker) -> Any:
    """The next object, as nested dictionaries of functions that each read one value."""
    start = reader.tell()
    try:
        size = reader.read_map_header()
    except ValueError:  # It is no dictionary.
        reader.skip()
        return partial(read_value, file, start, reader.tell())
    return {reader.unpack(): scan(file, reader) for _ in range(size)}


def read_value(file: BinaryIO, start: int, end: int) -> Any:
    file.seek(start)
    return serialization.msgpack_restore(file.read(end - start))


def unpack(scanned: Any) -> Any:
    """All of it but the chunks of large arrays."""
    if callable(scanned):
        return scanned()
    if IN_CHUNKS in scanned:
        return StoredArray(unpack(scanned["shape"]).values(), scanned["chunks"].values())
    return {name: unpack(child) for name, child in scanned.items()}


# ---- The folder of frames ----


def piece_path(folder: Path, digest: Any) -> Path:
    return folder / f"{bytes(digest).hex()}.zst"


def write_pieces(folder: Path, listed: set[Path], array: Any) -> Any:
    """For a large array of bytes, write the pieces that the folder lacks, add all to `listed`, and give a listing."""
    if getattr(array, "dtype", None) != np.uint8 or array.size <= PIECE:
        return array
    if jax.default_backend() == "cpu":  # NumPy then reads it in place. From a GPU, one piece is fetched at a time.
        array = np.asarray(array)
    # As many whole rows as fit in a piece. A row that is too large is cut in the same way.
    piece_shape = np.clip([PIECE // math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)], 1, array.shape)
    hashes = []
    for corner in itertools.product(*map(range, [0] * array.ndim, array.shape, piece_shape)):
        content = np.ascontiguousarray(array[tuple(map(slice, corner, corner + piece_shape))]).data
        digest = xxhash.xxh3_128_digest(content)
        hashes.append(np.frombuffer(digest, np.uint8))
        path = piece_path(folder, digest)
        listed.add(path)
        if not path.exists():
            write_atomically(path, zstandard.compress(content))
    sync_folder(folder)
    return {"shape": np.array(array.shape), "piece_shape": piece_shape, HASHES: np.stack(hashes)}


def read_piece(path: Path) -> np.ndarray:
    message = f"{path}, a piece of the replay buffer, is missing or damaged"
    fix = "Restore it from a copy, or start a new run from this agent with --init-from."
    with refusing(message, OSError, MemoryError, zstandard.ZstdError, fix=fix):  # A header may claim any size.
        content = zstandard.decompress(path.read_bytes())
    require(xxhash.xxh3_128_hexdigest(content) == path.stem, f"{message}.\n{fix}")
    return np.frombuffer(content, np.uint8)


def open_listings(folder: Path, fields: Any) -> Any:
    """`fields`, with a `StoredArray` for each listing. No piece is opened until it is asked for."""
    if not isinstance(fields, dict):
        return fields
    if HASHES not in fields:
        return {name: open_listings(folder, x) for name, x in fields.items()}
    readers = [partial(read_piece, piece_path(folder, digest)) for digest in fields[HASHES]]
    return StoredArray(fields["shape"].tolist(), readers, is_frames=True)


def sync_folder(folder: Path) -> None:
    """Make the names of its files last through a power cut."""
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
