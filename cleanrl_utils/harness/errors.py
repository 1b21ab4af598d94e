"""Mistakes that end in a message, and not in a traceback."""

import importlib
from types import ModuleType


class UserError(Exception):
    """A problem whose message is all that the user needs."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


class Diverged(UserError):
    """One seed cannot go on, as when a number in its training is not finite."""


def import_extra(module: str, extra: str, package: str = "") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{error}: pip install {package or extra}, or this package's extra `{extra}`") from error


def flag(name: str) -> str:
    """`--num-envs` for `num_envs`."""
    return "--" + name.replace("_", "-")
