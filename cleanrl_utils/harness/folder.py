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

from cleanrl_utils.harness.checkpoints import read_checkpoint, write_checkpoint
from cleanrl_utils.harness.config import FORMAT, training_flags
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.files import write_atomically
from cleanrl_utils.harness.flags import MAY_CHANGE, RunArgs
from cleanrl_utils.harness.identity import code_hash
from cleanrl_utils.harness.spelling import flag

EVENT_FILES = "events.out.tfevents.*"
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
    """Making one reads the checkpoint, if there is one, and writes nothing."""

    def __init__(self, path: Path, needs_checkpoint: bool = False) -> None:
        self.path = path
        self.script = path / "script.py"
        self.checkpoint = path / "checkpoints/latest.msgpack"
        self.saved: dict[str, Any] = {"step": 0, "seconds": 0.0, "recent": [], "logs": {}, "id": os.urandom(8).hex()}
        if needs_checkpoint or self.checkpoint.exists():
            self.saved = read_checkpoint(self.checkpoint)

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
            ours = [self.script, self.checkpoint, self.path / "cleanrl_utils", *self.path.glob(EVENT_FILES)]
            taken = any(path.exists() for path in ours)
            require(not taken, f"{self.path} holds another program's files: choose another --run-dir")
            return
        flags = as_json(args)
        saved = training_flags(self.path)
        changes = ", ".join(f"{flag(name)} {value}" for name, value in saved.items() if flags.get(name) != value)
        require(not changes, f"{self.path} was trained with {changes}: use that, or another --run-dir")
        if self.script.exists() and code_hash(self.script.read_bytes()) != code_hash(args.script.source):
            require(args.eval_only, f"this script's code differs from {self.script}: use that, or another --run-dir")
            print(f"warning: this script's code differs from {self.script}, which trained the agent")

    def describe(self, args: RunArgs) -> None:
        """Write what the folder lacks of its flags and its code."""
        if not (self.path / "config.json").exists():
            flags = as_json(args)
            config = {
                "format": FORMAT,
                "device": jax.devices()[0].device_kind,
                "versions": {name: found.version for name in PACKAGES for found in distributions(name=name)},
                "flags": flags,
                "training_flags": [name for name in flags if not MAY_CHANGE.fullmatch(name)],
            }
            write_atomically(self.path / "config.json", json.dumps(config, indent=2).encode())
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
            print(f"The harness has changed since this run began. The earlier one is kept in {earlier}")
        (package / "partial").mkdir(exist_ok=True)
        for name, source in HARNESS_FILES.items():
            (package / "partial" / name).write_bytes(source)
        (package / "partial").rename(package / "harness")

    def cut_logs(self) -> None:
        """Drop the steps after the checkpoint, which are about to be logged anew."""
        for path in self.path.glob(EVENT_FILES):
            os.truncate(path, min(path.stat().st_size, self.saved["logs"].get(path.name, 0)))

    def save(self, state: Any, **notes: Any) -> None:
        logs = {path.name: path.stat().st_size for path in self.path.glob(EVENT_FILES)}
        self.saved |= notes | {"logs": logs}
        write_checkpoint(self.checkpoint, self.saved, state)

    def write_result(self, result: dict[str, Any]) -> None:
        write_atomically(self.path / "result.json", json.dumps(result, indent=2).encode())


def as_json(args: RunArgs) -> dict[str, Any]:
    return json.loads(json.dumps(vars(args), default=str))
