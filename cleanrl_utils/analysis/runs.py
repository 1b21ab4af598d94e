"""Find run folders, ours and CleanRL's, and read one tag from each."""

import dataclasses
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils.events import EVENTS, EventFile, read_file
from cleanrl_utils.harness import config as configs
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.launch.folders import LOG, read_config, script_hash

RUN_NAME = re.compile(r"(?P<env_id>.+?)__(?P<exp_name>.+)__(?P<seed>\d+)__\w+")
CLEANRL_BOOKKEEPING = re.compile(  # CleanRL's flags that do not shape training
    "track|wandb_.*|capture_video|save_model|upload_model|hf_entity|cuda|torch_deterministic"
)


class Log(NamedTuple):
    """What a folder's event files hold."""

    steps: np.ndarray  # of the chosen tag's points
    seconds: np.ndarray  # of training so far, without the pauses between starts
    values: np.ndarray
    last_step: int  # of any tag
    tags: set[str]
    table: dict[str, str]  # CleanRL's flags
    gaps: tuple[tuple[int, int], ...] = ()  # the steps between which a part of the log was lost


@dataclasses.dataclass
class Run:
    folder: Path
    env_id: str
    name: str
    seed: int
    settings: dict[str, Any]  # all else that shaped the run
    finished: bool | None  # None if the folder cannot tell
    log: Log


def find(roots: list[Path]) -> list[Path]:
    """Every run folder in or under `roots`, once, even that of a launched run that wrote nothing."""
    found: dict[Path, Path] = {}
    for root in roots:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder")
        for parent, subfolders, files in os.walk(root, followlinks=True):
            copies = [name for name in subfolders if name == "wandb" or name.startswith(configs.SET_ASIDE)]
            subfolders[:] = sorted(set(subfolders) - set(copies))
            folder = Path(parent)
            stillborn = LOG in files and RUN_NAME.fullmatch(folder.name)
            if stillborn or {"config.json", "script.py"} <= set(files) or any(folder.glob(EVENTS)):
                found.setdefault(folder.resolve(), folder)
    return list(found.values())


def logged_steps(file: EventFile) -> np.ndarray:
    return np.unique(np.concatenate([scalars.steps for scalars in file.scalars.values()])).astype(int)


def find_gaps(starts: list[np.ndarray]) -> tuple[tuple[int, int], ...]:
    """Where one of a run's starts begins to log much later than the one before it ended."""
    longest_pause = max((np.diff(steps).max() for steps in starts if len(steps) > 1), default=math.inf)
    gaps, reached = [], 0
    for steps in starts:
        if steps[0] - reached > max(2 * longest_pause, 0.01 * starts[-1][-1]):
            gaps.append((reached, int(steps[0])))
        reached = max(reached, int(steps[-1]))
    return tuple(gaps)


def read_log(folder: Path, tag: str) -> Log:
    points, starts, earlier = [np.empty((3, 0))], [], 0.0
    tags: set[str] = set()
    table: dict[str, str] = {}
    paths = sorted(folder.glob(EVENTS))
    for path in paths:
        file = read_file(path)
        if file.damaged_after is not None and path == paths[-1]:  # Damage before a resume just leaves a gap.
            raise UserError(f"{path.name} is half-written or damaged after byte {file.damaged_after}")
        if own := file.scalars.get(tag):
            points.append(np.array([own.steps, earlier + own.wall_times - file.opened, own.values]))
        if file.scalars:
            starts.append(logged_steps(file))
        tags |= set(file.scalars)
        table |= dict(re.findall(r"^\|(\w+)\|(.*)\|$", file.hyperparameters, re.MULTILINE)[1:])
        earlier += file.closed - file.opened
    steps, seconds, values = np.concatenate(points, axis=1)
    last_step = max((int(own[-1]) for own in starts), default=0)
    return Log(steps, seconds, values, last_step, tags, table, find_gaps(starts))


def check_ending(folder: Path, log: Log) -> None:
    """A finished run's score would come from the middle of its training if the end of its log were lost."""
    if (folder / "result.json").exists():
        steps = configs.read(folder / "result.json", json.loads).get("steps", 0)
        if not reaches(log.last_step, steps):
            raise UserError(f"it trained for {steps:,} steps, but its log ends at step {log.last_step:,}")


def describe_ours(folder: Path, tag: str) -> tuple[dict[str, Any], bool]:
    config = read_config(folder)
    names = [*config["training_flags"], "exp_name"]
    if tag.startswith("eval/"):
        names += ["eval_episodes", "eval_frequency", "eval_max_steps"]
    settings = {name: config["flags"].get(name) for name in names}
    if tag.startswith("eval/") and config["flags"].get("eval_greedy"):
        settings["eval_greedy"] = True
    if "parent" in config:
        settings["checkpoint"] = config["parent"]["checkpoint"]
    if "extensions" in config:  # Its schedules were not those of a run that had the whole budget from the start.
        settings["extended"] = "+".join(f"{e['step']}/{e['earlier_total_timesteps']}" for e in config["extensions"])
    return settings | {"script": script_hash(folder / "script.py")}, (folder / "result.json").exists()


def describe_cleanrls(folder: Path, log: Log) -> tuple[dict[str, Any], bool | None]:
    named = RUN_NAME.fullmatch(folder.resolve().name)
    settings = (named.groupdict() if named else {}) | log.table
    if not {"env_id", "exp_name", "seed"} <= set(settings):
        raise UserError("it has no config.json, and is not named ENV__EXPERIMENT__SEED__TIME")
    settings = {name: value for name, value in settings.items() if not CLEANRL_BOOKKEEPING.fullmatch(name)}
    if "total_timesteps" not in settings:
        return settings, None
    budget = float(settings["total_timesteps"])  # CleanRL rounds it down to whole batches.
    return settings, reaches(log.last_step, budget) or budget - log.last_step < float(settings.get("batch_size", 0))


def reaches(step: int, budget: float) -> bool:
    """Whether a run that left no result has finished. Its last point may come an episode or a phase early."""
    return step >= 0.98 * budget


def read(folder: Path, tag: str) -> Run | str:
    """The run, or why it cannot be used."""
    try:
        if not any(folder.glob(EVENTS)):
            return "it has no event file"
        log = read_log(folder, tag)
        check_ending(folder, log)
        is_ours = (folder / "config.json").exists() or (folder / "script.py").exists()
        settings, finished = describe_ours(folder, tag) if is_ours else describe_cleanrls(folder, log)
        env_id, name, seed = settings.pop("env_id"), settings.pop("exp_name"), int(settings.pop("seed"))
    except (UserError, OSError, ValueError) as error:
        return str(error)
    if not len(log.values):
        return f"it has no {tag} by step {log.last_step:,}. Its tags are: {', '.join(sorted(log.tags)) or 'none'}"
    if not math.isfinite(log.values.sum()):
        return f"{tag} is not finite at step {log.steps[~np.isfinite(log.values)][0]:,.0f}"
    return Run(folder, env_id, name, seed, settings, finished, log)
