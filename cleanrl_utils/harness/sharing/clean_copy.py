"""The copy of a run folder that leaves this machine, with no credential and no local path in it."""

import json
import shutil
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb

from cleanrl_utils.harness.projects.source import code_hash
from cleanrl_utils.harness.sharing.redaction import Redactor
from cleanrl_utils.harness.storage.checkpoints import write_checkpoint
from cleanrl_utils.harness.storage.config import read, read_config, stored_modules
from cleanrl_utils.harness.storage.description import write_json
from cleanrl_utils.harness.storage.events import EVENTS, as_record, records
from cleanrl_utils.harness.storage.experiment import experiment_settings
from cleanrl_utils.harness.storage.files import write_atomically
from cleanrl_utils.harness.storage.rewinding import event_files, log_sizes

CODE = ["script.py", "__main__.py", "cleanrl_utils/__init__.py", "cleanrl_utils/harness/**/*.py"]
DATA = ["spaces.json", "videos/*.mp4", "checkpoints/best.msgpack", "checkpoints/step-*.msgpack"]  # copied as it is


def run_identity(folder: Path) -> list[Any]:
    """Two folders with the same one hold the same run, so that either may replace the other."""
    config = read_config(folder)
    return [experiment_settings(folder), config["flags"].get("exp_name"), config.get("run_id")]


def copy_to_share(folder: Path, details: dict[str, Any], agent: Any, copy: Path) -> list[str]:
    """`details` and `agent` make its latest checkpoint. Returns the places that something was left out of."""
    redactor = Redactor()
    config = without_origins(read_config(folder))
    config |= redactor.json({name: value for name, value in config.items() if name != "versions"})
    write_json(copy / "result.json", redactor.json(read(folder / "result.json", json.loads)))
    copy_code(folder, copy, config, redactor)
    for name in matching(folder, DATA):
        (copy / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, copy / name)
    for path in event_files(folder):
        write_atomically(copy / path.name, with_hyperparameters(path.read_bytes(), config["flags"]))
    logs = sizes_in_copy(details["logs"], folder, copy)
    write_checkpoint(copy / "checkpoints/latest.msgpack", details | {"logs": logs}, agent)
    config.pop("last_finish", None)  # It is of an earlier budget, and its sizes are those of the original logs.

    write_json(copy / "config.json", config)
    if run_identity(copy) != run_identity(folder):  # Another run may differ only in what was left out.
        write_json(copy / "config.json", config | {"run_id": details["id"]})
    has_other_logs = len(event_files(folder)) < len(matching(folder, [EVENTS]))
    return redactor.places + (["the event files that the script wrote itself"] if has_other_logs else [])


def matching(folder: Path, patterns: list[str]) -> list[str]:
    return [path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)]


def sizes_in_copy(sizes: dict[str, int], folder: Path, copy: Path) -> dict[str, int]:
    """A resumed run cuts its event files to these sizes, which must fall on the same events in the copy."""
    before = log_sizes(folder)
    after = log_sizes(copy)
    return {name: size + after.get(name, 0) - before.get(name, 0) for name, size in sizes.items()}


def code_records(config: dict[str, Any]) -> dict[str, dict[str, str]]:
    """What a config says of the script and of each module, by its path in the run folder."""
    return {"script.py": config.get("script", {})} | stored_modules(config)


def without_origins(config: dict[str, Any]) -> dict[str, Any]:
    for record in [config, *code_records(config).values()]:
        record.pop("origin", None)
    return config


def copy_code(folder: Path, copy: Path, config: dict[str, Any], redactor: Redactor) -> None:
    """The hashes in `config` become those of the copies."""
    recorded = code_records(config)
    for name in [*matching(folder, CODE), *stored_modules(config)]:
        source = redactor.source((folder / name).read_bytes(), name)
        write_atomically(copy / name, source)
        if "hash" in recorded.get(name, {}):
            recorded[name]["hash"] = code_hash(source)


def with_hyperparameters(events: bytes, flags: dict[str, Any]) -> bytes:
    """An event file with these flags in the place of its own, which come before its first step."""
    start = 0
    for record, end in records(events):
        event = Event.FromString(record)
        if any(value.tag.startswith("hyperparameters") for value in event.summary.value):
            table = "\n".join(f"    {name} = {value!r}" for name, value in flags.items())
            event.summary.CopyFrom(text_pb("hyperparameters", table))
            return events[:start] + as_record(event) + events[end:]
        start = end
    return events
