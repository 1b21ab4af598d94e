"""Writing TensorBoard's event files."""

import struct
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event


def masked_crc(data: bytes) -> bytes:
    """The checksum that the TFRecord format defines."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class EventFile:
    """A new event file. TensorBoard's own writer is too slow for thousands of environments."""

    def __init__(self, folder: Path) -> None:
        self.file = open(folder / f"events.out.tfevents.{time.time()}", "xb")
        self.templates: dict[tuple[str, ...], tuple[Event, list[Any]]] = {}
        self.write(file_version="brain.Event:2")

    def write(self, **fields: Any) -> None:
        self.append(Event(wall_time=time.time(), **fields))

    def write_scalars(self, tags: tuple[str, ...], steps: Iterable[int], rows: Iterable[Iterable[float]]) -> None:
        """An event for each step, with a row of numbers that has one for each tag."""
        if tags not in self.templates:  # Filling in an event is quicker than building one.
            event = Event(summary={"value": [{"tag": tag} for tag in tags]})
            self.templates[tags] = event, list(event.summary.value)
        event, slots = self.templates[tags]
        event.wall_time = time.time()
        for step, row in zip(steps, rows, strict=True):
            event.step = step
            for slot, number in zip(slots, row, strict=True):
                slot.simple_value = number
            self.append(event)

    def append(self, event: Event) -> None:
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        self.file.write(length + masked_crc(length) + data + masked_crc(data))
