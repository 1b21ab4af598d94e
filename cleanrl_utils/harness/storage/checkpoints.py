"""A checkpoint: the training state and details such as its step, in Flax's MessagePack format, with checksums.

It is written and read piece by piece, so that a large array is never copied whole.
"""

import math
import zlib
from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any, BinaryIO

import jax
import msgpack
import numpy as np
from flax import serialization

from cleanrl_utils.harness.storage.frames import delete_unlisted, open_frames, store_frames
from cleanrl_utils.harness.storage.paths import write_atomically
from cleanrl_utils.harness.storage.pytrees import PIECE, StoredArray, flat_pieces
from cleanrl_utils.harness.system.errors import refusing, require

IN_PIECES = "__msgpack_chunked_array__"  # Flax's mark on an array that is stored so


def checksums(tree: Any) -> list[int]:
    def add(crc: int, piece: np.ndarray) -> int:
        return zlib.crc32(np.ascontiguousarray(piece).view(np.uint8).data, crc)

    return [reduce(add, flat_pieces(x), 0) for x in jax.tree.leaves(tree)]


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """Its `state` and any `envs` are nested dictionaries. In this order, a kill at any point leaves a whole one."""
    details = dict(contents)
    state = store_frames(path.with_suffix(".frames"), details.pop("state"))
    details |= {"crc": checksums(state), "envs_crc": checksums(details.get("envs"))}
    write_atomically(path, pack(details | {"state": state}))
    delete_unlisted(path.with_suffix(".frames"), state)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its details, and its `state` as nested dictionaries. The file stays open for as long as its large arrays live."""
    damage = OSError, ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException
    with refusing(f"{path} is missing or damaged", *damage):
        file = open(path, "rb")
        saved = dict(unpack(file))
        intact = not file.read(1) and saved["crc"] == checksums(saved["state"])
        require(intact and saved.get("envs_crc", []) == checksums(saved.get("envs")), f"{path} is damaged")
    if not any(isinstance(x, StoredArray) for x in jax.tree.leaves(saved)):
        file.close()
    return saved | {"state": open_frames(path.with_suffix(".frames"), saved["state"])}


def pack(x: Any) -> Iterator[bytes]:
    def numbered(items: Any) -> dict[str, Any]:
        return {str(i): item for i, item in enumerate(items)}

    if getattr(x, "nbytes", 0) > PIECE:
        x = {IN_PIECES: True, "shape": numbered(x.shape), "chunks": numbered(flat_pieces(x))}
    if not isinstance(x, dict):
        yield serialization.msgpack_serialize(x)
        return
    yield msgpack.Packer().pack_map_header(len(x))
    for key, value in x.items():
        yield msgpack.packb(key)
        yield from pack(value)


def unpack(file: BinaryIO, later: bool = False) -> Any:
    """The next object. With `later`, all in it that is no dictionary is given as a function that reads it."""
    start = file.tell()
    reader = msgpack.Unpacker(file, read_size=2**16, max_buffer_size=0)

    def read() -> Any:
        file.seek(start)
        return serialization.msgpack_restore(file.read(end - start))

    try:
        entries = reader.read_map_header()
    except ValueError:  # It is no dictionary.
        reader.skip()
        end = file.seek(start + reader.tell())
        return read if later else read()
    file.seek(start + reader.tell())
    found: dict[Any, Any] = {}
    for _ in range(entries):
        key = unpack(file)
        found[key] = unpack(file, later or (key == "chunks" and IN_PIECES in found))
    if IN_PIECES not in found:
        return found
    shape = tuple(found["shape"].values())
    return StoredArray(shape, partial(whole_rows, shape, found["chunks"].values()))


def whole_rows(shape: tuple[int, ...], chunks: Any) -> Iterator[tuple[list[int], np.ndarray]]:
    """The pieces of a `StoredArray`. Flax's chunks may end within a row."""
    row_size = math.prod(shape[1:])
    done = 0
    rest: list[np.ndarray] = []
    for read in chunks:
        flat = np.concatenate([*rest, read()])
        whole, *rest = np.split(flat, [len(flat) // row_size * row_size])
        yield [done] + [0] * len(shape[1:]), whole.reshape(-1, *shape[1:])
        done += len(whole) // row_size
