"""A run folder's `config.json`, which says what the run is."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.errors import UserError, require

FORMAT = 3  # of the run folders that are written. Every earlier one is read too.
SET_ASIDE = "earlier-start-"  # begins the name of a subfolder with what a run wrote past the step that it resumed from
UPLOAD_PENDING = "upload-pending"  # marks a finished run that is still to be uploaded
# The flags that shape the eval/ curves.
EVAL_FLAGS = ("eval_episodes", "eval_frequency", "eval_env_kwargs", "eval_max_steps", "eval_greedy")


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


def latest_evaluation(folder: Path) -> dict[str, Any]:
    """The `EVAL_FLAGS` with which the run went on last, as far as its release had them."""
    config = read_config(folder)
    return [config["flags"], *config.get("evaluation_changes", [])][-1]


def stored_modules(config: dict[str, Any]) -> dict[str, dict[str, str]]:
    """The `hash` and the `origin` of each of the user's modules, by its path in the run folder."""
    return config.get("modules", {})
