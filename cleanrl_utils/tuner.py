"""Search for a script's best flags with Optuna, then test the winner on fresh seeds. Repeat a search to resume it.

python -m cleanrl_utils.tuner --command "python cleanrl/ppo.py" --env-ids CartPole-v1 Acrobot-v1 \\
    --search learning-rate=log:1e-5:1e-2 num-steps=32,64,128 --num-trials 30 --workers 2 --out tuning

A flag is searched over a list, or over uniform:LOW:HIGH, log:LOW:HIGH, int:LOW:HIGH or logint:LOW:HIGH.
"""

import argparse
import importlib.util
import shlex
from pathlib import Path

import filelock

from cleanrl_utils import cli, plot
from cleanrl_utils.cli import UserError, at_least
from cleanrl_utils.harness.errors import require
from cleanrl_utils.launch import jobs, launcher, sweeps
from cleanrl_utils.tuning.objective import read_targets


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = cli.new_parser("tuner", __doc__)
    add = parser.add_argument
    add("--command", required=True, help="one of our scripts, or a copy, in quotes. As it stands, it is the defaults")
    add("--env-ids", nargs="+", action="extend", required=True, metavar="ID", help="the environments")
    add("--search", nargs="+", action="extend", required=True, metavar="FLAG=SPACE", help="the flags to tune")
    add("--out", type=Path, required=True, metavar="DIR", help="where the runs, the study and the results go")
    add("--num-trials", type=at_least(1), default=30, metavar="N", help="in all, with those done already (30)")
    add("--num-seeds", type=at_least(1), default=3, metavar="N", help="runs per trial and environment (3)")
    add("--start-seed", type=at_least(0), default=1, metavar="N", help="the first seed (1)")
    add("--confirm-seeds", type=at_least(2), default=10, metavar="N", help="fresh seeds for the verdict (10)")
    add("--workers", type=at_least(1), default=1, metavar="N", help="processes at a time (1)")
    add("--storage", metavar="URL", help="Optuna's database (SQLite, in --out)")
    add("--prune", action=argparse.BooleanOptionalAction, default=True, help="stop poor trials early (on)")
    add("--target-scores", nargs="+", default=[], metavar="ID=ZERO:ONE", help="an environment's scale (the defaults')")
    plot.add_score_flags(parser)
    launcher.add_flags(parser)
    return parser.parse_args(cli.respell(argv, "--auto-tag", "--prune"))


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    require(importlib.util.find_spec("optuna"), "the tuner needs Optuna. In the checkout: pip install -e '.[tune]'")
    from cleanrl_utils.search_space import distribution
    from cleanrl_utils.tuning.search import Tuning

    words = jobs.split_command(args.command)
    lists = sweeps.read_lists("--search", args.search, [words])
    space = {flag: distribution(flag, values) for flag, values in lists.items()}
    targets = read_targets(args.target_scores, args.env_ids)
    launcher.check_size(len(args.env_ids) * (args.num_seeds * (args.num_trials + 1) + 2 * args.confirm_seeds))
    tuning = Tuning(args, words, space)
    try:
        with filelock.FileLock(args.out / ".lock", blocking=False):
            flags = tuning.search(targets)
            tuning.confirm(flags, args.out / "results")
    except filelock.Timeout:
        raise UserError(f"another search is using {args.out}") from None
    print(shlex.join(jobs.Command(words, flags).words))
    return 0


if __name__ == "__main__":
    cli.run(main)
