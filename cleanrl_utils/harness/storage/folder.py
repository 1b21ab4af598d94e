"""One seed's run folder: its lock, its checkpoint, and how far it has come."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.projects.imports import Module
from cleanrl_utils.harness.projects.project import Project
from cleanrl_utils.harness.storage import description
from cleanrl_utils.harness.storage.checkpoints import checkpoint_path, checksums, read_checkpoint, write_checkpoint
from cleanrl_utils.harness.storage.config import read, read_config, training_flags
from cleanrl_utils.harness.storage.events import EVENTS
from cleanrl_utils.harness.storage.experiment import checkpoint_details
from cleanrl_utils.harness.storage.pytrees import has_buffer
from cleanrl_utils.harness.storage.rewinding import BEST, SAVED_BEST, log_sizes, rewind, set_all_aside

OUTPUT = (EVENTS, "checkpoints", "videos", "result*.json")  # what training adds to a folder
RECORD = ("script.py", "__main__.py", "cleanrl_utils", "spaces.json")  # and what describes it, beside config.json
LATEST = "checkpoints/latest.msgpack"


class Reached(NamedTuple):
    step: int
    finished: bool


def peek(path: Path) -> Reached:
    """How far the run has come. Without its lock, that may change at any moment."""
    step = checkpoint_details(path / LATEST)["step"] if (path / LATEST).exists() else 0
    return Reached(step, (path / "result.json").exists())


class RunFolder:
    """Making one takes the lock of a folder that exists, and only then reads it. It writes nothing.

    `locks` holds the lock until it closes. Without that, as in a replay, none is taken.
    """

    def __init__(self, path: Path, args: RunArgs, locks: ExitStack | None) -> None:
        self.path = path
        self.script = path / "script.py"
        self.checkpoint = path / LATEST
        self.saved: dict[str, Any] = {"step": 0, "seconds": 0.0, "recent": [], "logs": {}, "id": os.urandom(8).hex()}
        self.env_fields: Any = None  # the environments' state in the checkpoint
        self.locks = locks
        self.locked: os.stat_result | None = None
        if path.exists():
            self.lock()
        self.has_config = (path / "config.json").exists()
        self.earlier_output = [own for pattern in OUTPUT for own in path.glob(pattern)]  # not the script's, from now on
        if args.eval_only or self.checkpoint.exists():
            self.read_checkpoint(str(args.checkpoint) if args.eval_only else "latest")
        self.reached = Reached(self.saved["step"], (path / "result.json").exists())

    def read_checkpoint(self, choice: str) -> None:
        self.saved = read_checkpoint(checkpoint_path(self.path, choice))
        self.env_fields = self.saved.pop("envs", None)
        require(self.saved.pop("envs_crc", []) == checksums(self.env_fields), f"{self.checkpoint} is damaged")

    def lock(self) -> None:
        if not self.locks:
            return
        try:
            self.locks.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
        except OSError as error:
            raise UserError(f"{self.path} is in use by another process, or cannot be written: {error}") from error
        self.locked = self.path.stat()

    def create(self) -> None:
        """Take the lock of a folder that did not exist when this run began."""
        if self.locks and not self.locked:
            self.lock()
            message = f"another process has trained in {self.path} since this one began: repeat the command"
            require(not (self.path / "config.json").exists(), message)

    def require_in_place(self) -> None:
        """Or the rest of the run would go to a new folder of the old name."""
        if self.locked and not (self.path.exists() and os.path.samestat(self.path.stat(), self.locked)):
            fix = "resume it from its last checkpoint, with --run-dir set to where it is now"
            raise UserError(f"{self.path} was moved or deleted during training: {fix}")

    def check(self, args: RunArgs, project: Project, modules: dict[str, Module], envs: Any, needs_buffer: bool) -> None:
        """Refuse a folder that holds anything but this experiment."""
        if not self.has_config:
            taken = self.earlier_output or any((self.path / name).exists() for name in RECORD)
            require(not taken, f"{self.path} holds another program's files: choose another --run-dir")
            description.check_storable(self.path, modules)
            return
        description.check_flags(self.path, args)
        description.check_code(self.path, project, modules, only_warn=args.eval_only)
        if not args.eval_only:
            description.check_parent(self.path, project)
            self.check_resumable(needs_buffer)
            self.check_budget(args.total_timesteps)
            has_begun = self.reached.step or self.reached.finished
            if has_begun and project.dataset:  # Its hash covers its spaces.
                description.check_dataset(self.path, project.dataset)
            elif has_begun:
                description.check_spaces(self.path, envs)

    def check_budget(self, budget: int) -> None:
        step = self.reached.step
        if self.reached.finished:
            step = read(self.path / "result.json", json.loads)["steps"]
            message = f"{self.path} has no checkpoint to train on from its step {step:,}: choose another --run-dir"
            require(step == self.reached.step or budget <= self.budget, message)
        fix = "give a --total-timesteps of at least that, or another --run-dir"
        require(budget >= step, f"{self.path} has reached step {step:,}: {fix}")

    def check_resumable(self, needs_buffer: bool) -> None:
        """A kept or an uploaded agent lacks what training needs."""
        lacks_buffer = needs_buffer and self.reached.step and not has_buffer(self.saved["state"])
        message = f"{self.checkpoint} holds only an agent, and cannot be resumed: start a new run with --init-from"
        require(not lacks_buffer and "score" not in self.saved, message)

    @property
    def budget(self) -> int:
        return training_flags(self.path)["total_timesteps"]

    def has_more_to_do(self, args: RunArgs) -> bool:
        return not self.reached.finished or args.total_timesteps > self.budget

    def begin(self, args: RunArgs, project: Project, parent: dict[str, Any] | None, envs: Any) -> None:
        """Make the folder ready for the steps after its checkpoint."""
        step = self.reached.step
        if step:
            self.change_budget(args.total_timesteps)
            description.note_changes(self.path, args, project, step)
            self.rewind()
        else:
            set_all_aside(self.path, self.earlier_output)
            (self.path / "spaces.json").unlink(missing_ok=True)
            description.describe_anew(self.path, args, project, parent)
        description.store_spaces(self.path, envs)
        description.store_harness(self.path, step)

    def change_budget(self, budget: int) -> None:
        """The result of an earlier budget is kept under another name."""
        config = read_config(self.path)
        step = self.reached.step
        if budget == self.budget:
            return
        changes = config.pop("extensions", [])
        has_trained_since = not changes or changes[-1]["step"] != step
        earlier = self.budget if has_trained_since else changes.pop()["earlier_total_timesteps"]
        if budget != earlier:
            changes.append({"step": step, "earlier_total_timesteps": earlier})
        if self.reached.finished:  # The checkpoint came before the final evaluation, which must stay on its curve.
            config["last_finish"] = {"step": step, "logs": log_sizes(self.path)}
            self.write_json("config.json", read_config(self.path) | {"last_finish": config["last_finish"]})
            repeats = len(list(self.path.glob(f"result-at-{step}[.-]*")))
            suffix = f"-{repeats + 1}" if repeats else ""
            (self.path / "result.json").rename(self.path / f"result-at-{step}{suffix}.json")
        config["flags"]["total_timesteps"] = budget
        self.write_json("config.json", config | ({"extensions": changes} if changes else {}))

    def rewind(self) -> None:
        step = self.reached.step
        finish = read_config(self.path).get("last_finish")
        if finish and finish["step"] == step:
            self.saved |= {"logs": self.saved["logs"] | finish["logs"], "evaluated": step}
        rewind(self.path, step, self.saved["logs"])

    def save(self, fields: Any, env_fields: Any, **details: Any) -> None:
        self.require_in_place()
        self.saved |= details | {"logs": log_sizes(self.path)}
        envs = {} if env_fields is None else {"envs_crc": checksums(env_fields), "envs": env_fields}
        write_checkpoint(self.checkpoint, self.saved | envs, fields)
        (self.path / SAVED_BEST).unlink(missing_ok=True)

    def keep_agent(self, fields: Any, step: int, score: float, by_step: bool) -> None:
        """After an evaluation: as the best if it is, and perhaps `by_step`. Training cannot resume from either."""
        self.require_in_place()
        details = {"step": step, "score": score, "seconds": 0.0, "recent": [], "logs": {}, "id": self.saved["id"]}
        best = self.path / BEST
        earlier = read_checkpoint(best) if best.exists() else None
        if not earlier or score > earlier["score"]:
            if earlier and earlier["step"] <= self.saved["step"] < step:
                write_checkpoint(self.path / SAVED_BEST, earlier, earlier.pop("state"))
            write_checkpoint(best, details, fields)
        if by_step:
            write_checkpoint(best.with_stem(f"step-{step}"), details, fields)

    def write_json(self, name: str, fields: dict[str, Any]) -> None:
        self.require_in_place()
        description.write_json(self.path / name, fields)
