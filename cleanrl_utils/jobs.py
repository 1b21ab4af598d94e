"""One run of a launch: its command, and the folder that belongs to that command."""

import dataclasses
import hashlib
import importlib.util
import os
import shlex
from collections import deque
from itertools import pairwise
from pathlib import Path

from cleanrl_utils.cli import UserError
from cleanrl_utils.folders import LOG, file_name, is_finished, text_hash


@dataclasses.dataclass(frozen=True)
class Job:
    words: tuple[str, ...]
    folder: Path
    scripts: tuple[tuple[Path, str], ...]  # each script that the command names, and the hash of its text at launch

    def __str__(self) -> str:
        return f"CLEANRL_RUN_DIR={shlex.quote(str(self.folder))} {shlex.join(self.words)}"

    @property
    def finished(self) -> bool:
        return is_finished(self.folder)

    @property
    def log(self) -> Path:
        return self.folder / LOG

    def edited_scripts(self) -> list[Path]:
        return [path for path, text in self.scripts if not path.is_file() or text_hash(path) != text]

    def last_lines(self, count: int = 15) -> list[str]:
        if not self.log.exists():
            return []
        with open(self.log, errors="replace") as log:
            return [line.rstrip() for line in deque(log, count)]


def split_command(command: str) -> list[str]:
    try:
        words = shlex.split(command.replace("\\\n", ""))
    except ValueError as error:
        raise UserError(f"cannot read --command {command}: {error}") from error
    if not words:
        raise UserError("--command is empty")
    for word in words:
        if (flag := word.split("=")[0].replace("_", "-")) in ("--env-id", "--seed", "--run-dir"):
            raise UserError(f"leave {flag} out of --command: --env-ids, --start-seed and --runs-dir set it per run")
        if word in ("|", "||", "&", "&&", ";", ">", ">>", "<", "2>&1"):
            raise UserError(f"--command is not run by a shell, so {word} would be an argument: use a shell script")
    return [os.path.expanduser(word) for word in words]


def named_scripts(words: list[str]) -> list[Path]:
    """The files whose text decides what a command does: `idea.py`, `./train` and the module of `-m package.idea`."""
    paths = [Path(word) for word in words if word.endswith((".py", ".sh"))]
    if os.path.isfile(words[0]):
        with open(words[0], "rb") as program:
            paths += [Path(words[0])] * (program.read(2) == b"#!")
    for flag, module in pairwise(words):
        if flag == "-m":
            try:
                spec = importlib.util.find_spec(module)
            except ImportError:
                continue  # It may be another interpreter's.
            paths += [Path(spec.origin)] if spec and spec.origin else []
    return [path for path in paths if os.path.isfile(path)]


def plan(commands: list[list[str]], env_ids: list[str], seeds: range, runs_dir: Path) -> list[Job]:
    """Seeds are the outer loop, so that a launch cut short has covered every command and environment alike."""
    scripts = [tuple((path, text_hash(path)) for path in named_scripts(words)) for words in commands]
    jobs = []
    for seed in seeds:
        for env_id in env_ids:
            for words, texts in zip(commands, scripts, strict=True):
                # Changing this recipe would make later launches repeat every finished run.
                identity = "\0".join([*words, env_id, *(text for _, text in texts)])
                digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:10]
                name = texts[0][0].stem if texts else Path(words[0]).name
                folder = runs_dir / f"{file_name(env_id)}__{file_name(name)}__{seed}__{digest}"
                jobs.append(Job((*words, "--env-id", env_id, "--seed", str(seed)), folder, texts))
    return list(dict.fromkeys(jobs))
