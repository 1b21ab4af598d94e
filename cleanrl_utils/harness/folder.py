"""One seed's run folder: its flags, its code, its checkpoint and its result."""

import json
import os
import tempfile
from contextlib import AbstractContextManager
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax

from cleanrl_utils.harness.checkpoints import BUFFER, checkpoint_path, read_checkpoint, without_buffer, write_checkpoint
from cleanrl_utils.harness.config import FORMAT, SET_ASIDE, read_config, training_flags
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.files import write_atomically
from cleanrl_utils.harness.flags import MAY_CHANGE, RunArgs
from cleanrl_utils.harness.identity import code_hash
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.space_files import space_to_json
from cleanrl_utils.harness.spelling import flag
from cleanrl_utils.harness.standins import as_opened

EVENT_FILES = "events.out.tfevents.*"
OUTPUT = (EVENT_FILES, "checkpoints", "videos", "result*.json")  # what training adds to a folder
PACKAGES = "jax flax optax envpool gymnasium ale-py pettingzoo numpy gymnax craftax brax playground".split()
STORED_PACKAGE = b'''"""The harness that this run ran with. Python looks here first when it starts script.py."""

import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)  # The installed tools stay within reach.
'''


def python_files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("*.py")}


# Read on import, in case of an upgrade during the run. A standalone script has the harness inside it already.
HARNESS_FILES = python_files(Path(__file__).parent) if __package__ == "cleanrl_utils.harness" else {}


class Reached(NamedTuple):
    step: int
    finished: bool


