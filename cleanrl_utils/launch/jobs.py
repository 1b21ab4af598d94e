"""One run of a launch: its command, and the folder that belongs to that command."""

import dataclasses
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path

from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.launch.folders import LOG, file_name, is_finished, script_hash, text_hash

PYTHON = re.compile(r"(.*/)?python[\d.]*")
SET_BY_LAUNCHER = {  # a script's flag, and the launcher's that stands for it
    "--env-id": "--env-ids",
    "--seed": "--start-seed",
    "--num-seeds": "the launcher's own --num-seeds",
    "--run-dir": "--runs-dir",
}


@dataclasses.dataclass(frozen=True)
class Job:
    words: tuple[str, ...]
    folder: Path
    scripts: tuple[tuple[Path, str], ...]  # each script that the command names, and its hash at launch

    def __str__(self) -> str:
        return f"CLEANRL_RUN_DIR={shlex.quote(str(self.run_dir))} {shlex.join(self.words)}"

    @property
    def command(self) -> tuple[str, ...]:
        """The words before `--seed`."""
        return self.words[: self.words.index("--seed")]

    @property
    def seed(self) -> int:
        return int(self.words[len(self.command) + 1])

    @property
    def folder_pattern(self) -> Path:
        """The folder, with `{seed}` for its seed."""
        start, _, end = self.folder.name.rsplit("__", 2)
        return self.folder.with_name(f"{start}__{{seed}}__{end}")

    @property
    def run_dir(self) -> Path:
        """What the command finds in $CLEANRL_RUN_DIR."""
        return self.folder

    @property
    def members(self) -> tuple["Job", ...]:
        """The runs that its process trains."""
        return (self,)

    @property
    def finished(self) -> bool:
        return all(is_finished(job.folder) for job in self.members)

    @property
    def log(self) -> Path:
        return self.folder / LOG

    def edited_scripts(self) -> list[Path]:
        return [path for path, code in self.scripts if not path.is_file() or script_hash(path) != code]

    def last_lines(self, count: int = 15) -> list[str]:
        if not self.log.exists():
            return []
        with open(self.log, errors="replace") as log:
            return [line.rstrip() for line in deque(log, count)]


@dataclasses.dataclass(frozen=True)
class Group(Job):
    """Consecutive seeds in one process. Its folder, and so its log, is the first seed's."""

    jobs: tuple[Job, ...]

    @classmethod
    def of(cls, jobs: list[Job]) -> "Group":
        first = jobs[0]
        return cls((*first.words, "--num-seeds", str(len(jobs))), first.folder, first.scripts, tuple(jobs))

    @property
    def run_dir(self) -> Path:
        return self.folder_pattern

    @property
    def members(self) -> tuple[Job, ...]:
        return self.jobs


def flag_in(word: str) -> str:
    """`--env-id` for `--env_id=A`."""
    return word.partition("=")[0].replace("_", "-")


def split_command(command: str) -> list[str]:
    try:
        words = shlex.split(command.replace("\\\n", ""))
    except ValueError as error:
        raise UserError(f"cannot read --command {command}: {error}") from error
    if not words:
        raise UserError("--command is empty")
    for word in words:
        if (flag := flag_in(word)) in SET_BY_LAUNCHER:
            raise UserError(f"leave {flag} out of --command, and use {SET_BY_LAUNCHER[flag]}")
        if word in ("|", "||", "&", "&&", ";", ">", ">>", "<", "2>&1"):
            raise UserError(f"--command is not run by a shell, so {word} would be an argument: use a shell script")
    return [os.path.expanduser(word) for word in words]


