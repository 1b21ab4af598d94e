"""What the tools know of a run folder."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from cleanrl_utils.cli import UserError

FORMAT = 1
LOG = "log.txt"  # the launcher's record of what the command printed
FINISHED = "finished"  # the launcher's mark for a command that succeeded, and is none of our scripts


def is_finished(folder: Path) -> bool:
    return (folder / "result.json").exists() or (folder / FINISHED).exists()


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error
    if config.get("format") != FORMAT or not {"flags", "training_flags"} <= set(config):
        raise UserError(f"{path} is not a run of format {FORMAT}")
    return config


def text_hash(script: Path) -> str:
    """A name for a script's text, whatever its line endings."""
    return hashlib.sha256(b"\n".join(script.read_bytes().splitlines())).hexdigest()[:8]


def file_name(text: str) -> str:
    """`text` as one short, visible component of a path."""
    return re.sub(r"[^\w.-]|^[.-]", "_", text, flags=re.ASCII)[:80]
