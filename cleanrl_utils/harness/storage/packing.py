"""Flax's MessagePack format, written and read piece by piece, so that a large array is never copied whole."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import msgpack
import numpy as np
from flax import serialization

PIECE = 2**25  # bytes
IN_PIECES = "__msgpack_chunked_array__"  # Flax's mark on an array that is stored so


class StoredArray:
    """A large array that is still in its file."""

    def __init__(self, file: BinaryIO, shape: tuple[int, ...], spans: list[tuple[int, int]]) -> None:
        self.file = file
        self.shape = shape
        self.spans = spans

    @property
    def dtype(self) -> np.dtype:
        return read_span(self.file, *self.spans[0]).dtype

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.concatenate(list(flat_pieces(self))).reshape(self.shape)


def flat_pieces(x: Any) -> Iterator[np.ndarray]:
    if isinstance(x, StoredArray):
        yield from (read_span(x.file, *span) for span in x.spans)
    else:
        flat = np.asarray(x).reshape(-1)
        length = PIECE // flat.itemsize
        yield from (flat[start : start + length] for start in range(0, len(flat), length))


def numbered(items: Any) -> dict[str, Any]:
    return {str(i): item for i, item in enumerate(items)}


def pack(x: Any) -> Iterator[bytes]:
    if getattr(x, "nbytes", 0) > PIECE:
        x = {IN_PIECES: True, "shape": numbered(x.shape), "chunks": numbered(flat_pieces(x))}
    if not isinstance(x, dict):
        yield serialization.msgpack_serialize(x)
        return
    yield msgpack.Packer().pack_map_header(len(x))
    for key, value in x.items():
        yield msgpack.packb(key)
        yield from pack(value)


def read_span(file: BinaryIO, start: int, end: int) -> Any:
    file.seek(start)
    return serialization.msgpack_restore(file.read(end - start))


def unpack(file: BinaryIO, skip: bool = False) -> Any:
    """The next object. With `skip`, all in it that is no dictionary is given as where it starts and ends."""
    start = file.tell()
    reader = msgpack.Unpacker(file, read_size=2**16, max_buffer_size=0)
    try:
        entries = reader.read_map_header()
    except ValueError:  # It is no dictionary.
        reader.skip()
        end = file.seek(start + reader.tell())
        return (start, end) if skip else read_span(file, start, end)
    file.seek(start + reader.tell())
    found: dict[Any, Any] = {}
    for _ in range(entries):
        key = unpack(file)
        found[key] = unpack(file, skip or (key == "chunks" and IN_PIECES in found))
    if IN_PIECES in found:
        return StoredArray(file, tuple(found["shape"].values()), list(found["chunks"].values()))
    return found
