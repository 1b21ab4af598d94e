"""Where and how jobs run: the flags and the checks that the launcher and the tuner share."""

import argparse
import os
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

from cleanrl_utils import capacity
from cleanrl_utils.capacity import output_of
from cleanrl_utils.cli import at_least
from cleanrl_utils.harness.errors import require
from cleanrl_utils.launch import jobs, local
from cleanrl_utils.launch.grouping import Grouper
from cleanrl_utils.launch.status import Progress

MAX_RUNS = 100_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seeds-per-process", type=at_least(1), metavar="N", help="trained together; 1 for none (as many as fit)")
    add("--auto-tag", action=argparse.BooleanOptionalAction, default=True, help="add the commit to $WANDB_TAGS (on)")
    add = parser.add_argument_group("Slurm", "Any of these sends the runs to Slurm, as one job array.").add_argument
    add("--slurm-partition", metavar="NAME", help="the partition (the cluster's default)")
    add("--slurm-time", type=at_least(2), metavar="MINUTES", help="after which a job is requeued and resumes (60)")
    add("--slurm-cpus-per-task", type=at_least(1), metavar="N", help="cores for each process (1)")
    add("--slurm-gpus-per-task", type=at_least(0), metavar="N", help="GPUs for each process (0)")
    add("--slurm-mem", metavar="SIZE", help="memory for each process, such as 8G (the cluster's default)")
    add("--slurm-account", metavar="NAME", help="the account to charge")


def check_size(runs: int) -> None:
    require(runs <= MAX_RUNS, f"that makes {runs:,} runs, and the limit is {MAX_RUNS:,}: ask for fewer at a time")


def git_tag() -> str:
    """The commit that the current folder is at, or nothing outside a git checkout."""
    git = partial(output_of, "git")
    if not (commit := git("rev-parse", "--short", "HEAD")):
        return ""
    return git("describe", "--tags") or f"no-tag-{git('rev-list', '--count', 'HEAD')}-g{commit}"


class Launcher:
    """Checks that these commands can be run as the flags ask, and then runs jobs made from them."""

    def __init__(self, args: argparse.Namespace, commands: list[list[str]], slurm_logs: Path) -> None:
        require(sys.platform != "win32", "starting runs needs Linux or macOS, for their signals and locks: use WSL")
        self.workers, self.slurm_logs = args.workers, slurm_logs
        self.grouper = Grouper(args.seeds_per_process, args.workers)
        given = {name: value for name, value in vars(args).items() if value is not None}
        self.slurm_options = {name.removeprefix("slurm_"): given[name] for name in given if name.startswith("slurm_")}
        if self.slurm_options:
            require(shutil.which("sbatch"), "the --slurm flags need Slurm, and sbatch is not on this machine's PATH")
        for words in commands:
            advice = "Put each command in quotes, and write variables as: env NAME=1 ..."
            require(self.slurm_options or shutil.which(words[0]), f"cannot run {words[0]}. {advice}")
            if not jobs.named_scripts(words):
                print(f"warning: found no script in `{shlex.join(words)}`, so an edit will not start new runs")
        if args.auto_tag and (tag := git_tag()):
            os.environ["WANDB_TAGS"] = ",".join(filter(None, [os.getenv("WANDB_TAGS"), tag]))

    def run(self, progress: Progress) -> None:
        if not progress.todo:
            return
        if self.slurm_options:
            from cleanrl_utils.launch import slurm  # submitit takes a while to import

            group = partial(self.grouper.group, memory=capacity.slurm_memory(self.slurm_options), progress=progress)
            slurm.run(progress, self.workers, self.slurm_logs, self.slurm_options, group)
        else:
            memory = capacity.local_memory(self.workers, local.visible_gpus())
            local.run(progress, self.workers, self.grouper.group(progress.todo, memory, progress))
