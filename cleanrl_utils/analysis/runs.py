"""Find run folders, ours and CleanRL's, and read the settings and one tag's curve from each."""

import dataclasses
import json
import math
import multiprocessing
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.analysis.logs import Log, event_files, read_log
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.storage import config as configs
from cleanrl_utils.harness.storage.events import EVENTS
from cleanrl_utils.harness.storage.experiment import digest, input_hashes, script_settings
from cleanrl_utils.launch.folders import LOG, config_of, files_seen

RUN_NAME = re.compile(r"(?P<env_id>.+?)__(?P<exp_name>.+)__(?P<seed>\d+)__\w+")
CLEANRL_BOOKKEEPING = re.compile(  # CleanRL's flags that do not shape training
    "track|wandb_.*|capture_video|save_model|upload_model|hf_entity|cuda|torch_deterministic"
)
BYTES_PER_READER = 5_000_000  # Reading less than this takes less time than starting a process.


@dataclasses.dataclass
class Run:
    folder: Path
    env_id: str
    name: str
    seed: int
    settings: dict[str, Any]  # all else that shaped the run
    finished: bool | None  # None if the folder cannot tell
    stopped_at: int | None  # the step at which the script left its training loop, if that was before its budget
    log: Log
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)  # the hashes of its modules and its parent
    has_all_inputs: bool = False  # which folders of earlier formats do not record
    versions: dict[str, str] = dataclasses.field(default_factory=dict)  # of the libraries


def is_our_run(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / "script.py").exists()


def is_run(folder: Path) -> bool:
    """Ours, a launched one even if it wrote nothing, or any other with event files."""
    if is_our_run(folder):
        return True
    has_events = any(folder.glob(EVENTS))
    if RUN_NAME.fullmatch(folder.name):
        return has_events or (folder / LOG).exists()
    # A user's TensorBoard writer makes subfolders in a run's folder, as for `add_scalars`.
    return has_events and not any(map(is_our_run, folder.resolve().parents))


def find_folders(roots: Sequence[Path]) -> list[Path]:
    """Every run folder in or under `roots`, once."""
    found: dict[Path, Path] = {}
    for root in roots:
        require(root.is_dir(), f"{root} is not a folder")
        for parent, subfolders, _ in os.walk(root, followlinks=True):
            copies = [name for name in subfolders if name == "wandb" or name.startswith(configs.SET_ASIDE)]
            subfolders[:] = sorted(set(subfolders) - set(copies))
            folder = Path(parent)
            if is_run(folder):
                found.setdefault(folder.resolve(), folder)
    return list(found.values())


def has_offline_runs(roots: Sequence[Path]) -> bool:
    """Whether any run there has learned from a data set, and is evaluated."""
    found = filter(None, map(config_of, find_folders(roots)))
    return any(config.get("dataset", {}).get("environment") and config["flags"]["eval_episodes"] for config in found)


def nearly_reaches(step: int, budget: float) -> bool:
    """A run's last point may come an episode or a training phase before its end."""
    return step >= 0.98 * budget


def read_result(folder: Path) -> dict[str, Any] | None:
    path = folder / "result.json"
    return configs.read(path, json.loads) if path.exists() else None


def our_settings(folder: Path, tag: str) -> dict[str, Any]:
    config = configs.read_config(folder)
    flags = config["flags"]
    settings = script_settings(folder) | {"exp_name": flags.get("exp_name")}
    if tuned_from := flags.get("tuned_from"):  # Those flags differ from task to task, within one experiment.
        settings |= tuned_from["defaults"] | {"tuned": True}
    if not tag.startswith("eval/"):
        return settings
    settings |= {name: flags.get(name) for name in ("eval_episodes", "eval_frequency", "eval_max_steps")}
    settings |= {name: flags[name] for name in ("eval_greedy", "eval_env_kwargs") if flags.get(name)}
    for change in config.get("evaluation_changes", []):
        differing = [name for name in configs.EVAL_FLAGS if (change.get(name) or None) != (flags.get(name) or None)]
        changed = [f"{name}:{change.get(name)}" for name in differing]
        settings["evaluated"] = f"{settings.get('evaluated', '')} {' '.join(changed) or 'as at first'}".strip()
    return settings


