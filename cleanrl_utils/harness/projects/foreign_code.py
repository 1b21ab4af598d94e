"""A folder's flags are data. Where they name a module or a function, it must be the user's own."""

import pkgutil
import sys
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.errors import flag, require
from cleanrl_utils.harness.projects.imports import own_module


def refuse_foreign_code(args: Any, folder: Path, named: Container[str] = ()) -> None:
    """The flags that the user has `named` are trusted. So is all in a folder whose own script the user runs."""
    if args.script.path.parent.resolve() == folder.resolve():
        return
    for field, names in [("env_id", [args.env_id]), ("env_wrappers", getattr(args, "env_wrappers", ()))]:
        is_default = getattr(args, field, None) == getattr(type(args), field, None)
        for name in [] if field in named or is_default else names:
            is_safe = (field == "env_id" and ":" not in name) or is_users_own(name, folder)
            message = f"{folder / 'config.json'} names {name}, which is not in your own files"
            require(is_safe, f"{message}: if you trust it, give {flag(field)} on the command line")


def is_users_own(name: str, folder: Path) -> bool:
    """For my_module:wrap, my_module.wrap and my_module:MyEnv-v0."""

    def is_own(module: Any) -> bool:
        found = own_module(str(module), roots=[""])
        return found is not None and not found.path.resolve().is_relative_to(folder.resolve())

    if not is_own(name.partition(":")[0] if ":" in name else name.rpartition(".")[0]):
        return False
    sys.path.insert(0, "")
    with suppress(ImportError, AttributeError, ValueError):  # It is an id that the module registers.
        found = pkgutil.resolve_name(name)
        # The module may have imported it from a library. An object without a name, such as a partial, was made there.
        return not hasattr(found, "__name__") or is_own(getattr(found, "__module__", None))
    return True
