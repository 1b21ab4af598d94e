"""Mirroring a run to Weights & Biases."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from cleanrl_utils.harness.flags import RunArgs, with_flags
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.sharing.redaction import Redactor
from cleanrl_utils.harness.storage.description import as_json
from cleanrl_utils.harness.storage.folder import RunFolder
from cleanrl_utils.harness.storage.paths import fresh_name

# By itself, the library would send these as they are, with any paths and credentials in them.
SETTINGS: dict[str, Any] = {
    "console": "off",  # all that is printed
    "x_disable_meta": True,  # the command line, and the paths of the script and of Python
    "disable_git": True,  # the remote's URL
    "save_code": False,  # the script, and what git has not committed
}


@contextmanager
def open_tracker(args: RunArgs, folder: RunFolder) -> Iterator[Any]:
    """A run of Weights & Biases: the same one each time that this folder resumes."""
    import wandb

    redactor = Redactor()
    flags = redactor.json(as_json(args), ("flags",))
    script = redactor.source(folder.script.read_bytes(), folder.script.name)
    if redactor.places:
        say(f"Not sent to Weights & Biases, as credentials or local paths: {'; '.join(redactor.places)}")
    tracker = wandb.init(
        entity=args.wandb_entity,
        project=args.wandb_project_name,
        name=fresh_name(with_flags(args, **flags), args.seed),
        config=flags,
        id=folder.saved["id"],
        resume="allow",
        reinit="create_new",  # Other seeds have theirs open.
        settings=wandb.Settings(symlink=False, **SETTINGS),  # It keeps its own copy of a file that is saved.
    )
    tracker.define_metric("*", step_metric="global_step")
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary, folder.script.name)
        copy.write_bytes(script)
        tracker.save(copy, base_path=temporary, policy="now", glob=False)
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
