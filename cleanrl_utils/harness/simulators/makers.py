"""Calling the function that `--env-id my_module:make` names."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from cleanrl_utils.harness.errors import UserError


def find_maker(env_id: str) -> Callable | None:
    """None if the module has no such function. Then the name may be an id that it registers with Gymnasium."""
    module, _, function = env_id.partition(":")
    sys.path.insert(0, "")  # for a module in the current folder
    try:
        found = getattr(importlib.import_module(module), function, None)
    except ModuleNotFoundError as error:
        raise UserError(f"cannot make {env_id}: {error}") from error
    return found if callable(found) else None


def call_maker(env_id: str, kwargs: dict[str, Any]) -> Any:
    make = find_maker(env_id)
    if not make:
        module, _, function = env_id.partition(":")
        raise UserError(f"{module} has no function {function}")
    try:
        return make(**kwargs)
    except TypeError as error:
        if "argument" not in str(error):  # a fault in the environment's own code
            raise
        raise UserError(f"cannot make {env_id}: {error}") from error
