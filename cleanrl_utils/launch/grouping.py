"""Decide which seeds share a process. A script says whether it can train them together, and how large each is."""

import json
import math
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cleanrl_utils.harness.system.open_files import files_left
from cleanrl_utils.launch.jobs import Group, Job
from cleanrl_utils.launch.status import Status

# The limits of one process, unless --seeds-per-process is given.
MAX_SEEDS = 32  # Each keeps some files open.
MAX_BYTES = 256_000_000  # of all its seeds' training state and observations

TIMEOUT = 120  # seconds for a script to answer
FRACTION = re.compile(r"(--[\w-]+=)-?(0?\.\d+|[\d.]+e-\d+)")  # a swept value that cannot be the size of anything


class Answer(NamedTuple):
    """What a script says of its seeds."""

    bytes_per_seed: int
    most_seeds: int  # that it would take in one process


def consecutive_seeds(jobs: list[Job]) -> list[list[Job]]:
    """The longest sequences of runs that differ in nothing but a seed that counts up."""
    by_command: dict[tuple, list[list[Job]]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.seed):
        sequences = by_command[job.command, job.folder_pattern]
        if sequences and sequences[-1][-1].seed == job.seed - 1:
            sequences[-1].append(job)
        else:
            sequences.append([job])
    return [sequence for sequences in by_command.values() for sequence in sequences]


def balance(lengths: list[int], group_counts: list[int], workers: int) -> list[int]:
    """Split sequences of these lengths into yet more groups, the largest first, until each worker gets equally many."""
    group_counts = list(group_counts)
    while sum(group_counts) % workers and group_counts != lengths:
        largest = max(range(len(lengths)), key=lambda i: lengths[i] / group_counts[i])
        group_counts[largest] += 1
    return group_counts


def split(sequence: list[Job], count: int) -> list[Job]:
    parts = [sequence[i * len(sequence) // count : (i + 1) * len(sequence) // count] for i in range(count)]
    return [Group.of(part) if len(part) > 1 else part[0] for part in parts]


def uses_harness(job: Job) -> bool:
    return any(b"cleanrl_utils.harness" in path.read_bytes() for path, _ in job.scripts if path.is_file())


def ask_script(job: Job) -> Answer | None:
    """None if the command cannot train seeds together."""
    if not uses_harness(job):  # Any other program would ignore $CLEANRL_DESCRIBE, and start to train.
        return None
    words = [*job.command, "--num-seeds", "2"]
    with tempfile.TemporaryDirectory() as folder:  # The script may write to `run.dir` before it calls `run.start`.
        variables = os.environ | {"CLEANRL_DESCRIBE": "1", "CLEANRL_RUN_DIR": folder, "JAX_PLATFORMS": "cpu"}
        try:
            process = subprocess.run(
                words, stdin=subprocess.DEVNULL, capture_output=True, env=variables, timeout=TIMEOUT, check=True
            )
            said = json.loads(process.stdout.splitlines()[-1])
            # The harness of release 0.2.0 names no limit. Each of its seeds has a log, a lock and an event file.
            return Answer(int(said["bytes_per_seed"]), int(said.get("most_seeds", files_left() // 3)))
        except (subprocess.SubprocessError, OSError, ValueError, LookupError, TypeError):
            return None  # If the command is at fault, its runs will show why.


def size_key(job: Job) -> tuple[str, ...]:
    """What commands have in common if they differ only in such things as a learning rate, and so have one size."""
    return tuple(match[1] if (match := FRACTION.fullmatch(word)) else word for word in job.command)


class Grouper:
    """Puts jobs into groups of `seeds_per_process`, or without that, of as many as suit the limits and the workers."""

    def __init__(self, seeds_per_process: int | None, workers: int) -> None:
        self.seeds_per_process = seeds_per_process
        self.workers = workers
        self.answers: dict[tuple[str, ...], Answer] = {}  # by `size_key`

    def group(self, jobs: list[Job], status: Status) -> list[Job]:
        is_automatic = self.seeds_per_process is None
        if self.seeds_per_process == 1 or (is_automatic and len(jobs) <= self.workers):
            return jobs
        sequences = consecutive_seeds(jobs)
        self.ask_scripts([sequence[0] for sequence in sequences if len(sequence) > 1], status)
        counts = [math.ceil(len(sequence) / self.max_seeds(sequence[0])) for sequence in sequences]
        if is_automatic:
            counts = balance([len(sequence) for sequence in sequences], counts, self.workers)
        groups = [group for sequence, count in zip(sequences, counts, strict=True) for group in split(sequence, count)]
        if any(map(self.is_limited, sequences)):
            status.print_detail("--seeds-per-process: some groups are smaller, for the limits of one process")
        if len(groups) < len(jobs):
            status.print_detail(f"Seeds train together. Processes to start: {len(groups)}")
        elif not is_automatic:
            status.print_detail("--seeds-per-process: no seeds can share a process, so each gets its own")
        position = {job: index for index, job in enumerate(jobs)}
        # The small ones come last, to fill the gaps.
        return sorted(groups, key=lambda group: (-len(group.members), position[group.members[0]]))

    def ask_scripts(self, jobs: list[Job], status: Status) -> None:
        unknown = {size_key(job): job for job in jobs if size_key(job) not in self.answers}
        with ThreadPoolExecutor(min(self.workers, os.cpu_count() or 1, 8)) as pool:
            answers = pool.map(lambda job: None if status.signals else ask_script(job), unknown.values())
        self.answers |= {key: answer for key, answer in zip(unknown, answers, strict=True) if answer}

    def is_limited(self, sequence: list[Job]) -> bool:
        """Whether its script takes seeds together, but fewer than `seeds_per_process` asks for."""
        return 1 < self.max_seeds(sequence[0]) < min(len(sequence), self.seeds_per_process or 0)

    def max_seeds(self, job: Job) -> int:
        answer = self.answers.get(size_key(job))
        if answer is None:
            return 1
        fitting = MAX_BYTES // max(answer.bytes_per_seed, 1)
        wanted = self.seeds_per_process or min(fitting, MAX_SEEDS)
        return max(1, min(wanted, answer.most_seeds))
