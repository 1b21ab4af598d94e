"""Launch commands over environments and seeds, on this machine or on Slurm. Repeat a launch to resume it.

python -m cleanrl_utils.benchmark --env-ids CartPole-v1 Acrobot-v1 --num-seeds 10 --workers 2 \\
    --command "python cleanrl/ppo.py" "python my_ppo.py"
"""

import argparse
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.cli import UserError, at_least
from cleanrl_utils.launch import jobs, launcher, sweeps
from cleanrl_utils.launch.launcher import git_tag as git_tag
from cleanrl_utils.launch.status import Progress

TEMPLATE_FLAGS = ("--slurm-template-path", "--slurm-total-cpus", "--slurm-ntasks", "--slurm-nodes")  # CleanRL's


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = cli.new_parser("benchmark", __doc__)
    add = parser.add_argument
    add("--env-ids", nargs="+", action="extend", required=True, metavar="ID", help="the environments")
    add("--command", nargs="+", action="extend", required=True, help="each in quotes; given --env-id and --seed")
    add("--sweep", nargs="+", action="extend", default=[], metavar="FLAG=A,B", help="run every combination of these")
    add("--num-seeds", type=at_least(1), default=3, metavar="N", help="runs per command and environment (3)")
    add("--start-seed", type=at_least(0), default=1, metavar="N", help="the first seed (1)")
    add("--workers", type=at_least(0), default=0, metavar="N", help="processes at a time; 0, the default, prints runs")
    add("--runs-dir", type=Path, default=Path("runs"), metavar="DIR", help="where the run folders go (runs)")
    launcher.add_flags(parser)
    words = cli.respell(argv, "--auto-tag")
    if old := [flag for flag in TEMPLATE_FLAGS if flag in (word.split("=")[0] for word in words)]:
        raise UserError(
            f"there is no {old[0]}, because no template is needed. Use --slurm-partition, --slurm-time, "
            "--slurm-cpus-per-task, --slurm-gpus-per-task and --slurm-mem, and --workers for the runs at a time"
        )
    return parser.parse_args(words)


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    commands = [jobs.split_command(command) for command in args.command]
    sweep = sweeps.read_lists("--sweep", args.sweep, commands)
    launcher.check_size(args.num_seeds * len(args.env_ids) * len(commands) * sweeps.grid_size(sweep))
    seeds = range(args.start_seed, args.start_seed + args.num_seeds)
    planned = jobs.plan(commands, args.env_ids, seeds, args.runs_dir, sweeps.grid(sweep))
    if not args.workers:
        print(*planned, sep="\n")
        return 0

    machine = launcher.Launcher(args, commands, args.runs_dir / "slurm")
    with Progress(planned) as progress:
        machine.run(progress)
        return progress.conclude()


if __name__ == "__main__":
    cli.run(main)
