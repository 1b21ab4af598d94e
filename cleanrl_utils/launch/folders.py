"""The names of a launch's run folders, and the files that the launcher leaves in them."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from cleanrl_utils.harness.storage.source import code_hash

LOG = "log.txt"  # what the command printed
FINISHED = "finished"  # marks a command that succeeded, if it is none of our scripts

cached_code_hash = lru_cache(code_hash)  # Hundreds of runs store the same script, and parsing it is slow.


def is_finished(folder: Path) -> bool:
    return (folder / "result.json").exists() or (folder / FINISHED).exists()


def file_name(text: str, keep: str = "") -> str:
    """`text` as one short, visible component of a path. Characters in `keep` are allowed too."""
    return re.sub(rf"[^\w.{re.escape(keep)}-]|^[.-]", "_", text, flags=re.ASCII)[:80]


def text_hash(script: Path) -> str:
    """The hash of a script's text, whatever its line endings."""
    return hashlib.sha256(b"\n".join(script.read_bytes().splitlines())).hexdigest()[:8]


def is_python(script: Path) -> bool:
    first_line = script.read_bytes().partition(b"\n")[0]
    if script.suffix != ".py" and first_line.startswith(b"#!"):
        return b"python" in first_line
    return script.suffix != ".sh"


def script_hash(script: Path) -> str:
    """The hash of a Python script's code, or of any other script's text."""
    return cached_code_hash(script.read_bytes()) if is_python(script) else text_hash(script)


def digest(words: list[str], env_id: str, hashes: Iterable[str]) -> str:
    """The end of a folder's name. Changing this recipe would make later launches repeat every finished run."""
    return hashlib.sha256(os.fsencode("\0".join([*words, env_id, *hashes]))).hexdigest()[:10]


def folders_by_stem(runs_dir: Path) -> dict[str, list[Path]]:
    """What is in `runs_dir`, by its name without the digest."""
    found = defaultdict(list)
    for folder in sorted(runs_dir.glob("*__*")):
        found[folder.name.rpartition("__")[0]].append(folder)
    return found


def has_first_release_name(folder: Path, words: list[str], env_id: str, scripts: Iterable[Path]) -> bool:
    """Whether release 0.1.0 made this folder for this run. Its digests covered the scripts' text, comments included."""
    text_hashes = {script: text_hash(script) for script in scripts}
    if folder.name.endswith(digest(words, env_id, text_hashes.values())):
        return True
    # A comment may have changed since. Only a finished run counts then: that release resumes only the same text.
    stored = folder / "script.py"
    if not (is_finished(folder) and stored.is_file()):
        return False
    for script in text_hashes:
        hashes_then = text_hashes | {script: text_hash(stored)}
        if folder.name.endswith(digest(words, env_id, hashes_then.values())):
            return script_hash(stored) == script_hash(script)
    return False
