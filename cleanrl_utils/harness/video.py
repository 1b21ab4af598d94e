"""Filming episodes, with no display."""

import os
import warnings
from pathlib import Path
from typing import Any

import imageio.v2 as imageio


def prepare_to_film() -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame looks for a display
    warnings.filterwarnings("ignore", r"os.fork\(\) was called")  # The child at once becomes ffmpeg.


def open_film(path: Path) -> Any:
    """An MP4 that takes frames by `append_data`."""
    path.parent.mkdir(exist_ok=True)
    return imageio.get_writer(path, fps=30, macro_block_size=2)
