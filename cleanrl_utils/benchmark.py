"""Launch commands over environments and seeds, on this machine or on Slurm. Repeat a launch to resume it.

python -m cleanrl_utils.benchmark --env-ids CartPole-v1 Acrobot-v1 --num-seeds 10 --workers 2 \\
    --command "python cleanrl/ppo.py" "python my_ppo.py"

Any --slurm flag sends the runs to Slurm, as one job array.
"""

import dataclasses
from math import prod
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.harness.system.errors import require
from cleanrl_utils.launch.commands import grid, read_lists, split_command
from cleanrl_utils.launch.jobs import plan
from cleanrl_utils.launch.launcher import MAX_RUNS, LaunchArgs, Launcher


@dataclasses.dataclass(frozen=True, kw_only=True)
class Args(LaunchArgs):
    command: tuple[str, ...]  # each in quotes; the launcher appends --env-id and --seed
    sweep: tuple[str, ...] = ()  # run every combination of these, each as FLAG=A,B
    runs_dir: Path = Path("runs")  # where the run folders go


def main(argv: list[str]) -> int:
    args = cli.parse(Args, argv)
    require(args.command, "--command takes at least one command")
    commands = list(map(split_command, args.command))
    sweep = read_lists("--sweep", args.sweep, commands)
    count = prod(map(len, [args.seeds, args.env_ids, commands, *sweep.values()]))
    require(count <= MAX_RUNS, f"that makes {count:,} runs, and the limit is {MAX_RUNS:,}: ask for fewer at a time")
    runs = plan(commands, args.env_ids, args.seeds, args.runs_dir, grid(sweep))
    if not args.workers:
        print(*runs, sep="\n")
        return 0
    return Launcher(args, commands, args.runs_dir / "slurm").run(runs).summarise()


if __name__ == "__main__":
    cli.run(main)
