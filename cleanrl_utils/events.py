"""Read TensorBoard's event files."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.util.tensor_util import make_ndarray

from cleanrl_utils.harness.events import masked_crc

EVENTS = "events.out.tfevents.*"
HEAD = struct.Struct("<Q4x")  # before each event: its length, and a checksum of that
TAIL = struct.Struct("<I")  # after it: its checksum


class Scalars(NamedTuple):
    """One tag's points, in the order in which they were written."""

    steps: np.ndarray
    wall_times: np.ndarray
    values: np.ndarray


class EventFile(NamedTuple):
    scalars: dict[str, Scalars]
    hyperparameters: str  # the text under that tag
    opened: float  # the wall time of the first event
    closed: float  # and of the last
    damaged_after: int | None  # the bytes that could be read, if more follow


def records(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Each event and where it ends, up to the first bad one. TensorBoard's own reader takes several times as long."""
    end = 0
    while end + HEAD.size <= len(data):
        start = end + HEAD.size
        (length,) = HEAD.unpack_from(data, end)
        end = start + length + TAIL.size
        if end > len(data):
            return
        record = data[start : start + length]
        if masked_crc(record) != data[start + length : end]:
            return
        yield record, end


def read_file(path: Path) -> EventFile:
    data = path.read_bytes()
    points: dict[str, array] = defaultdict(lambda: array("d"))
    hyperparameters, opened, wall_time, intact = "", 0.0, 0.0, 0
    for record, end in records(data):
        event = Event.FromString(record)
        step, wall_time, intact = event.step, event.wall_time, end
        opened = opened or wall_time
        for value in event.summary.value[:]:  # A list is quicker to loop over than protobuf's container.
            if value.HasField("simple_value"):
                points[value.tag].fromlist([step, wall_time, value.simple_value])
            elif value.metadata.plugin_data.plugin_name == "scalars":
                points[value.tag].fromlist([step, wall_time, make_ndarray(value.tensor).item()])
            elif value.tag.startswith("hyperparameters"):
                hyperparameters = b"".join(value.tensor.string_val).decode(errors="replace")
    scalars = {tag: Scalars(*np.reshape(flat, (-1, 3)).T) for tag, flat in points.items()}
    return EventFile(scalars, hyperparameters, opened, wall_time, intact if intact < len(data) else None)


def read_scalars(folder: Path) -> dict[str, Scalars]:
    """Every scalar tag of a run, over all its starts. A file is read as far as it is whole, so the run may be live."""
    parts = defaultdict(list)
    for path in sorted(folder.glob(EVENTS)):
        for tag, scalars in read_file(path).scalars.items():
            parts[tag].append(scalars)
    return {tag: Scalars(*np.concatenate(own, axis=1)) for tag, own in parts.items()}
