"""Metrics that are more than a number. `run.log` takes them, and so does `run.record` from a compiled iteration."""

from typing import Any, NamedTuple


class Histogram(NamedTuple):
    """The distribution of an array of any shape. Values that are not finite are left out."""

    values: Any


class Image(NamedTuple):
    """[height, width], or [height, width, channels] with 1, 3 or 4. Integers span 0 to 255, and floats 0 to 1."""

    pixels: Any
