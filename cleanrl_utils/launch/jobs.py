"""One run of a launch: its command, and the folder that belongs to that command."""

import dataclasses
import shlex
from collections import deque
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from cleanrl_utils.launch import folders
from cleanrl_utils.launch.commands import named_scripts
from cleanrl_utils.launch.folders import LOG, file_name, is_finished, script_hash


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
        return [path for path, at_launch in self.scripts if not path.is_file() or script_hash(path) != at_launch]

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


class Command:
    """One of a launch's commands at one point of its sweep, with its scripts as they are now."""

    def __init__(self, words: list[str], point: dict[str, str]) -> None:
        self.words = [*words, *(f"--{flag}={value}" for flag, value in point.items())]
        self.hashes = {path: script_hash(path) for path in named_scripts(words)}
        script = next(iter(self.hashes), Path(words[0]))
        self.name = file_name(script.parent.name if script.stem == "__main__" else script.stem)
        if point:
            values = ",".join(f"{flag}={value}" for flag, value in point.items())
            self.name = f"{self.name[:50]}__{file_name(values, keep='=,+')}"

    def folder(self, env_id: str, seed: int, runs_dir: Path, existing: dict[str, list[Path]]) -> Path:
        stem = f"{file_name(env_id)}__{self.name}__{seed}"
        folder = runs_dir / f"{stem}__{folders.digest(self.words, env_id, self.hashes.values())}"
        if not is_finished(folder):
            for other in existing.get(stem, []):
                if folders.has_first_release_name(other, self.words, env_id, self.hashes):
                    return other
        return folder


def plan(
    commands: list[list[str]], env_ids: Sequence[str], seeds: range, runs_dir: Path, grid: list[dict[str, str]]
) -> list[Job]:
    """Seeds are the outer loop, so that a launch cut short has covered every command and environment alike."""
    existing = folders.folders_by_stem(runs_dir)
    variants = [Command(words, point) for words in commands for point in grid]
    jobs = []
    for seed, env_id, command in product(seeds, env_ids, variants):
        words = (*command.words, "--env-id", env_id, "--seed", str(seed))
        folder = command.folder(env_id, seed, runs_dir, existing)
        jobs.append(Job(words, folder, tuple(command.hashes.items())))
    return list(dict.fromkeys(jobs))
