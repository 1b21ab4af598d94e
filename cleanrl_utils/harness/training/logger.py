"""One seed's logs: its curves, its recent episodes and its result."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.plugins.text.summary_v2 import text_pb

from cleanrl_utils.harness.envs import Episodes, logs_of
from cleanrl_utils.harness.errors import Diverged
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.metrics import Histogram, Image
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.storage.config import UPLOAD_PENDING
from cleanrl_utils.harness.storage.events import EventWriter
from cleanrl_utils.harness.storage.folder import RunFolder
from cleanrl_utils.harness.training.console import say_cut, say_scores
from cleanrl_utils.harness.training.episode_order import StartOrder
from cleanrl_utils.harness.training.evaluation import Scores
from cleanrl_utils.harness.training.info import EpisodeInfo
from cleanrl_utils.harness.training.summaries import histogram_summary, image_summary, in_levels, to_bytes
from cleanrl_utils.harness.training.tracking import Tracker, open_tracker

EPISODE_TAGS = ("charts/episodic_return", "charts/episodic_length")
MAY_BE_NAN = "losses/explained_variance"  # when the targets are all alike


class Logger(ExitStack):
    """Until it is opened, it writes nothing. That is so in a replay, and in a run that has finished already."""

    def __init__(self, index: int, args: RunArgs, folder: RunFolder, reference_scores: Sequence[float] | None) -> None:
        super().__init__()
        self.index = index  # among the seeds that train together
        self.args = args
        self.folder = folder
        self.reference_scores = reference_scores
        self.recent: list[list[Any]] = folder.saved["recent"]  # the return and length of the last 100 episodes
        self.result: dict[str, Any] = {}
        self.events: EventWriter | None = None
        self.tracker: Tracker | None = None
        self.warnings: set[str] = set()
        self.has_learned = bool(folder.saved["step"])
        self.evaluated = 0  # the step of the last evaluation on the curves
        self.has_restarted = False  # whether the environments began anew at the checkpoint
        self.start_order: StartOrder | None = None
        self.info = EpisodeInfo()

    def open(self) -> None:
        self.evaluated = self.folder.saved.get("evaluated", 0)
        self.events = EventWriter(self.folder.path)
        self.enter_context(self.events.file)
        if not self.folder.saved["step"]:
            table = "\n".join(f"    {name} = {value!r}" for name, value in vars(self.args).items())
            self.events.write(summary=text_pb("hyperparameters", table))
        if self.args.track:
            self.tracker = self.enter_context(open_tracker(self.args, self.folder))

    def restart(self) -> None:
        self.has_restarted = True

    def warn_once(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.add(text)
            say(f"warning: {text}")

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        scalars = {}
        for tag, metric in metrics.items():
            if isinstance(metric, Image):
                self.log_image(step, tag, metric)
            elif not isinstance(metric, Histogram):
                scalars[tag] = metric
            elif self.events:
                self.events.write(step=step, summary=histogram_summary(tag, metric))
        if scalars and self.events:
            self.events.write_scalars(tuple(scalars), [step], [scalars.values()])
        if self.tracker:
            self.tracker.add(step, metrics)
            self.tracker.send_if_due()

    def log_rows(self, tags: tuple[str, ...], steps: np.ndarray, rows: np.ndarray) -> None:
        """A row for each episode, with a number for each tag."""
        if self.events:
            self.events.write_scalars(tags, steps.tolist(), rows.tolist())
        if self.tracker and len(steps):
            for tag, values in zip(tags, rows.T, strict=True):
                self.tracker.add_episodes(int(steps[-1]), tag, values)

    def log_image(self, step: int, tag: str, image: Image) -> None:
        pixels = to_bytes(tag, image)
        levels = in_levels(image)
        if not np.all((levels > -1) & (levels < 256)):
            self.warn_once(f"the image {tag} is clipped: floats span 0 to 1, and integers 0 to 255.")
        if self.events:
            self.events.write(step=step, summary=image_summary(tag, pixels))

    def record(
        self, steps: range, copies: int, episodes: Episodes, metrics: dict[str, Any], has_diverged: Callable[[], Any]
    ) -> None:
        """Check and log one iteration. `episodes` has an entry for each of its steps, if it played any."""
        start, end = steps.start, steps.stop
        logs = logs_of(episodes)
        for fault, where in ({"the reward is not finite": ~np.isfinite(episodes.returns)} | logs.faults).items():
            if where.any():
                raise Diverged(f"{fault} at step {start + where.argmax() + 1}")
        scalars = {tag: x for tag, x in metrics.items() if isinstance(x, float) and tag != MAY_BE_NAN}
        if faults := [tag for tag, x in scalars.items() if not math.isfinite(x)]:
            # A mean over no episodes is NaN too, and does no harm.
            if any(math.isinf(scalars[tag]) for tag in faults) or has_diverged():
                raise Diverged(f"not finite at step {end}: {', '.join(faults)}")
            metrics = {tag: x for tag, x in metrics.items() if tag not in faults}
        self.log_episodes(start, copies, episodes)
        self.has_learned = self.has_learned or any(not tag.startswith("charts/") for tag in metrics)
        self.log(end, metrics)

    def log_episodes(self, start: int, copies: int, episodes: Episodes) -> None:
        logs = logs_of(episodes)
        ended = episodes.over.nonzero()[0]
        steps = start + ended + 1
        columns = [episodes.returns, episodes.lengths, *logs.logged.values(), *logs.agent_returns.values()]
        values = np.column_stack([x[ended] for x in columns])
        if self.has_restarted:
            self.start_order = self.start_order or StartOrder(copies, values.shape[1])
            steps, values = self.start_order.release(episodes.over, steps, values)
        if len(steps):
            totals, info, agent_returns = np.hsplit(values, [2, 2 + len(logs.logged)])
            self.log_rows(EPISODE_TAGS, steps, totals)
            self.recent = (self.recent + totals[-100:].tolist())[-100:]
            for key, given in zip(logs.logged, info.T, strict=True):
                self.log_known([f"info/{key}"], steps, self.complete_info(key, given)[:, None])
            self.log_known([f"charts/episodic_return-{name}" for name in logs.agent_returns], steps, agent_returns)

    def log_known(self, tags: list[str], steps: np.ndarray, rows: np.ndarray) -> None:
        """As `log_rows`, but what is NaN is left out."""
        known = np.isfinite(rows)
        if tags and known.all():
            self.log_rows(tuple(tags), steps, rows)
            return
        for tag, column, own in zip(tags, rows.T, known.T, strict=True):
            self.log_rows((tag,), steps[own], column[own, None])

    def complete_info(self, key: str, given: np.ndarray) -> np.ndarray:
        values = self.info.complete(key, given)
        if not np.isfinite(given).all():
            rule = "It is a flag, so that counts as 0" if np.isfinite(values).all() else "Such ones are left out"
            self.warn_once(f"an episode ended with no number in info[{key!r}]. {rule}.")
        return values

    def record_evaluation(self, step: int, scores: Scores, video: Path | None, held_out: bool) -> None:
        returns = scores.returns[self.index]
        if not np.isfinite(returns).all():
            raise Diverged(f"the reward is not finite in the evaluation at step {step}")
        completed = {key: self.complete_info(key, values[self.index]) for key, values in scores.info.items()}
        known = {key: values[np.isfinite(values)] for key, values in completed.items()}
        info = {key: float(values.mean()) for key, values in known.items() if len(values)}
        prefix = "eval/held_out_" if held_out else "eval/"
        means = {"eval/held_out_return" if held_out else "eval/episodic_return": float(returns.mean())}
        played = {name: x[self.index][np.isfinite(x[self.index])] for name, x in scores.agent_returns.items()}
        agents = {name: float(own.mean()) for name, own in played.items() if len(own)}
        means |= {f"eval/episodic_return-{name}": mean for name, mean in agents.items()}
        normalised = {}
        if self.reference_scores:
            low, high = self.reference_scores
            normalised["normalised_score"] = float(100 * (returns.mean() - low) / (high - low))
        if step != self.evaluated:
            self.log(step, means | {prefix + key: mean for key, mean in (normalised | info).items()})
        stem = "held_out" if held_out else "eval"
        self.result[f"{stem}_returns"] = returns.tolist()
        self.result[f"{stem}_seeds"] = scores.env_seeds[self.index].tolist()
        self.result[f"{stem}_cut"] = scores.cut[self.index].tolist()
        self.result |= {f"{stem}_{key}": score for key, score in normalised.items()}
        if info:
            self.result[f"{stem}_info"] = info
        if agents:
            self.result[f"{stem}_agent_returns"] = agents
        if self.tracker:
            self.tracker.add(step, {"videos": video} if video else {})
            self.tracker.send()  # Every evaluation counts.
        title = "on held-out levels" if held_out else f"evaluation at step {step}"
        say_scores(self.args, title, returns, normalised | agents | info, video)
        say_cut(scores.cut[self.index])

    def average(self, count: int) -> list[Any]:
        """The mean return and length of the last `count` training episodes, up to 100."""
        return np.mean(self.recent[-count:], axis=0).tolist() if self.recent else [None, None]

    def flush(self) -> None:
        self.folder.require_in_place()
        if self.events:
            self.events.file.flush()

    def finish(self, step: int, seconds: float, stopped_early: bool) -> None:
        self.flush()
        final_return, _ = self.average(100)
        summary = {"steps": step, "seconds": seconds, "final_return": final_return, "eval_returns": []}
        ending = {"stopped_early": True} if stopped_early else {}
        if self.args.upload_model:
            self.folder.require_in_place()
            (self.folder.path / UPLOAD_PENDING).touch()
        self.folder.write_json("result.json", summary | ending | self.result)
        if self.start_order and len(self.start_order.starts) and not self.start_order.released:
            cause = "the episodes that began at the restart have not all ended"
            say(f"warning: {cause}, so the training score is from before step {self.folder.reached.step}.")
        if not self.has_learned:
            what = "run" if stopped_early else "budget"
            say(f"warning: the {what} ended before learning started, so the agent is untrained.")
