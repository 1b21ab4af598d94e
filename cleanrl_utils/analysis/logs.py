"""Read one tag's curve from a run folder's event files, over all the starts of the run."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cleanrl_utils.harness.storage.events import EVENTS, EventFile, read_file

HARNESS_FILE = re.compile(r"events\.out\.tfevents\.\d+\.\d{1,7}")


class Log(NamedTuple):
    steps: np.ndarray  # of the chosen tag's points
    seconds: np.ndarray  # of training so far, without the pauses between starts
    values: np.ndarray
    last_step: int  # of any tag
    longest_pause: int  # the most steps between two points of any tags, within one start
    tags: set[str]
    hyperparameters: dict[str, str]  # the table that CleanRL logs
    gaps: tuple[tuple[int, int], ...]  # the steps between which a part of the log was lost
    damage: str | None  # what is wrong with the end of the log, as may be while it is written


def event_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The run's own files, one for each start, and those that a user's TensorBoard writer put beside them."""
    paths = sorted(folder.glob(EVENTS))
    if not (folder / "config.json").exists():
        return paths, []
    own = [path for path in paths if HARNESS_FILE.fullmatch(path.name)]
    return own, [path for path in paths if path not in own]


def logged_steps(file: EventFile) -> np.ndarray:
    return np.unique(np.concatenate([scalars.steps for scalars in file.scalars.values()])).astype(int)


def longest_pause(steps_by_start: list[np.ndarray]) -> int:
    """0 if no start has two points."""
    return max((int(np.diff(steps).max()) for steps in steps_by_start if len(steps) > 1), default=0)


def find_gaps(steps_by_start: list[np.ndarray]) -> tuple[tuple[int, int], ...]:
    """Where one of a run's starts begins to log much later than the one before it ended."""
    usual = longest_pause(steps_by_start) or math.inf
    gaps = []
    reached = 0
    for steps in steps_by_start:
        if steps[0] - reached > max(2 * usual, 0.01 * steps_by_start[-1][-1]):
            gaps.append((reached, int(steps[0])))
        reached = max(reached, int(steps[-1]))
    return tuple(gaps)


def own_points(starts: list[EventFile], tag: str) -> np.ndarray:
    """The rows are steps, seconds of training, and values."""
    parts = [np.empty((3, 0))]
    elapsed = 0.0
    for file in starts:
        if scalars := file.scalars.get(tag):
            parts.append(np.array([scalars.steps, elapsed + scalars.wall_times - file.opened, scalars.values]))
        elapsed += file.closed - file.opened
    return np.concatenate(parts, axis=1)


def add_user_points(points: np.ndarray, file: EventFile, starts: list[EventFile], tag: str) -> np.ndarray:
    """Merge those of a user's file by step. Their time counts only while one of the run's `starts` was training."""
    scalars = file.scalars[tag]
    seconds = np.zeros(len(scalars.steps))
    for start in starts:
        seconds += np.clip(scalars.wall_times, start.opened, start.closed) - start.opened
    merged = np.concatenate([points, [scalars.steps, seconds, scalars.values]], axis=1)
    return merged[:, np.argsort(merged[0], kind="stable")]


def read_log(folder: Path, tag: str) -> Log:
    """A user's files add tags and points. All else comes from the run's own."""
    own_paths, user_paths = event_files(folder)
    starts = [read_file(path) for path in own_paths]
    user_files = [read_file(path) for path in user_paths]
    points = own_points(starts, tag)
    for file in user_files:
        if tag in file.scalars:
            points = add_user_points(points, file, starts, tag)
    hyperparameters: dict[str, str] = {}
    for file in starts:
        hyperparameters |= re.findall(r"^\|(\w+)\|(.*)\|$", file.hyperparameters, re.MULTILINE)[1:]
    damage = None
    if starts and starts[-1].damaged_after is not None:  # Damage before a resume just leaves a gap.
        damage = f"{own_paths[-1].name} is half-written or damaged after byte {starts[-1].damaged_after}"
    steps_by_start = [logged_steps(file) for file in starts if file.scalars]
    return Log(
        steps=points[0],
        seconds=points[1],
        values=points[2],
        last_step=max((int(steps[-1]) for steps in steps_by_start), default=0),
        longest_pause=longest_pause(steps_by_start),
        tags={name for file in starts + user_files for name in file.scalars},
        hyperparameters=hyperparameters,
        gaps=find_gaps(steps_by_start),
        damage=damage,
    )
