"""One seed's run folder: its flags, its code, its checkpoint and its result."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple, Self

import filelock
import jax

from cleanrl_utils.harness.errors import UserError, flag, require
from cleanrl_utils.harness.flags import ENV_FLAGS, RunArgs, training_flag_names
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.simulators.override import as_opened
from cleanrl_utils.harness.storage.checkpoints import checkpoint_path, read_checkpoint, write_checkpoint
from cleanrl_utils.harness.storage.config import FORMAT, SET_ASIDE, read_config, training_flags
from cleanrl_utils.harness.storage.events import EVENTS, OWN_EVENTS
from cleanrl_utils.harness.storage.files import write_atomically
from cleanrl_utils.harness.storage.pytrees import BUFFER
from cleanrl_utils.harness.storage.source import HARNESS_FILES, PACKAGE_INIT, code_hash, python_files
from cleanrl_utils.harness.storage.spaces import spaces_to_json

OUTPUT = (EVENTS, "checkpoints", "videos", "result*.json")  # what training adds to a folder
PACKAGES = "jax flax optax envpool gymnasium ale-py pettingzoo numpy gymnax craftax brax playground".split()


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
        self.first_fingerprint = self.fingerprint()
        self.earlier_output = self.output()  # What the script itself writes from now on is not among it.
        if needs or self.checkpoint.exists():
            self.saved = read_checkpoint(checkpoint_path(path, needs or "latest"))

    @classmethod
    def of(cls, args: RunArgs, path: Path) -> Self:
        return cls(path, str(args.checkpoint) if args.eval_only else None)

    def output(self) -> list[Path]:
        return [path for pattern in OUTPUT for path in self.path.glob(pattern)]

    def fingerprint(self) -> list[int | None]:
        """It changes when a process trains here."""
        files = [self.checkpoint, self.path / "result.json"]
        return [file.stat().st_mtime_ns if file.exists() else None for file in files]

    @property
    def reached(self) -> Reached:
        return Reached(self.saved["step"], (self.path / "result.json").exists())

    @contextmanager
    def lock(self) -> Iterator[None]:
        try:
            held = filelock.FileLock(self.path / ".lock", blocking=False).acquire()
        except OSError as error:
            raise UserError(f"{self.path} is in use by another process, or cannot be written: {error}") from error
        with held:
            is_unchanged = self.fingerprint() == self.first_fingerprint
            require(
                is_unchanged, f"another process has trained in {self.path} since this one began: repeat the command"
            )
            yield

    def check(self, args: RunArgs) -> None:
        """Refuse a folder that holds anything but this experiment."""
        if not (self.path / "config.json").exists():
            has_record = any((self.path / name).exists() for name in ("script.py", "cleanrl_utils", "spaces.json"))
            taken = has_record or self.earlier_output
            require(not taken, f"{self.path} holds another program's files: choose another --run-dir")
            return
        flags = as_json(args)
        saved = training_flags(self.path)
        if args.eval_only:  # An agent may be tested on any environment that it fits.
            saved = {name: value for name, value in saved.items() if name not in ENV_FLAGS}
        elif self.is_extended_by(args):
            del saved["total_timesteps"]
            can_go_on = self.saved["step"] or not self.reached.finished
            require(can_go_on, f"{self.path} has no checkpoint to train on from: choose another --run-dir")
        changes = ", ".join(f"{flag(name)} {value}" for name, value in saved.items() if flags.get(name) != value)
        require(not changes, f"{self.path} was trained with {changes}: use that, or another --run-dir")
        if self.script.exists() and code_hash(self.script.read_bytes()) != code_hash(args.script.source):
            require(args.eval_only, f"this script's code differs from {self.script}: use that, or another --run-dir")
            say(f"warning: this script's code differs from {self.script}, which trained the agent")

    def check_resumable(self, fields: Any) -> None:
        """A kept or an uploaded agent lacks what training needs."""
        lacks_buffer = (
            isinstance(fields, dict) and fields.get(BUFFER) is not None and self.saved["state"].get(BUFFER) is None
        )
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

    def describe(self, args: RunArgs, parent: dict[str, Any] | None, envs: Any) -> None:
        """Write what the folder lacks of its flags, its code and its environment's spaces."""
        if not (self.path / "config.json").exists():
            flags = as_json(args)
            config = {
                "format": FORMAT,
                "device": jax.devices()[0].device_kind,
                "versions": {name: found.version for name in PACKAGES for found in distributions(name=name)},
                "flags": flags,
                "training_flags": training_flag_names(args),
            }
            self.write_json("config.json", config | ({"parent": parent} if parent else {}))
        if (opened := as_opened(envs)) and not (self.path / "spaces.json").exists():
            self.write_json("spaces.json", spaces_to_json(opened))
        if not self.script.exists():
            write_atomically(self.script, args.script.source)
        self.store_harness()

    def store_harness(self) -> None:
        package = self.path / "cleanrl_utils"
        if python_files(package / "harness") == HARNESS_FILES:
            return
        write_atomically(package / "__init__.py", PACKAGE_INIT)
        if (package / "harness").exists():
            earlier = Path(tempfile.mkdtemp(prefix=f"until-step-{self.saved['step']}-", dir=package))
            (package / "harness").rename(earlier / "harness")
            say(f"The harness has changed since this run began. The earlier one is kept in {earlier}")
        for name, source in HARNESS_FILES.items():
            (package / "partial" / name).parent.mkdir(parents=True, exist_ok=True)
            (package / "partial" / name).write_bytes(source)
        (package / "partial").rename(package / "harness")

    def cut_logs(self) -> None:
        """Drop the steps after the checkpoint, which are about to be logged anew. With none, set all aside."""
        earlier = [path for path in self.earlier_output if path.exists()]
        if earlier and not self.saved["step"]:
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
        for path in self.event_files():
            os.truncate(path, min(path.stat().st_size, self.saved["logs"].get(path.name, 0)))

    def event_files(self) -> list[Path]:
        """The harness's own. Those of a script's `SummaryWriter` are never cut."""
        return [path for path in self.path.glob(EVENTS) if OWN_EVENTS.fullmatch(path.name)]

    def save(self, fields: Any, **details: Any) -> None:
        logs = {path.name: path.stat().st_size for path in self.event_files()}
        self.saved |= details | {"logs": logs}
        write_checkpoint(self.checkpoint, self.saved, fields)

    def keep_agent(self, fields: Any, step: int, score: float, by_step: bool) -> None:
        """After an evaluation: as the best if it is, and perhaps `by_step`. Training cannot resume from either."""
        details = {"step": step, "score": score, "seconds": 0.0, "recent": [], "logs": {}, "id": self.saved["id"]}
        best = self.checkpoint.with_stem("best")
        if not best.exists() or score > read_checkpoint(best)["score"]:
            write_checkpoint(best, details, fields)
        if by_step:
            write_checkpoint(self.checkpoint.with_stem(f"step-{step}"), details, fields)

    def write_json(self, name: str, fields: dict[str, Any]) -> None:
        write_atomically(self.path / name, json.dumps(fields, indent=2).encode())


def as_json(args: RunArgs) -> dict[str, Any]:
    return json.loads(json.dumps(vars(args), default=str))
