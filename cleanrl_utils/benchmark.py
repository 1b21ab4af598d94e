"""Launch commands over environments and seeds, on this machine or on Slurm. Repeat a launch to resume it.

python -m cleanrl_utils.benchmark --env-ids CartPole-v1 Acrobot-v1 --num-seeds 10 --workers 2 \\
    --command "python cleanrl/ppo.py" "python my_ppo.py"

Any --slurm flag sends the runs to Slurm, as one job array.
"""

import dataclasses
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.harness.errors import require
from cleanrl_utils.launch import jobs, sweeps
from cleanrl_utils.launch.commands import flag_in, split_command
from cleanrl_utils.launch.launcher import LaunchArgs, Launcher, check_run_count
from cleanrl_utils.launch.status import Status

TEMPLATE_FLAGS = ("--slurm-template-path", "--slurm-total-cpus", "--slurm-ntasks", "--slurm-nodes")  # CleanRL's


@dataclasses.dataclass(frozen=True, kw_only=True)
class Args(LaunchArgs):
    command: tuple[str, ...]  # each in quotes; the launcher appends --env-id and --seed
    sweep: tuple[str, ...] = ()  # run every combination of these, each as FLAG=A,B
    runs_dir: Path = Path("runs")  # where the run folders go

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.command, "--command takes at least one command")


def refuse_template_flags(argv: list[str]) -> None:
    for flag in map(flag_in, argv):
        require(
            flag not in TEMPLATE_FLAGS,
            f"there is no {flag}, because no template is needed. Use --slurm-partition, --slurm-time, "
            "--slurm-cpus-per-task, --slurm-gpus-per-task and --slurm-mem, and --workers for the runs at a time",
        )


def main(argv: list[str]) -> int:
    refuse_template_flags(argv)
    args = cli.parse(Args, argv)
    commands = [split_command(command) for command in args.command]
    sweep = sweeps.read_lists("--sweep", args.sweep, commands)
    check_run_count(args.num_seeds * len(args.env_ids) * len(commands) * sweeps.grid_size(sweep))
    planned = jobs.plan(commands, args.env_ids, args.seeds, args.runs_dir, sweeps.grid(sweep))
    if not args.workers:
        print(*planned, sep="\n")
        return 0

    launcher = Launcher(args, commands, args.runs_dir / "slurm")
    jobs.adopt_earlier_runs(planned)
    with Status(planned) as status:
        launcher.run(status)
        return status.summarise()


if __name__ == "__main__":
    cli.run(main)
