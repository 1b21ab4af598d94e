"""Launch commands over environments and seeds, on this machine or on Slurm. Repeat a launch to resume it.

python -m cleanrl_utils.benchmark --env-ids CartPole-v1 Acrobot-v1 --num-seeds 10 --workers 2 \\
    --command "python cleanrl/ppo.py" "python my_ppo.py"
"""

import argparse
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from cleanrl_utils import cli, jobs, local, slurm
from cleanrl_utils.cli import UserError, at_least
from cleanrl_utils.progress import Progress

TEMPLATE_FLAGS = ("--slurm-template-path", "--slurm-total-cpus", "--slurm-ntasks", "--slurm-nodes")  # CleanRL's


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = cli.new_parser("benchmark", __doc__)
    add = parser.add_argument
    add("--env-ids", nargs="+", action="extend", required=True, metavar="ID", help="the environments")
    add("--command", nargs="+", action="extend", required=True, help="each in quotes; given --env-id and --seed")
    add("--num-seeds", type=at_least(1), default=3, metavar="N", help="runs per command and environment (3)")
    add("--start-seed", type=at_least(0), default=1, metavar="N", help="the first seed (1)")
    add("--workers", type=at_least(0), default=0, metavar="N", help="runs at a time; 0, the default, prints them")
    add("--runs-dir", type=Path, default=Path("runs"), metavar="DIR", help="where the run folders go (runs)")
    add("--auto-tag", action=argparse.BooleanOptionalAction, default=True, help="add the commit to $WANDB_TAGS (on)")
    add = parser.add_argument_group("Slurm", "Any of these sends the runs to Slurm, as one job array.").add_argument
    add("--slurm-partition", metavar="NAME", help="the partition (the cluster's default)")
    add("--slurm-time", type=at_least(2), metavar="MINUTES", help="after which a run is requeued and resumes (60)")
    add("--slurm-cpus-per-task", type=at_least(1), metavar="N", help="cores for each run (1)")
    add("--slurm-gpus-per-task", type=at_least(0), metavar="N", help="GPUs for each run (0)")
    add("--slurm-mem", metavar="SIZE", help="memory for each run, such as 8G (the cluster's default)")
    add("--slurm-account", metavar="NAME", help="the account to charge")
    words = cli.respell(argv, "--auto-tag")
    if old := [flag for flag in TEMPLATE_FLAGS if flag in (word.split("=")[0] for word in words)]:
        raise UserError(
            f"there is no {old[0]}, because no template is needed. Use --slurm-partition, --slurm-time, "
            "--slurm-cpus-per-task, --slurm-gpus-per-task and --slurm-mem, and --workers for the runs at a time"
        )
    return parser.parse_args(words)


def git_tag() -> str:
    """The commit that the current folder is at, or nothing outside a git checkout."""

    def git(*words: str) -> str:
        answer = subprocess.run(["git", *words], capture_output=True, text=True)
        return "" if answer.returncode else answer.stdout.strip()

    if not shutil.which("git") or not (commit := git("rev-parse", "--short", "HEAD")):
        return ""
    return git("describe", "--tags") or f"no-tag-{git('rev-list', '--count', 'HEAD')}-g{commit}"


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    commands = [jobs.split_command(command) for command in args.command]
    planned = jobs.plan(commands, args.env_ids, range(args.start_seed, args.start_seed + args.num_seeds), args.runs_dir)
    if not args.workers:
        print(*planned, sep="\n")
        return 0

    options = {k.removeprefix("slurm_"): v for k, v in vars(args).items() if k.startswith("slurm_") and v is not None}
    if options and not shutil.which("sbatch"):
        raise UserError("the --slurm flags need Slurm, and sbatch is not on this machine's PATH")
    for program, *_ in [] if options else commands:
        if not shutil.which(program):
            raise UserError(f"cannot run {program}. Put each command in quotes, and write variables as: env NAME=1 ...")
    for words in commands:
        if not jobs.named_scripts(words):
            print(f"warning: found no script in `{shlex.join(words)}`, so an edit will not start new runs")
    if args.auto_tag and (tag := git_tag()):
        os.environ["WANDB_TAGS"] = ",".join(filter(None, [os.getenv("WANDB_TAGS"), tag]))

    with Progress(planned) as progress:
        if options and progress.todo:
            slurm.run(progress, args.workers, args.runs_dir / "slurm", options)
        else:
            local.run(progress, args.workers)
        return progress.conclude()


if __name__ == "__main__":
    cli.run(main)