def read_inputs(folder: Path) -> dict[str, str]:
    config = configs.read_config(folder) if is_our_run(folder) else {}
    return files_seen(folder).get("modules", {}) | input_hashes(config) | tuned_input(config.get("flags", {}))


def tuned_input(flags: dict[str, Any]) -> dict[str, str]:
    """The values that `--tuned` gave count as a module would that only this task imports."""
    if not flags.get("tuned_from"):
        return {}
    return {f"{flags['env_id']}.yaml": digest({name: flags[name] for name in flags["tuned_from"]["defaults"]})}


def cleanrl_settings(folder: Path, log: Log) -> dict[str, Any]:
    named = RUN_NAME.fullmatch(folder.resolve().name)
    settings = (named.groupdict() if named else {}) | log.hyperparameters
    is_known = {"env_id", "exp_name", "seed"} <= set(settings)
    require(is_known, "it has no config.json, and is not named ENV__EXPERIMENT__SEED__TIME")
    return {name: value for name, value in settings.items() if not CLEANRL_BOOKKEEPING.fullmatch(name)}


def cleanrl_finished(settings: dict[str, Any], last_step: int) -> bool | None:
    if "total_timesteps" not in settings:
        return None
    budget = float(settings["total_timesteps"])  # CleanRL rounds it down to whole batches.
    return nearly_reaches(last_step, budget) or budget - last_step < float(settings.get("batch_size", 0))


def read_run(folder: Path, tag: str) -> Run:
    """Raises an error that says why, if the run cannot be used."""
    own_files, _ = event_files(folder)
    require(own_files, "it has no event file")
    log = read_log(folder, tag)
    if log.damage:
        raise UserError(log.damage)
    result = read_result(folder)
    steps = result.get("steps", 0) if result else 0
    stopped_early = bool(result and result.get("stopped_early"))
    unlogged = log.longest_pause if stopped_early else 0  # A script may leave its loop before it logs that iteration.
    if not nearly_reaches(log.last_step + unlogged, steps):  # Its score would come from the middle of its training.
        raise UserError(f"it trained for {steps:,} steps, but its log ends at step {log.last_step:,}")
    if (folder / "config.json").exists() or (folder / "script.py").exists():
        settings = our_settings(folder, tag)
        finished: bool | None = result is not None
    else:
        settings = cleanrl_settings(folder, log)
        finished = cleanrl_finished(settings, log.last_step)
    tags = ", ".join(sorted(log.tags)) or "none"
    require(len(log.values), f"it has no {tag} by step {log.last_step:,}. Its tags are: {tags}")
    if not math.isfinite(log.values.sum()):
        raise UserError(f"{tag} is not finite at step {log.steps[~np.isfinite(log.values)][0]:,.0f}")
    config = configs.read_config(folder) if is_our_run(folder) else {}
    return Run(
        folder=folder,
        env_id=settings.pop("env_id"),
        name=settings.pop("exp_name"),
        seed=int(settings.pop("seed")),
        settings=settings,
        finished=finished,
        stopped_at=steps if stopped_early else None,
        log=log,
        inputs=read_inputs(folder),
        has_all_inputs=config.get("format", 0) >= 3,
        versions=config.get("versions", {}),
    )


def run_or_reason(folder: Path, tag: str) -> Run | str:
    try:
        return read_run(folder, tag)
    except (UserError, OSError, ValueError) as error:
        return str(error)


def read_in_parallel(folders: list[Path], tag: str) -> list[Run | str]:
    size = sum(path.stat().st_size for folder in folders for path in folder.glob(EVENTS) if path.is_file())
    readers = min(size // BYTES_PER_READER, os.cpu_count() or 1, 8)
    if readers < 2:
        return [run_or_reason(folder, tag) for folder in folders]
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(readers, context) as pool:
        return list(pool.map(partial(run_or_reason, tag=tag), folders))


def read_runs(roots: Sequence[Path], tag: str, notes: list[str]) -> tuple[list[Run], list[Path]]:
    """The runs under `roots`, and the folders that cannot be used. The notes get the reason for each of those."""
    folders = find_folders(roots)
    runs = []
    unusable = []
    for folder, run in zip(folders, read_in_parallel(folders, tag), strict=True):
        if isinstance(run, Run):
            runs.append(run)
        else:
            notes.append(f"Left out {folder}: {run}")
            unusable.append(folder)
    return runs, unusable
