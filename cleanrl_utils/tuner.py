"""Search for a script's best flags with Optuna, then test the winner on fresh seeds. Repeat a search to resume it.

python -m cleanrl_utils.tuner --command "python cleanrl/ppo.py" --env-ids CartPole-v1 Acrobot-v1 \\
    --search learning-rate=log:1e-5:1e-2 num-steps=32,64,128 --num-trials 30 --workers 2 --out tuning

A flag is searched over a list, or over uniform:LOW:HIGH, log:LOW:HIGH, int:LOW:HIGH or logint:LOW:HIGH.
Any --slurm flag sends the runs to Slurm.
"""

import dataclasses
from math import inf
from pathlib import Path

import filelock

from cleanrl_utils import cli
from cleanrl_utils.analysis.experiments import ScoreArgs
from cleanrl_utils.harness.system.errors import check_range, import_extra, refusing, require
from cleanrl_utils.launch.launcher import MAX_RUNS, LaunchArgs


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
        check_range(self, 1, inf, "num_trials", "workers")
        check_range(self, 2, MAX_RUNS, "confirm_seeds")
        super().__post_init__()


def main(argv: list[str]) -> int:
    args = cli.parse(Args, argv)
    import_extra("optuna", "tune", "optuna")
    from cleanrl_utils.tuning.search import Search

    search = Search(args)
    lock = filelock.FileLock(args.out / ".lock", blocking=False)
    with refusing(f"another search is using {args.out}", filelock.Timeout), lock:
        search.run_defaults()
        search.confirm(search.find_best())
    return 0


if __name__ == "__main__":
    cli.run(main)
