"""One run of a launch: its command, and the folder that belongs to that command."""

import dataclasses
import json
import shlex
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product
from pathlib import Path

from cleanrl_utils.harness.projects.imports import Module
from cleanrl_utils.harness.projects.source import code_hash
from cleanrl_utils.harness.storage.files import write_atomically
from cleanrl_utils.launch import folders
from cleanrl_utils.launch.commands import imported_modules, named_scripts
from cleanrl_utils.launch.flag_files import flag_file_hash, launch_flag_file, values_hash
from cleanrl_utils.launch.folders import FILES_SEEN, LOG, file_name, is_finished, script_hash


@dataclasses.dataclass(frozen=True)
class Job:
    words: tuple[str, ...]
    folder: Path
    scripts: tuple[tuple[Path, str], ...]  # each file of code or flags that the command reads, and its hash at launch
    modules: tuple[tuple[str, str], ...] = dataclasses.field(default=(), kw_only=True)  # those of them, as stored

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
        def is_unchanged(path: Path, at_launch: str) -> bool:
            return path.is_file() and (script_hash(path) == at_launch or flag_file_hash(path) == at_launch)

        return [path for path, at_launch in self.scripts if not is_unchanged(path, at_launch)]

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
    """One of a launch's commands at one point of its sweep, with its files as they are now."""

    def __init__(self, words: list[str], point: dict[str, str]) -> None:
        self.words = [*words, *(f"--{flag}={value}" for flag, value in point.items())]
        self.scripts = {path: script_hash(path) for path in named_scripts(words)}
        self.flag_file, self.typed = launch_flag_file(self.words)
        self.file_flags = self.flag_file.not_overridden([*self.typed, "--env-id", "--seed"]) if self.flag_file else {}
        self.modules = cache(self.find_modules)
        self.files = cache(self.hash_files)
        script = next(iter(self.scripts), Path(words[0]))
        self.name = file_name(script.parent.name if script.stem == "__main__" else script.stem)
        if point:
            values = ",".join(f"{flag}={value}" for flag, value in point.items())
            self.name = f"{self.name[:50]}__{file_name(values, keep='=,+')}"

    def find_modules(self, env_id: str) -> list[Module]:
        wrappers = self.file_flags.get("env_wrappers") or []
        named = [env_id, *self.words, *(wrappers.split() if isinstance(wrappers, str) else wrappers)]
        return list(dict.fromkeys(imported_modules(self.words, self.scripts, named)))

    def module_hashes(self, env_id: str) -> tuple[tuple[str, str], ...]:
        return tuple((module.stored_as, code_hash(module.source)) for module in self.modules(env_id))

    def hash_files(self, env_id: str) -> tuple[tuple[Path, str], ...]:
        flag_files = {self.flag_file.path: values_hash(self.flag_file.values)} if self.flag_file else {}
        modules = {module.path: code_hash(module.source) for module in self.modules(env_id)}
        return tuple((self.scripts | modules | flag_files).items())

    def folder(self, env_id: str, seed: int, runs_dir: Path, existing: dict[str, list[Path]]) -> Path:
        stem = f"{file_name(env_id)}__{self.name}__{seed}"
        others = existing.get(stem, [])
        hashes = [*self.scripts.values(), *(own for _, own in self.module_hashes(env_id))]
        if self.file_flags:
            hashes.append(values_hash(self.file_flags))
        first = runs_dir / f"{stem}__{folders.digest(self.typed, env_id, hashes)}"
        folder = folders.current_version(first, others)
        if not is_finished(folder):
            for other in others:
                if folders.has_earlier_name(other, self.words, env_id, self.scripts, files_hash(self.files(env_id))):
                    return other
        return folder


def files_hash(files: Iterable[tuple[Path, str]]) -> str:
    return folders.digest([], "", [own for _, own in files])


def adopt_earlier_runs(jobs: list[Job]) -> None:
    """Runs of earlier releases do not record their modules. From now on, an edit to those starts new runs."""
    unseen = [job for job in jobs if len(job.scripts) > 1 and not (job.folder / FILES_SEEN).exists()]
    earlier = [job for job in unseen if (config := folders.config_of(job.folder)) and config["format"] < 3]
    for job in earlier:
        seen = {"files": files_hash(job.scripts), "modules": dict(job.modules)}
        write_atomically(job.folder / FILES_SEEN, json.dumps(seen).encode())
    if earlier:
        print(f"{len(earlier)} runs are of an earlier release, and are taken to have used the modules as they are now.")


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
        jobs.append(Job(words, folder, command.files(env_id), modules=command.module_hashes(env_id)))
    return list(dict.fromkeys(jobs))
