"""What the tools' command lines share."""

import argparse
import sys
from collections.abc import Callable


class UserError(Exception):
    """A problem whose message is all that the user needs."""


def new_parser(tool: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"python -m cleanrl_utils.{tool}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def at_least(low: int) -> Callable[[str], int]:
    def integer(word: str) -> int:
        if int(word) < low:
            raise argparse.ArgumentTypeError(f"must be at least {low}, not {word}")
        return int(word)

    return integer


def respell(argv: list[str], *switches: str) -> list[str]:
    """Accept what the scripts accept: `--env_ids`, and `--auto-tag False` for the named switches."""
    words: list[str] = []
    for arg in argv:
        if arg.startswith("--"):
            flag, equals, value = arg.partition("=")
            flag = flag.replace("_", "-")
            if not (equals and flag in switches):
                words.append(flag + equals + value)
                continue
            words.append(flag)
            arg = value
        if not (words and words[-1] in switches and arg.lower() in ("true", "false")):
            words.append(arg)
        elif arg.lower() == "false":
            words[-1] = "--no-" + words[-1][2:]
    return words


def run(main: Callable[[list[str]], int]) -> None:
    try:
        sys.exit(main(sys.argv[1:]))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
