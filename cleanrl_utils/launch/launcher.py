"""Where and how runs are done: the flags that the launcher and the tuner share, and which seeds share a process."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from math import ceil, inf
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.storage.redaction import redact_command
from cleanrl_utils.harness.system.errors import check_range, require
from cleanrl_utils.launch import local, slurm
from cleanrl_utils.launch.commands import named_scripts
from cleanrl_utils.launch.jobs import Job
from cleanrl_utils.launch.local import output_of, share
from cleanrl_utils.launch.status import Poll, Status

MAX_RUNS = 100_000

# The limits of one process, unless --seeds-per-process is given.
MAX_SEEDS = 32  # Each keeps some files open.
MAX_BYTES = 256_000_000  # of all its seeds' training state and observations

TIMEOUT = 120  # seconds for a script to say how many seeds it takes
FRACTION = re.compile(r"(--[\w-]+=)-?(0?\.\d+|[\d.]+e-\d+)$")  # a swept value that cannot be the size of anything


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchArgs:
    env_ids: tuple[str, ...]  # the environments
    num_seeds: int = 3  # runs of each command in each environment
    start_seed: int = 1  # the first seed
    workers: int = 0  # processes at a time; 0 prints the runs and starts none
    seeds_per_process: int | None = None  # seeds that train together; if not given, up to 32 with up to 256 MB of state
    auto_tag: bool = True  # add the git commit to $WANDB_TAGS
    slurm_partition: str | None = None  # if not given, the cluster's default
    slurm_time: int | None = None  # minutes, after which a job is requeued and resumes; if not given, 60
    slurm_cpus_per_task: int | None = None  # cores for each process; if not given, 1
    slurm_gpus_per_task: int | None = None  # GPUs for each process
    slurm_mem: str | None = None  # RAM for each process, such as 8G; if not given, the cluster's default
    slurm_account: str | None = None  # the account to charge

    def __post_init__(self) -> None:
        require(self.env_ids, "--env-ids takes at least one environment")
        check_range(self, 0, inf, "start_seed", "workers", "slurm_gpus_per_task")
        check_range(self, 1, MAX_RUNS, "num_seeds")
        check_range(self, 1, inf, "seeds_per_process", "slurm_cpus_per_task")
        check_range(self, 2, inf, "slurm_time")

    @property
    def seeds(self) -> range:
        return range(self.start_seed, self.start_seed + self.num_seeds)

    @property
    def slurm_options(self) -> dict[str, Any]:
        """The Slurm flags that were given, under submitit's names."""
        return {k.removeprefix("slurm_"): v for k, v in vars(self).items() if k.startswith("slurm_") and v is not None}


def git_tag() -> str:
    """The commit that the current folder is at, or nothing outside a git checkout."""
    if not (commit := output_of("git rev-parse --short HEAD")):
        return ""
    return output_of("git describe --tags") or f"no-tag-{output_of('git rev-list --count HEAD')}-g{commit}"


def consecutive_seeds(runs: list[Job]) -> list[Job]:
    """The largest groups that these runs can form. They come in the order of their seeds."""
    groups: dict[tuple[Path, int], Job] = {}  # by the run that would be their next
    for run in runs:
        groups[run.pattern, run.seeds.stop] = run.after(groups.pop((run.pattern, run.seeds.start), run))
    return list(groups.values())


def balance(counts: dict[Job, int], workers: int) -> None:
    """Each job is to be split into so many groups. Split the largest further, until each worker gets equally many."""
    for _ in range(-sum(counts.values()) % workers):
        largest = max(counts, key=lambda job: len(job.seeds) / counts[job])
        counts[largest] = min(counts[largest] + 1, len(largest.seeds))


def describe(job: Job) -> dict[str, int]:
    """What a script says of its seeds, instead of training them."""
    with tempfile.TemporaryDirectory() as folder:  # The script may write to `run.dir` before it calls `run.start`.
        variables = os.environ | {"CLEANRL_DESCRIBE": "1", "CLEANRL_RUN_DIR": folder, "JAX_PLATFORMS": "cpu"}
        words = job._replace(seeds=job.seeds[:2]).command
        output = subprocess.check_output(words, input=b"", stderr=subprocess.PIPE, env=variables, timeout=TIMEOUT)
    return json.loads(output.splitlines()[-1])


class Launcher:
    """Checks that these commands can be run as the flags ask, and then does runs that are made from them."""

    def __init__(self, args: LaunchArgs, commands: list[list[str]], slurm_logs: Path) -> None:
        require(sys.platform != "win32", "starting runs needs Linux or macOS, for their signals and locks: use WSL")
        for words in commands:
            fix = "Put each command in quotes, and write variables as: env NAME=1 ..."
            shown = redact_command(words)
            require(args.slurm_options or shutil.which(words[0]), f"cannot run {shown[0]}. {fix}")
            if not named_scripts(words):
                print(f"warning: found no script in `{shlex.join(shown)}`, so an edit will not start new runs")
        if args.auto_tag and (tag := git_tag()):
            os.environ["WANDB_TAGS"] = f"{os.getenv('WANDB_TAGS', '')},{tag}".lstrip(",")
        self.args = args
        self.slurm_logs = slurm_logs.absolute()
        self.answers: dict[tuple, dict] = {}  # Commands that differ only in such things as a learning rate share one.

    def run(self, runs: list[Job], poll: Poll | None = None, quiet: bool = False) -> Status:
        args = self.args
        with Status(runs, poll, quiet) as status:
            if status.todo and args.slurm_options:
                slurm.run(status, self.group, self.slurm_logs, args.slurm_options | {"array_parallelism": args.workers})
            else:
                local.run(status, self.group(status.todo, status), args.workers)
        return status

    def most_seeds(self, job: Job) -> int:
        """That one process of its command should train. If the command is at fault, its runs will show why."""
        # Any other program would ignore $CLEANRL_DESCRIBE, and start to train.
        if not job.is_group or not any(b"cleanrl_utils.harness" in path.read_bytes() for path, _ in job.files):
            return 1
        size = job.env_id, *(FRACTION.sub(r"\1", word) for word in job.words)
        try:
            answer = self.answers[size] = self.answers.get(size) or describe(job)
            wanted = self.args.seeds_per_process or min(MAX_BYTES // (answer["bytes_per_seed"] or 1), MAX_SEEDS)
            return min(wanted, answer["most_seeds"]) or 1
        except (subprocess.SubprocessError, OSError, ValueError, LookupError, TypeError):
            return 1

    def group(self, runs: list[Job], status: Status) -> list[Job]:
        """Into groups of --seeds-per-process, or without that, of as many as suit the limits and the workers."""
        wanted = self.args.seeds_per_process
        if wanted == 1 or (not wanted and len(runs) <= self.args.workers):
            return runs
        counts = {
            job: ceil(len(job.seeds) / self.most_seeds(job)) for job in consecutive_seeds(runs) if not status.signals
        }
        if not wanted:
            balance(counts, self.args.workers)
        groups = [job._replace(seeds=share(job.seeds, count, i)) for job, count in counts.items() for i in range(count)]
        if len(groups) == len(runs):
            return runs
        status.report(f"Seeds train together. Processes to start: {len(groups)}")
        return sorted(groups, key=lambda job: -len(job.seeds))  # The small ones fill the gaps at the end.
