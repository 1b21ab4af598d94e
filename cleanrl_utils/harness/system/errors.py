"""Mistakes that end in a message, and not in a traceback."""

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class UserError(Exception):
    """A problem whose message is all that the user needs."""


class Diverged(UserError):
    """One seed cannot go on, as when a number in its training is not finite."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def refusing(message: str, *kinds: type[Exception], fix: str = "") -> Iterator[None]:
    """Within this, an exception of these kinds ends in the message, its own words, and any fix."""
    try:
        yield
    except kinds as error:
        raise UserError(f"{message}: {error}\n{fix}".strip()) from error


def import_extra(module: str, extra: str, package: str = "") -> Any:
    fix = f"pip install {package or extra}, or this package's extra `{extra}`"
    with refusing(f"this needs {module}", ModuleNotFoundError, fix=fix):
        return importlib.import_module(module)


def flag(name: str) -> str:
    """`--num-envs` for `num_envs`."""
    return "--" + name.replace("_", "-")


def check_range(args: Any, low: float, high: float, *names: str) -> None:
    """Each of these flags must be None or from `low` to `high`. If it is a tuple, that holds for each of its values."""
    span = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
    for name in names:
        given = getattr(args, name)
        for value in given if isinstance(given, tuple | list) else [given]:
            require(value is None or low <= value <= high, f"{flag(name)} must be {span}, not {value}")
