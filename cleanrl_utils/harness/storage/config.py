"""A run folder's `config.json`, which says what the run is."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.errors import UserError, require

FORMAT = 2  # of the run folders that are written. Every earlier one is read too.
SET_ASIDE = "earlier-start-"  # begins the name of a subfolder with what a run wrote before it had to start again


def read(path: Path, parse: Callable) -> dict[str, Any]:
    try:
        return dict(parse(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    config = read(path, json.loads)
    known = config.get("format") in range(1, FORMAT + 1) and {"flags", "training_flags"} <= set(config)
    require(known, f"{path} is not a run of format 1 to {FORMAT}")
    return config


def training_flags(folder: Path) -> dict[str, Any]:
    """The flags that shaped the training in this folder."""
    config = read_config(folder)
    return {name: config["flags"][name] for name in config["training_flags"]}
