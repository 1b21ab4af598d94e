"""Recording an evaluation's episode."""

import json
import os
import warnings
import zlib
from pathlib import Path
from typing import Any

import imageio.v2 as imageio

from cleanrl_utils.harness.flags import ENV_FLAGS, RunArgs
from cleanrl_utils.harness.storage.config import training_flags


def prepare_to_record() -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame looks for a display
    warnings.filterwarnings("ignore", r"os.fork\(\) was called")  # The child at once becomes ffmpeg.


def open_video(path: Path) -> Any:
    """An MP4 that takes frames by `append_data`."""
    path.parent.mkdir(exist_ok=True)
    return imageio.get_writer(path, fps=30, macro_block_size=2)


def video_path(args: RunArgs, folder: Path, step: int) -> Path:
    """A replay's video does not replace training's, and one of another environment or of greedy play has its own."""
    if not args.eval_only:
        return folder / f"videos/{step}.mp4"
    trained = training_flags(folder)
    now = json.loads(json.dumps({name: getattr(args, name) for name in ENV_FLAGS if hasattr(args, name)}))
    changes = {name: value for name, value in now.items() if value != trained.get(name, type(value)())}
    elsewhere = f"-{zlib.crc32(json.dumps(changes).encode()):08x}" if changes else ""
    return folder / f"videos/replay-{step}{'-greedy' if args.eval_greedy else ''}{elsewhere}.mp4"