def has_shebang(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


def module_file(module: str, words: list[str]) -> str:
    """What `python -m module` runs, found without importing it."""
    roots = [root for word in words if word.startswith("PYTHONPATH=") for root in word.split("=", 1)[1].split(":")]
    with suppress(ImportError, ValueError):  # It may be another interpreter's.
        spec = importlib.util.find_spec(module.split(".")[0])
        places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        roots = [".", *roots, *map(os.path.dirname, places)]
    paths = (os.path.join(root, *module.split(".")) + end for root in roots for end in ("/__main__.py", ".py"))
    return next(filter(os.path.isfile, paths), "")


def named_scripts(words: list[str]) -> list[Path]:
    """The files whose text decides what a command does: `idea.py`, `./train` and the module of `-m package.idea`."""
    found, on_path = [], []
    for before, word in pairwise(["", *words]):
        if before == "-m":
            found.append(module_file(word, words))
        elif PYTHON.fullmatch(word):
            continue
        elif os.path.isfile(word) and (word.endswith((".py", ".sh")) or PYTHON.fullmatch(before) or has_shebang(word)):
            found.append(word)
        elif (program := shutil.which(word)) and has_shebang(program):
            on_path.append(program)
    # Beside a script, a program on the PATH is a wrapper, whose upgrade should not void finished runs.
    return [Path(path) for path in list(filter(None, found)) or on_path[:1]]


def digest(words: list[str], env_id: str, hashes: Iterable[str]) -> str:
    """The end of a folder's name. Changing this recipe would make later launches repeat every finished run."""
    return hashlib.sha256(os.fsencode("\0".join([*words, env_id, *hashes]))).hexdigest()[:10]


class Command:
    """One of a launch's commands at one point of its sweep, with its scripts as they are now."""

    def __init__(self, words: list[str], point: dict[str, str]) -> None:
        self.words = [*words, *(f"--{flag}={value}" for flag, value in point.items())]
        self.codes = {path: script_hash(path) for path in named_scripts(words)}
        self.texts = {path: text_hash(path) for path in self.codes}
        script = next(iter(self.codes), Path(words[0]))
        self.name = file_name(script.parent.name if script.stem == "__main__" else script.stem)
        if point:
            values = ",".join(f"{flag}={value}" for flag, value in point.items())
            self.name = f"{self.name[:50]}__{file_name(values, keep='=,+')}"

    def job(self, env_id: str, seed: int, runs_dir: Path, existing: dict[str, list[Path]]) -> Job:
        stem = f"{file_name(env_id)}__{self.name}__{seed}"
        folder = runs_dir / f"{stem}__{digest(self.words, env_id, self.codes.values())}"
        if not is_finished(folder):
            folder = next((old for old in existing.get(stem, []) if self.is_named_by_text(old, env_id)), folder)
        return Job((*self.words, "--env-id", env_id, "--seed", str(seed)), folder, tuple(self.codes.items()))

    def is_named_by_text(self, folder: Path, env_id: str) -> bool:
        """Whether this is the run's folder under the name that version 0.1.0 gave it, from the scripts' text."""
        if folder.name.endswith(digest(self.words, env_id, self.texts.values())):
            return True
        stored = folder / "script.py"
        if not (is_finished(folder) and stored.is_file()):  # That version's scripts resume only with the same text.
            return False
        for path, code in self.codes.items():
            texts_then = self.texts | {path: text_hash(stored)}
            if folder.name.endswith(digest(self.words, env_id, texts_then.values())):
                return script_hash(stored) == code
        return False


def folders_by_stem(runs_dir: Path) -> dict[str, list[Path]]:
    """What is in `runs_dir`, by its name without the digest."""
    found = defaultdict(list)
    for folder in sorted(runs_dir.glob("*__*")):
        found[folder.name.rpartition("__")[0]].append(folder)
    return found


def plan(
    commands: list[list[str]], env_ids: list[str], seeds: range, runs_dir: Path, grid: Sequence[dict[str, str]] = ({},)
) -> list[Job]:
    """Seeds are the outer loop, so that a launch cut short has covered every command and environment alike."""
    existing = folders_by_stem(runs_dir)
    runs = product(seeds, env_ids, [Command(words, point) for words in commands for point in grid])
    return list(dict.fromkeys(command.job(env_id, seed, runs_dir, existing) for seed, env_id, command in runs))
