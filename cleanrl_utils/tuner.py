"""Search for a script's best flags with Optuna, then test the winner on fresh seeds. Repeat a search to resume it.

python -m cleanrl_utils.tuner --command "python cleanrl/ppo.py" --env-ids CartPole-v1 Acrobot-v1 \\
    --search learning-rate=log:1e-5:1e-2 num-steps=32,64,128 --num-trials 30 --workers 2 --out tuning

A flag is searched over a list, or over uniform:LOW:HIGH, log:LOW:HIGH, int:LOW:HIGH or logint:LOW:HIGH.
Any --slurm flag sends the runs to Slurm.
"""

import dataclasses
import importlib.util
import math
import shlex
from pathlib import Path

import filelock

from cleanrl_utils import cli
from cleanrl_utils.analysis.experiments import ScoreArgs
from cleanrl_utils.harness.checks import check_range
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.offline.catalogue import is_dataset
from cleanrl_utils.launch import jobs, sweeps
from cleanrl_utils.launch.commands import split_command
from cleanrl_utils.launch.launcher import LaunchArgs, check_run_count
from cleanrl_utils.tuning.objective import read_targets


@dataclasses.dataclass(frozen=True, kw_only=True)
class Args(ScoreArgs, LaunchArgs):
    command: str  # one of our scripts or a copy, in quotes; as it stands, it is the baseline
    search: tuple[str, ...]  # the flags to tune, each as FLAG=SPACE
    out: Path  # where the runs, the study and the results go
    num_trials: int = 30  # in all, including those that are done
    num_seeds: int = 3  # runs of each trial in each environment
    confirm_seeds: int = 10  # fresh seeds for the verdict
    workers: int = 1  # processes at a time
    storage: str | None = None  # the URL of Optuna's database; if not given, SQLite in --out
    prune: bool = True  # stop poor trials early
    target_scores: tuple[str, ...] = ()  # an environment's scale, as ID=ZERO:ONE; if not given, from the baseline

    def __post_init__(self) -> None:
        require(self.search, "--search takes at least one FLAG=SPACE")
        check_range(self, 1, math.inf, "num_trials", "workers")
        check_range(self, 2, math.inf, "confirm_seeds")
        LaunchArgs.__post_init__(self)
        ScoreArgs.__post_init__(self)
        check_run_count(len(self.env_ids) * (self.num_seeds * (self.num_trials + 1) + 2 * self.confirm_seeds))


def main(argv: list[str]) -> int:
    args = cli.parse(Args, argv)
    args = args.with_default_tag(any(map(is_dataset, args.env_ids)))
    require(importlib.util.find_spec("optuna"), "the tuner needs Optuna. In the checkout: pip install -e '.[tune]'")
    from cleanrl_utils.tuning.search import Search
    from cleanrl_utils.tuning.study import read_distribution

    words = split_command(args.command)
    lists = sweeps.read_lists("--search", args.search, [words])
    space = {flag: read_distribution(flag, values) for flag, values in lists.items()}
    targets = read_targets(args.target_scores, args.env_ids)
    search = Search(args, words, space)
    try:
        with filelock.FileLock(args.out / ".lock", blocking=False):
            flags = search.find_best(targets)
            search.confirm(flags)
    except filelock.Timeout:
        raise UserError(f"another search is using {args.out}") from None
    print(shlex.join(jobs.Command(words, flags).words))
    return 0


if __name__ == "__main__":
    cli.run(main)
