"""All that is checked and written down for one seed."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.plugins.text.summary_v2 import text_pb

from cleanrl_utils.harness.checkpoints import all_finite, without_buffer
from cleanrl_utils.harness.envs import Episodes, notes_of
from cleanrl_utils.harness.errors import Diverged
from cleanrl_utils.harness.events import EventFile
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.folder import RunFolder
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.tracking import open_tracker, track_video

EPISODE_TAGS = ("charts/episodic_return", "charts/episodic_length")
MAY_BE_NAN = "losses/explained_variance"  # when the targets are all alike


class Journal(ExitStack):
    def __init__(self, index: int, args: RunArgs, folder: RunFolder) -> None:
        super().__init__()
        self.index = index  # among the seeds that train together
        self.args = args
        self.folder = folder
        self.recent: list[list[Any]] = folder.saved["recent"]  # the return and length of the last 100 episodes
        self.result: dict[str, Any] = {}
        self.tracker: Any = None
        self.info_checked = False
        self.has_learned = bool(folder.saved["step"])

    def open(self) -> None:
        self.folder.cut_logs()
        self.events = EventFile(self.folder.path)
        self.enter_context(self.events.file)
        if not self.folder.saved["step"]:
            table = "\n".join(f"    {name} = {value!r}" for name, value in vars(self.args).items())
            self.events.write(summary=text_pb("hyperparameters", table))
        if self.args.track:
            self.tracker = self.enter_context(open_tracker(self.args, self.folder))

    def log(self, step: int, scalars: dict[str, Any]) -> None:
        self.log_rows(tuple(scalars), [step], [list(scalars.values())])

    def log_rows(self, tags: tuple[str, ...], steps: list[int], rows: list[list[Any]]) -> None:
        self.events.write_scalars(tags, steps, rows)
        if self.tracker:
            for step, row in zip(steps, rows, strict=True):
                self.tracker.log(dict(zip(tags, row, strict=True), global_step=step))

    def record(self, start: int, episodes: Episodes, scalars: dict[str, float], state: Callable[[], Any]) -> None:
        """Check and log the iteration that began at step `start`. `episodes` has an entry for each of its steps."""
        end = start + len(episodes.over)
        notes = notes_of(episodes)
        for fault, where in ({"the reward is not finite": ~np.isfinite(episodes.returns)} | notes.faults).items():
            if where.any():
                raise Diverged(f"{fault} at step {start + where.argmax() + 1}")
        if faults := [tag for tag, x in scalars.items() if not math.isfinite(x) and tag != MAY_BE_NAN]:
            # A mean over no episodes is NaN too, and does no harm.
            if any(math.isinf(scalars[tag]) for tag in faults) or not all_finite(without_buffer(state())):
                raise Diverged(f"not finite at step {end}: {', '.join(faults)}")
            scalars = {tag: x for tag, x in scalars.items() if tag not in faults}
        ended = episodes.over.nonzero()[0]
        if len(ended):
            rows = list(map(list, zip(episodes.returns[ended].tolist(), episodes.lengths[ended].tolist(), strict=True)))
            self.log_rows(EPISODE_TAGS, (start + ended + 1).tolist(), rows)
            self.recent = (self.recent + rows[-100:])[-100:]
            self.log_info(start + ended + 1, {key: values[ended] for key, values in notes.logged.items()})
        self.has_learned = self.has_learned or any(not tag.startswith("charts/") for tag in scalars)
        self.log(end, scalars)

    def log_info(self, steps: np.ndarray, info: dict[str, np.ndarray]) -> None:
        for key, values in info.items():
            known = np.isfinite(values)
            self.log_rows((f"info/{key}",), steps[known].tolist(), values[known, None].tolist())
            if not (self.info_checked or known.all()):
                say(f"warning: an episode ended with no number in info[{key!r}]. Its curve leaves out such ones.")
        self.info_checked = self.info_checked or not all(np.isfinite(values).all() for values in info.values())

    def record_evaluation(self, step: int, means: dict[str, float], video: Path | None) -> None:
        if not self.args.eval_only:
            self.log(step, means)
        if self.tracker and video:
            track_video(self.tracker, video, step)

    def average(self, count: int) -> list[Any]:
        """The mean return and length of the last `count` training episodes, up to 100."""
        return np.mean(self.recent[-count:], axis=0).tolist() if self.recent else [None, None]

    def flush(self) -> None:
        self.events.file.flush()

    def save(self, step: int, seconds: float, state: Any) -> None:
        if not all_finite(state):
            raise Diverged(f"the weights are not finite at step {step}")
        self.flush()
        self.folder.save(state, step=step, seconds=seconds, recent=self.recent)

    def finish(self, step: int, seconds: float) -> None:
        self.flush()
        final_return, _ = self.average(100)
        summary = {"steps": step, "seconds": seconds, "final_return": final_return, "eval_returns": []}
        self.folder.write_json("result.json", summary | self.result)
        if not self.has_learned:
            say("warning: the budget ended before learning started, so the agent is untrained.")
