"""Mirroring a run to Weights & Biases."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.storage.folder import RunFolder
from cleanrl_utils.harness.storage.paths import fresh_name


@contextmanager
def open_tracker(args: RunArgs, folder: RunFolder) -> Iterator[Any]:
    """A run of Weights & Biases: the same one each time that this folder resumes."""
    import wandb

    tracker = wandb.init(
        entity=args.wandb_entity,
        project=args.wandb_project_name,
        name=fresh_name(args, args.seed),
        config=vars(args),
        id=folder.saved["id"],
        resume="allow",
        reinit="create_new",  # Other seeds have theirs open.
    )
    tracker.define_metric("*", step_metric="global_step")
    tracker.save(folder.script, base_path=folder.path, glob=False)
    try:
        yield tracker
    except SystemExit as stop:  # A stop that was asked for is no crash.
        tracker.mark_preempting()
        tracker.finish(exit_code=stop.code if isinstance(stop.code, int) else 1)  # 0 would count as finished.
        raise
    except BaseException:
        tracker.finish(exit_code=1)
        raise
    tracker.finish()


def track_video(tracker: Any, step: int, video: Path) -> None:
    import wandb

    tracker.log({"videos": wandb.Video(str(video), format="mp4"), "global_step": step})


def track_histogram(tracker: Any, step: int, tag: str, counts: np.ndarray, edges: np.ndarray) -> None:
    import wandb

    tracker.log({tag: wandb.Histogram(np_histogram=(counts, edges)), "global_step": step})


def track_image(tracker: Any, step: int, tag: str, pixels: np.ndarray) -> None:
    import wandb

    tracker.log({tag: wandb.Image(PIL.Image.fromarray(pixels)), "global_step": step})  # It would rescale an array.
