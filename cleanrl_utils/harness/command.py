"""A script as a command."""

import dataclasses
import inspect
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import groupby
from typing import Any

from cleanrl_utils.harness.errors import Diverged, UserError, require
from cleanrl_utils.harness.flags import AnyArgs, parse_flags
from cleanrl_utils.harness.projects.project import NOTEBOOK, command_script
from cleanrl_utils.harness.storage.files import DISK_FULL
from cleanrl_utils.harness.storage.folder import peek
from cleanrl_utils.harness.storage.paths import run_folders, run_place, seed_folder

READING = ContextVar("reading", default=False)  # true while a script is run only to learn what it gives `main`


class MainCalled(BaseException):
    def __init__(self, args_class: type, train: Callable) -> None:
        self.args_class = args_class
        self.train = train


def main(args_class: type[AnyArgs], train: Callable[[AnyArgs], Any]) -> None:
    """Call `train` with the command line's flags. A user's mistake ends in its message."""
    if READING.get():
        raise MainCalled(args_class, train)
    failures: list[str] = []
    try:
        args_class.script = command_script(inspect.currentframe(), args_class.script)
        in_notebook = args_class.script.path == NOTEBOOK and "IPython" in sys.modules  # whose flags are its own
        all_seeds = parse_flags(args_class, [] if in_notebook else sys.argv[1:])
        out = all_seeds.eval_out
        require(not (out and os.path.exists(out)), f"{out} exists already: delete it, or choose another --eval-out")
        for args in seed_groups(all_seeds):
            try:
                train(args)
            except Diverged as error:  # The other seeds still get their turn.
                unnamed = args.num_seeds == 1 < all_seeds.num_seeds
                failures.append(f"seed {args.seed}: {error}" if unnamed else str(error))
    except UserError as error:
        failures.append(str(error))
    except KeyboardInterrupt:  # before training, or after it
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        failures.append(f"cannot write: {error}. The last good checkpoint stays: make room, and resume from it")
    if failures:
        sys.exit("\n".join(f"error: {message}" for message in failures))


def seed_groups(args: AnyArgs) -> Iterator[AnyArgs]:
    """The flags for each group of consecutive seeds that have come equally far, since only those can go on together."""
    if args.num_seeds == 1:
        yield args
        return
    place = run_place(args)
    seed = args.seed
    reached = [peek(path) for path in run_folders(args, place)]
    for _, alike in groupby(reached):
        count = len(list(alike))
        run_dir = place if count > 1 else seed_folder(place, seed)
        yield dataclasses.replace(args, seed=seed, num_seeds=count, run_dir=str(run_dir))
        seed += count
