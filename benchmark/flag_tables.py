"""The docs' tables of flags, from each script's `Args`."""

import dataclasses
import importlib
import inspect
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils.harness.spelling import flag

SCRIPTS = sorted(path.stem for path in (Path(__file__).parents[1] / "cleanrl").glob("[!_]*.py"))


class Flag(NamedTuple):
    default: str
    meaning: str  # as --help gives it


def shown(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, int):
        return f"{default:,}"
    if isinstance(default, float):
        return np.format_float_scientific(default, trim="-", exp_digits=1) if 0 < default < 0.002 else str(default)
    if isinstance(default, tuple):
        return " ".join(map(str, default)) or "none"
    return default if default and isinstance(default, str) else "none"


def meaning(args: type, name: str) -> str:
    """The comment after a field, which is its help."""
    owner = next(parent for parent in args.__mro__ if name in inspect.get_annotations(parent))
    return next(line for line in source_lines(owner) if line.startswith(f"    {name}:")).partition("  # ")[2]


@cache
def source_lines(owner: type) -> list[str]:
    return inspect.getsource(owner).splitlines()


def fields(script: str) -> dict[str, Flag]:
    args = importlib.import_module(f"cleanrl.{script}").Args
    own = sorted(dataclasses.fields(args), key=lambda field: bool(field.kw_only))  # the script's before the harness's
    return {f"`{flag(field.name)}`": Flag(shown(field.default), meaning(args, field.name)) for field in own}


def common() -> dict[str, Flag]:
    """The flags that all scripts have, with one default."""
    everywhere = [fields(script) for script in SCRIPTS]
    return {name: own for name, own in everywhere[0].items() if all(other.get(name) == own for other in everywhere)}


def flags(*scripts: str) -> str:
    """A column of defaults for each script, or with none, the common flags. A dash is a flag that a script lacks."""
    shared = common()
    columns = [{name: own for name, own in fields(script).items() if name not in shared} for script in scripts]
    titles = [f"`{script}.py`" for script in scripts] if len(scripts) > 1 else ["Default"]
    columns = columns or [shared]
    rows = [["Flag", *titles, "Meaning"], ["---"] * (len(titles) + 2)]
    for name in dict.fromkeys(name for column in columns for name in column):
        defaults = [column[name].default if name in column else "-" for column in columns]
        first = next(column[name] for column in columns if name in column)
        rows.append([name, *defaults, first.meaning])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
