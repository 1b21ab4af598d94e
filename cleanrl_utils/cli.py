"""What the tools' command lines share."""

import argparse
import signal
import sys
from collections.abc import Callable
from fractions import Fraction

from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.spelling import is_whole_power, respell_flags


def new_parser(tool: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"python -m cleanrl_utils.{tool}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def at_least(low: int) -> Callable[[str], int]:
    def integer(word: str) -> int:
        number = int(Fraction(word) if is_whole_power(word) else word)
        if number < low:
            raise argparse.ArgumentTypeError(f"must be at least {low}, not {word}")
        return number

    return integer


def between(low: float, high: float) -> Callable[[str], float]:
    def number(word: str) -> float:
        if not low <= float(word) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {word}")
        return float(word)

    return number


def respell(argv: list[str], *switches: str) -> list[str]:
    """Accept what the scripts accept: `--env_ids`, and `--auto-tag False` for the named switches."""
    return respell_flags(argv, switches)


def run(main: Callable[[list[str]], int]) -> None:
    try:
        sys.exit(main(sys.argv[1:]))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
