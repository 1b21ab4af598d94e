"""What the tools know of a run folder."""

import hashlib
import re
from functools import lru_cache
from pathlib import Path

from cleanrl_utils.harness.config import FORMAT as FORMAT
from cleanrl_utils.harness.config import read_config as read_config
from cleanrl_utils.harness.identity import code_hash

cached_code_hash = lru_cache(code_hash)  # Hundreds of runs store the same script, and parsing it is slow.

LOG = "log.txt"  # the launcher's record of what the command printed
FINISHED = "finished"  # the launcher's mark for a command that succeeded, and is none of our scripts


def is_finished(folder: Path) -> bool:
    return (folder / "result.json").exists() or (folder / FINISHED).exists()


def text_hash(script: Path) -> str:
    """A name for a script's text, whatever its line endings."""
    return hashlib.sha256(b"\n".join(script.read_bytes().splitlines())).hexdigest()[:8]


def is_python(script: Path) -> bool:
    first_line = script.read_bytes().partition(b"\n")[0]
    if script.suffix != ".py" and first_line.startswith(b"#!"):
        return b"python" in first_line
    return script.suffix != ".sh"


def script_hash(script: Path) -> str:
    """A name for a Python script's code, or for any other script's text."""
    return cached_code_hash(script.read_bytes()) if is_python(script) else text_hash(script)


def file_name(text: str, keep: str = "") -> str:
    """`text` as one short, visible component of a path. Characters in `keep` are allowed too."""
    return re.sub(rf"[^\w.{re.escape(keep)}-]|^[.-]", "_", text, flags=re.ASCII)[:80]
