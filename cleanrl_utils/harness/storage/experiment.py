"""What makes two runs one experiment: the user's code, the training flags, the data, and the first agent."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import msgpack

from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.projects.source import code_hash
from cleanrl_utils.harness.sharing.hub import HUB
from cleanrl_utils.harness.storage.config import read_config, stored_modules
from cleanrl_utils.harness.storage.paths import ANY_SEED


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]


def script_settings(folder: Path) -> dict[str, Any]:
    """The part of `experiment_settings` that folders of every format have."""
    config = read_config(folder)
    settings = {name: config["flags"].get(name) for name in config["training_flags"]}
    if "parent" in config:
        settings["checkpoint"] = config["parent"]["checkpoint"]
    if config.get("extensions"):  # Its schedules were not those of a run that had this budget from the start.
        settings["extended"] = "+".join(f"{e['step']}/{e['earlier_total_timesteps']}" for e in config["extensions"])
    return settings | {"script": code_hash((folder / "script.py").read_bytes())}


def input_hashes(config: dict[str, Any]) -> dict[str, str]:
    """The rest: a hash of each of the user's modules, the parent and the data. Folders before format 3 have none."""
    hashes = {file: record["hash"] for file, record in stored_modules(config).items()}
    if "agent" in config.get("parent", {}):
        hashes["parent"] = config["parent"]["agent"]
    if "dataset" in config:  # Under its own name, since one experiment may span several.
        hashes[config["flags"]["env_id"]] = config["dataset"]["hash"]
    return {name: own for name, own in hashes.items() if own != code_hash(b"")}


def experiment_settings(folder: Path) -> dict[str, Any]:
    """All that shaped the training in this folder, with its seed and its environment."""
    return script_settings(folder) | input_hashes(read_config(folder))


def checkpoint_details(path: Path) -> dict[str, Any]:
    """Its `step`, and the `crc` of each of its arrays, which are not read."""
    details: dict[str, Any] = {}
    try:
        with open(path, "rb") as file:
            reader = msgpack.Unpacker(file, max_buffer_size=0)
            reader.read_map_header()
            while len(details) < 2:
                key = reader.unpack()
                if key in ("step", "crc"):
                    details[key] = reader.unpack()
                else:
                    reader.skip()
    except (OSError, ValueError, msgpack.UnpackException) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error
    return details


def agent_hash(folder: Path, init_from: str, checkpoint: str) -> str:
    """Of a parent. Where each seed has its own, it is alike for all that came equally far in one experiment."""
    name = f"step-{checkpoint}" if checkpoint.isdigit() else checkpoint
    details = checkpoint_details(folder / "checkpoints" / f"{name}.msgpack")
    if ANY_SEED not in init_from or not (folder / "script.py").exists():
        return digest(details)
    settings = experiment_settings(folder) | {"seed": None}
    if checkpoint.isdigit():  # What followed that step is no part of this agent.
        settings = as_at_step(settings, read_config(folder), details["step"])
    is_final = (folder / "result.json").exists() and not checkpoint.isdigit()
    return digest([settings, None if is_final else details["step"]])


def as_at_step(settings: dict[str, Any], config: dict[str, Any], step: int) -> dict[str, Any]:
    """With the budgets that held up to this step."""
    changes = [(change["step"], change["earlier_total_timesteps"]) for change in config.get("extensions", [])]
    budget = next((earlier for at, earlier in changes if at >= step), settings["total_timesteps"])
    return settings | {"total_timesteps": budget, "extended": [change for change in changes if change[0] < step]}


def parent_has_changed(config: dict[str, Any]) -> bool:
    """Whether the run's `--init-from` now leads to another agent. One that is gone, or on the Hub, is not asked."""
    parent = config.get("parent", {})
    init_from = str(config["flags"].get("init_from"))
    if "agent" not in parent or init_from.startswith(HUB):
        return False
    folder = Path(init_from.replace(ANY_SEED, str(config["flags"]["seed"])))
    try:
        return agent_hash(folder, init_from, str(parent["checkpoint"])) != parent["agent"]
    except UserError:
        return False


def edited_files(config: dict[str, Any]) -> list[Path]:
    """The originals of the run's code that now hold other code. The project may have moved, with the current folder."""
    edited = []
    for record in [config.get("script", {}), *stored_modules(config).values()]:
        if "origin" not in record:
            continue
        origin = Path(record["origin"])
        moved = Path(os.path.relpath(origin, config["origin"]))
        places = [moved] if moved.is_file() and origin.is_relative_to(config["origin"]) else [moved, origin]
        edited += [path for path in places if path.is_file() and code_hash(path.read_bytes()) != record["hash"]]
    return edited
