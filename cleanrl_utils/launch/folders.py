"""The names of a launch's run folders, and the files that the launcher leaves in them."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.offline.catalogue import dataset_has_changed
from cleanrl_utils.harness.projects.source import code_hash
from cleanrl_utils.harness.projects.tuned import tuned_has_changed
from cleanrl_utils.harness.storage.config import UPLOAD_PENDING, read, read_config
from cleanrl_utils.harness.storage.experiment import edited_files, parent_has_changed

LOG = "log.txt"  # what the command printed
FINISHED = "finished"  # marks a command that succeeded, if it is none of our scripts
FILES_SEEN = "files-seen.json"  # in a folder of an earlier release: the command's files when a launch first met it


def is_finished(folder: Path) -> bool:
    has_result = (folder / "result.json").exists() and not (folder / UPLOAD_PENDING).exists()
    return has_result or (folder / FINISHED).exists()


def config_of(folder: Path) -> dict[str, Any] | None:
    """If it has none that can be read, its run will say so."""
    try:
        return read_config(folder)
    except UserError:
        return None


def is_outdated(folder: Path) -> bool:
    """Whether the command that made this folder would now be another experiment."""
    config = config_of(folder)
    changes = (edited_files, parent_has_changed, tuned_has_changed, dataset_has_changed)
    return config is not None and any(has_changed(config) for has_changed in changes)


def current_version(first: Path, existing: Iterable[Path]) -> Path:
    """`first`, or if that is outdated, the same with a number after it.

    A command does not show the modules whose names are worked out as it runs, its data, or its first agent.
    """
    versions = [folder for folder in existing if folder.name.startswith(first.name)]
    for folder in sorted(versions, key=lambda folder: not is_finished(folder)):
        if not is_outdated(folder):
            return folder
    numbered = (first.with_name(f"{first.name}{number or ''}") for number in count())
    return next(folder for folder in numbered if folder not in versions)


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
    return code_hash(script.read_bytes()) if is_python(script) else text_hash(script)


def digest(words: list[str], env_id: str, hashes: Iterable[str]) -> str:
    """The end of a folder's name. Changing this recipe would make later launches repeat every finished run."""
    return hashlib.sha256(os.fsencode("\0".join([*words, env_id, *hashes]))).hexdigest()[:10]


def folders_by_stem(runs_dir: Path) -> dict[str, list[Path]]:
    """What is in `runs_dir`, by its name without the digest."""
    found = defaultdict(list)
    for folder in sorted(runs_dir.glob("*__*")):
        found[folder.name.rpartition("__")[0]].append(folder)
    return found


def files_seen(folder: Path) -> dict[str, Any]:
    return read(folder / FILES_SEEN, json.loads) if (folder / FILES_SEEN).exists() else {}


def has_earlier_name(folder: Path, words: list[str], env_id: str, scripts: dict[Path, str], files: str) -> bool:
    """Whether an earlier release made this folder for this run. Its digests covered neither modules nor flag files.

    `files` is the hash of all that the command reads now.
    """
    is_named_so = folder.name.endswith(digest(words, env_id, scripts.values()))
    if not (is_named_so or has_first_release_name(folder, words, env_id, scripts)):
        return False
    if seen := files_seen(folder):
        return seen["files"] == files and not is_outdated(folder)
    config = config_of(folder)
    return config["format"] < 3 if config else is_finished(folder) or not is_named_so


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
