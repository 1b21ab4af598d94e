"""Mirroring a run to Weights & Biases."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.harness.flags import RunArgs, with_flags
from cleanrl_utils.harness.metrics import Histogram, Image
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.sharing.redaction import Redactor
from cleanrl_utils.harness.storage.description import as_json
from cleanrl_utils.harness.storage.folder import RunFolder
from cleanrl_utils.harness.storage.paths import fresh_name
from cleanrl_utils.harness.training.summaries import count_values, to_bytes

INTERVAL = 0.5  # the least seconds between two points of a curve

# By itself, the library would send these as they are, with any paths and credentials in them.
SETTINGS: dict[str, Any] = {
    "console": "off",  # all that is printed
    "x_disable_meta": True,  # the command line, and the paths of the script and of Python
    "disable_git": True,  # the remote's URL
    "save_code": False,  # the script, and what git has not committed
}


class Tracker:
    """Weights & Biases takes a few rows a second. So each curve waits with its latest point, or its episodes' mean."""

    def __init__(self, run: Any) -> None:
        self.run = run
        self.points: dict[str, tuple[int, Any]] = {}  # a tag -> the step and the value that wait
        self.counts: dict[str, int] = {}  # the episodes in a value that waits
        self.sent_at = 0.0

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        self.points |= {tag: (step, value) for tag, value in metrics.items()}

    def add_episodes(self, last_step: int, tag: str, values: np.ndarray) -> None:
        earlier = self.counts.get(tag, 0)
        _, mean = self.points.get(tag, (0, 0.0))
        self.counts[tag] = earlier + len(values)
        self.points[tag] = last_step, (mean * earlier + float(values.sum(dtype=float))) / self.counts[tag]

    def send_if_due(self) -> None:
        if time.monotonic() - self.sent_at >= INTERVAL:
            self.send()

    def send(self) -> None:
        """A row for each step that has a point."""
        rows: dict[int, dict[str, Any]] = defaultdict(dict)
        for tag, (step, value) in self.points.items():
            rows[step][tag] = as_media(tag, value)
        self.points = {}
        self.counts = {}
        for step in sorted(rows):
            self.run.log(rows[step] | {"global_step": step})
        self.sent_at = time.monotonic()


def as_media(tag: str, value: Any) -> Any:
    import PIL.Image
    import wandb

    if isinstance(value, Histogram):
        _, counts, edges = count_values(value)
        return wandb.Histogram(np_histogram=(counts, edges))
    if isinstance(value, Image):
        return wandb.Image(PIL.Image.fromarray(to_bytes(tag, value)))  # It would rescale an array.
    return wandb.Video(str(value), format="mp4") if isinstance(value, Path) else value


@contextmanager
def open_tracker(args: RunArgs, folder: RunFolder) -> Iterator[Tracker]:
    with open_wandb_run(args, folder) as run:
        tracker = Tracker(run)
        try:
            yield tracker
        finally:
            tracker.send()


@contextmanager
def open_wandb_run(args: RunArgs, folder: RunFolder) -> Iterator[Any]:
    """A run of Weights & Biases: the same one each time that this folder resumes."""
    import wandb

    redactor = Redactor()
    flags = redactor.json(as_json(args), ("flags",))
    script = redactor.source(folder.script.read_bytes(), folder.script.name)
    if redactor.places:
        say(f"Not sent to Weights & Biases, as credentials or local paths: {'; '.join(redactor.places)}")
    run = wandb.init(
        entity=args.wandb_entity,
        project=args.wandb_project_name,
        name=fresh_name(with_flags(args, **flags), args.seed),
        config=flags,
        id=folder.saved["id"],
        resume="allow",
        reinit="create_new",  # Other seeds have theirs open.
        settings=wandb.Settings(symlink=False, **SETTINGS),  # It keeps its own copy of a file that is saved.
    )
    run.define_metric("*", step_metric="global_step")
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary, folder.script.name)
        copy.write_bytes(script)
        run.save(copy, base_path=temporary, policy="now", glob=False)
    try:
        yield run
    except SystemExit as stop:  # A stop that was asked for is no crash.
        run.mark_preempting()
        run.finish(exit_code=stop.code if isinstance(stop.code, int) else 1)  # 0 would count as finished.
        raise
    except BaseException:
        run.finish(exit_code=1)
        raise
    run.finish()