class RunFolder:
    """Making one reads the checkpoint that it `needs`, or else the latest if there is one. It writes nothing."""

    def __init__(self, path: Path, needs: str | None = None) -> None:
        self.path = path
        self.script = path / "script.py"
        self.checkpoint = path / "checkpoints/latest.msgpack"
        self.saved: dict[str, Any] = {"step": 0, "seconds": 0.0, "recent": [], "logs": {}, "id": os.urandom(8).hex()}
        if needs or self.checkpoint.exists():
            self.saved = read_checkpoint(checkpoint_path(path, needs or "latest"))

    @property
    def reached(self) -> Reached:
        return Reached(self.saved["step"], (self.path / "result.json").exists())

    def lock(self) -> AbstractContextManager:
        try:
            return filelock.FileLock(self.path / ".lock", blocking=False).acquire()
        except OSError as error:
            raise UserError(f"{self.path} is in use by another process, or cannot be written: {error}") from error

    def check(self, args: RunArgs) -> None:
        """Refuse a folder that holds anything but this experiment."""
        if not (self.path / "config.json").exists():
            taken = any(any(self.path.glob(name)) for name in ("script.py", "cleanrl_utils", "spaces.json", *OUTPUT))
            require(not taken, f"{self.path} holds another program's files: choose another --run-dir")
            return
        flags = as_json(args)
        saved = training_flags(self.path)
        if args.eval_only:  # An agent may be tested on any environment that it fits.
            saved = {name: value for name, value in saved.items() if not name.startswith("env_")}
        elif self.is_extended_by(args):
            del saved["total_timesteps"]
            can_go_on = self.saved["step"] or not self.reached.finished
            require(can_go_on, f"{self.path} has no checkpoint to train on from: choose another --run-dir")
        changes = ", ".join(f"{flag(name)} {value}" for name, value in saved.items() if flags.get(name) != value)
        require(not changes, f"{self.path} was trained with {changes}: use that, or another --run-dir")
        if self.script.exists() and code_hash(self.script.read_bytes()) != code_hash(args.script.source):
            require(args.eval_only, f"this script's code differs from {self.script}: use that, or another --run-dir")
            say(f"warning: this script's code differs from {self.script}, which trained the agent")

    def check_resumable(self, state: Any) -> None:
        """A kept or an uploaded agent lacks what training needs."""
        lacks_buffer = getattr(state, BUFFER, None) is not None and self.saved["state"].get(BUFFER) is None
        message = f"{self.checkpoint} holds only an agent, and cannot be resumed: start a new run with --init-from"
        require(not lacks_buffer and "score" not in self.saved, message)

    def is_extended_by(self, args: RunArgs) -> bool:
        has_config = (self.path / "config.json").exists()
        return has_config and args.total_timesteps > training_flags(self.path)["total_timesteps"]

    def extend(self, args: RunArgs) -> None:
        """Record the larger budget. The result of the smaller one is kept under another name."""
        config = read_config(self.path)
        step = self.saved["step"]
        if self.reached.finished:
            (self.path / "result.json").replace(self.path / f"result-at-{step}.json")
        if step:
            extension = {"step": step, "earlier_total_timesteps": config["flags"]["total_timesteps"]}
            config["extensions"] = [*config.get("extensions", []), extension]
        config["flags"]["total_timesteps"] = args.total_timesteps
        self.write_json("config.json", config)

    def describe(self, args: RunArgs, parent: dict[str, Any] | None = None, envs: Any = None) -> None:
        """Write what the folder lacks of its flags, its code and its environment's spaces."""
        if not (self.path / "config.json").exists():
            flags = as_json(args)
            config = {
                "format": FORMAT,
                "device": jax.devices()[0].device_kind,
                "versions": {name: found.version for name in PACKAGES for found in distributions(name=name)},
                "flags": flags,
                "training_flags": [name for name in flags if not MAY_CHANGE.fullmatch(name)],
            }
            self.write_json("config.json", config | ({"parent": parent} if parent else {}))
        if (opened := as_opened(envs)) and not (self.path / "spaces.json").exists():
            spaces = {"observation": opened.pool.single_observation_space, "action": opened.pool.single_action_space}
            self.write_json("spaces.json", {name: space_to_json(space) for name, space in spaces.items()})
        if not self.script.exists():
            write_atomically(self.script, args.script.source)
        if HARNESS_FILES:
            self.store_harness()

    def store_harness(self) -> None:
        package = self.path / "cleanrl_utils"
        if python_files(package / "harness") == HARNESS_FILES:
            return
        write_atomically(package / "__init__.py", STORED_PACKAGE)
        if (package / "harness").exists():
            earlier = Path(tempfile.mkdtemp(prefix=f"until-step-{self.saved['step']}-", dir=package))
            (package / "harness").rename(earlier / "harness")
            say(f"The harness has changed since this run began. The earlier one is kept in {earlier}")
        (package / "partial").mkdir(exist_ok=True)
        for name, source in HARNESS_FILES.items():
            (package / "partial" / name).write_bytes(source)
        (package / "partial").rename(package / "harness")

    def cut_logs(self) -> None:
        """Drop the steps after the checkpoint, which are about to be logged anew. With none, set all aside."""
        if not self.saved["step"] and (earlier := [path for name in OUTPUT for path in self.path.glob(name)]):
            aside = Path(tempfile.mkdtemp(prefix=SET_ASIDE, dir=self.path))
            aside.chmod(self.path.stat().st_mode)
            for path in earlier:
                path.rename(aside / path.name)
            say(
                f"warning: there is no checkpoint to resume from, so it starts again. The earlier curves are in {aside}"
            )
        for name, size in self.saved["logs"].items():
            if not (self.path / name).exists() or (self.path / name).stat().st_size < size:
                say(f"warning: {self.path / name} has been cut or deleted, so the curves will have a gap")
        for path in self.path.glob(EVENT_FILES):
            os.truncate(path, min(path.stat().st_size, self.saved["logs"].get(path.name, 0)))

    def save(self, state: Any, **notes: Any) -> None:
        logs = {path.name: path.stat().st_size for path in self.path.glob(EVENT_FILES)}
        self.saved |= notes | {"logs": logs}
        write_checkpoint(self.checkpoint, self.saved, state)

    def keep_agent(self, state: Any, step: int, score: float, by_step: bool) -> None:
        """After an evaluation: as the best if it is, and perhaps `by_step`. Training cannot resume from either."""
        notes = {"step": step, "score": score, "seconds": 0.0, "recent": [], "logs": {}, "id": self.saved["id"]}
        best = self.checkpoint.with_stem("best")
        if not best.exists() or score > read_checkpoint(best)["score"]:
            write_checkpoint(best, notes, without_buffer(state))
        if by_step:
            write_checkpoint(self.checkpoint.with_stem(f"step-{step}"), notes, without_buffer(state))

    def write_json(self, name: str, fields: dict[str, Any]) -> None:
        write_atomically(self.path / name, json.dumps(fields, indent=2).encode())


def as_json(args: RunArgs) -> dict[str, Any]:
    return json.loads(json.dumps(vars(args), default=str))
