"""Where and how jobs run: the flags and the checks that the launcher and the tuner share."""

import dataclasses
import math
import os
import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.checks import check_range
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.sharing.redaction import redact_command
from cleanrl_utils.launch import local
from cleanrl_utils.launch.commands import named_scripts, output_of
from cleanrl_utils.launch.grouping import Grouper
from cleanrl_utils.launch.status import Status

MAX_RUNS = 100_000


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
        check_range(self, 0, math.inf, "start_seed", "workers", "slurm_gpus_per_task")
        check_range(self, 1, math.inf, "num_seeds", "seeds_per_process", "slurm_cpus_per_task")
        check_range(self, 2, math.inf, "slurm_time")
        is_size = self.slurm_mem is None or re.fullmatch(r"\d+[KMGT]?B?", self.slurm_mem.upper())
        require(is_size, f"--slurm-mem takes a whole number and a unit, such as 8G or 500M, and not {self.slurm_mem}")

    @property
    def seeds(self) -> range:
        return range(self.start_seed, self.start_seed + self.num_seeds)

    @property
    def slurm_options(self) -> dict[str, Any]:
        """The Slurm flags that were given, under submitit's names."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {name.removeprefix("slurm_"): value for name, value in given.items() if name.startswith("slurm_")}


def check_run_count(runs: int) -> None:
    require(runs <= MAX_RUNS, f"that makes {runs:,} runs, and the limit is {MAX_RUNS:,}: ask for fewer at a time")


def git_tag() -> str:
    """The commit that the current folder is at, or nothing outside a git checkout."""
    git = partial(output_of, "git")
    if not (commit := git("rev-parse", "--short", "HEAD")):
        return ""
    return git("describe", "--tags") or f"no-tag-{git('rev-list', '--count', 'HEAD')}-g{commit}"


class Launcher:
    """Checks that these commands can be run as the flags ask, and then runs jobs made from them."""

    def __init__(self, args: LaunchArgs, commands: list[list[str]], slurm_logs: Path) -> None:
        require(sys.platform != "win32", "starting runs needs Linux or macOS, for their signals and locks: use WSL")
        if args.slurm_options:
            require(shutil.which("sbatch"), "the --slurm flags need Slurm, and sbatch is not on this machine's PATH")
        for words in commands:
            fix = "Put each command in quotes, and write variables as: env NAME=1 ..."
            shown = redact_command(words)
            require(args.slurm_options or shutil.which(words[0]), f"cannot run {shown[0]}. {fix}")
            if not named_scripts(words):
                print(f"warning: found no script in `{shlex.join(shown)}`, so an edit will not start new runs")
        if args.auto_tag and (tag := git_tag()):
            os.environ["WANDB_TAGS"] = ",".join(filter(None, [os.getenv("WANDB_TAGS"), tag]))
        self.args = args
        self.slurm_logs = slurm_logs
        self.grouper = Grouper(args.seeds_per_process, args.workers)

    def run(self, status: Status) -> None:
        if not status.todo:
            return
        if self.args.slurm_options:
            from cleanrl_utils.launch import slurm  # submitit takes a while to import

            slurm.run(status, self.grouper, self.args.workers, self.slurm_logs, self.args.slurm_options)
        else:
            local.run(status, self.grouper.group(status.todo, status), self.args.workers)
