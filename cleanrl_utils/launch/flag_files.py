"""A launched command's `--config` file, which counts by its values, and not by its name or its layout."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.errors import UserError, flag
from cleanrl_utils.harness.projects.flag_files import FlagFile, read_flag_file, take_flag_file
from cleanrl_utils.harness.storage.experiment import digest
from cleanrl_utils.launch.commands import SET_BY_LAUNCHER


def launch_flag_file(words: list[str]) -> tuple[FlagFile | None, list[str]]:
    """The file, and the other words. Another program's `--config` may be anything, and is then a word like any."""
    try:
        file, others = take_flag_file(words)
    except UserError:
        return None, words
    for name in ("run_dir", "num_seeds"):
        if file and name in file.values:
            raise UserError(f"leave {name} out of {file.path}, and use {SET_BY_LAUNCHER[flag(name)]}")
    return file, others


def values_hash(values: dict[str, Any]) -> str:
    """The same for 1e-3 and 0.001, but not for 1.10 and 1.1, since the flag may take text."""

    def normal(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(normal, value))
        if isinstance(value, str) and re.fullmatch(r"-?[1-9](\.\d+)?e[-+]?\d\d?|\d+(_\d{3})+", value):
            return format(Decimal(value).normalize(), "f")
        return value

    return digest({name: normal(value) for name, value in values.items()})


def flag_file_hash(path: Path) -> str:
    try:
        return values_hash(read_flag_file(path).values)
    except UserError:
        return ""
