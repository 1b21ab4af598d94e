"""Decide which seeds share a process. A script says whether it can do that, and how much memory it takes."""

import json
import math
import os
import re
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cleanrl_utils.launch.jobs import Group, Job
from cleanrl_utils.launch.status import Progress

MAX_SEEDS = 32  # in a process, unless the user asks for more. Each keeps some files open.
PATIENCE = 120  # seconds for a script to answer
FRACTION = re.compile(r"(--[\w-]+=)-?(0?\.\d+|[\d.]+e-\d+)")  # a swept value that cannot be the size of anything


class Needs(NamedTuple):
    base_bytes: int
    bytes_per_seed: int


def consecutive_seeds(jobs: list[Job]) -> list[list[Job]]:
    """The longest stretches of runs that differ in nothing but a seed that counts up."""
    stretches: dict[tuple, list[list[Job]]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.seed):
        own = stretches[job.command, job.folder_pattern]
        if own and own[-1][-1].seed == job.seed - 1:
            own[-1].append(job)
        else:
            own.append([job])
    return [stretch for own in stretches.values() for stretch in own]


def keep_busy(lengths: list[int], pieces: list[int], workers: int) -> list[int]:
    """Cut stretches of these lengths into yet more pieces, the largest first, until each worker gets equally many."""
    pieces = list(pieces)
    while sum(pieces) % workers and pieces != lengths:
        largest = max(range(len(lengths)), key=lambda i: lengths[i] / pieces[i])
        pieces[largest] += 1
    return pieces


def cut(stretch: list[Job], pieces: int) -> list[Job]:
    parts = [stretch[i * len(stretch) // pieces : (i + 1) * len(stretch) // pieces] for i in range(pieces)]
    return [Group.of(part) if len(part) > 1 else part[0] for part in parts]


def uses_harness(job: Job) -> bool:
    """Any other program would take the question for an order to train."""
    return any(b"cleanrl_utils.harness" in path.read_bytes() for path, _ in job.scripts if path.is_file())


def ask(job: Job) -> Needs | None:
    """What the command needs for many seeds, or None if it cannot train them together."""
    if not uses_harness(job):
        return None
    variables = os.environ | {"CLEANRL_DESCRIBE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    words = [*job.command, "--num-seeds", "2"]
    try:
        answer = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, env=variables, timeout=PATIENCE, check=True
        )
        needs = json.loads(answer.stdout.splitlines()[-1])
        return Needs(int(needs["base_bytes"]), int(needs["bytes_per_seed"]))
    except (subprocess.SubprocessError, OSError, ValueError, LookupError, TypeError):
        return None  # If the command is at fault, its runs will show why.


def question(job: Job) -> tuple[str, ...]:
    """Commands that differ only in such things as a learning rate have one answer."""
    return tuple(match[1] if (match := FRACTION.fullmatch(word)) else word for word in job.command)


class Grouper:
    """Puts jobs into groups of `size` seeds, or without a size, of as many as suit the memory and the workers."""

    def __init__(self, size: int | None, workers: int) -> None:
        self.size, self.workers = size, workers
        self.answers: dict[tuple[str, ...], Needs] = {}

    def group(self, jobs: list[Job], memory: float, progress: Progress) -> list[Job]:
        """`memory` is in bytes, for each process."""
        if self.size == 1 or (self.size is None and len(jobs) <= self.workers):
            return jobs
        stretches = consecutive_seeds(jobs)
        self.ask_about([stretch[0] for stretch in stretches if len(stretch) > 1], progress)
        lengths = [len(stretch) for stretch in stretches]
        pieces = [math.ceil(len(stretch) / self.most_seeds(stretch[0], memory)) for stretch in stretches]
        if self.size is None:
            pieces = keep_busy(lengths, pieces, self.workers)
        groups = [group for stretch, count in zip(stretches, pieces, strict=True) for group in cut(stretch, count)]
        if len(groups) < len(jobs):
            progress.tell(f"Seeds train together. Processes to start: {len(groups)}")
        elif self.size:
            progress.tell("--seeds-per-process: no seeds can share a process, so each gets its own")
        place = {job: number for number, job in enumerate(jobs)}
        # The small ones come last, to fill the gaps.
        return sorted(groups, key=lambda group: (-len(group.members), place[group.members[0]]))

    def ask_about(self, jobs: list[Job], progress: Progress) -> None:
        unknown = {question(job): job for job in jobs if question(job) not in self.answers}
        with ThreadPoolExecutor(min(self.workers, os.cpu_count() or 1, 8)) as pool:
            answers = pool.map(lambda job: None if progress.signals else ask(job), unknown.values())
        self.answers |= {key: needs for key, needs in zip(unknown, answers, strict=True) if needs}

    def most_seeds(self, job: Job, memory: float) -> int:
        needs = self.answers.get(question(job))
        if needs is None:
            return 1
        fitting = int(memory - needs.base_bytes) // max(needs.bytes_per_seed, 1)
        return self.size or max(1, min(fitting, MAX_SEEDS))
