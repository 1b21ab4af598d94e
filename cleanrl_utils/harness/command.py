"""A script as a command."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from cleanrl_utils.harness.errors import Diverged, UserError
from cleanrl_utils.harness.flags import AnyArgs, parse_flags
from cleanrl_utils.harness.folder import RunFolder
from cleanrl_utils.harness.places import run_folders, run_place, seed_folder


def main(args_class: type[AnyArgs], train: Callable[[AnyArgs], Any]) -> None:
    """Call `train` with the command line's flags. A user's mistake ends in its message."""
    failures: list[str] = []
    try:
        all_seeds = parse_flags(args_class, sys.argv[1:])
        for args in cohorts(all_seeds):
            try:
                train(args)
            except Diverged as error:  # The other seeds still get their turn.
                unnamed = args.num_seeds == 1 < all_seeds.num_seeds
                failures.append(f"seed {args.seed}: {error}" if unnamed else str(error))
    except UserError as error:
        failures.append(str(error))
    if failures:
        sys.exit("\n".join(f"error: {message}" for message in failures))


def cohorts(args: AnyArgs) -> Iterator[AnyArgs]:
    """The flags for each stretch of seeds that have come equally far, since only those can go on together."""
    if args.num_seeds == 1:
        yield args
        return
    place = run_place(args)
    seed = args.seed
    reached = [RunFolder(path).reached for path in run_folders(args, place)]
    for _, alike in groupby(reached):
        count = len(list(alike))
        run_dir = place if count > 1 else seed_folder(place, seed)
        yield dataclasses.replace(args, seed=seed, num_seeds=count, run_dir=str(run_dir))
        seed += count
