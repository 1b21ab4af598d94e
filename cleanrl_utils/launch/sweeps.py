"""Read `FLAG=VALUE,VALUE` from a command line, and make the grid of all combinations. Values stay text."""

import math
import re
from collections.abc import Sequence
from itertools import product

from cleanrl_utils.harness.errors import require
from cleanrl_utils.launch.commands import SET_BY_LAUNCHER, flag_in


def split_values(text: str) -> list[str]:
    """At the commas, except those inside the brackets of JSON."""
    values = [""]
    depth = 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def read_lists(option: str, words: Sequence[str], commands: list[list[str]]) -> dict[str, list[str]]:
    """The values of each flag, by its name without the leading dashes. `option` is for the messages."""
    fixed = {flag_in(word).replace("--no-", "--", 1) for command in commands for word in command}
    lists: dict[str, list[str]] = {}
    for word in words:
        name, equals, text = word.partition("=")
        name = name.replace("_", "-")
        values = split_values(text)
        where = f"{option} {word}"
        flag = f"--{name}"
        require(equals and re.fullmatch(r"\w[\w.-]*", name), f"{where}: write FLAG=VALUE,VALUE without spaces")
        require(flag not in SET_BY_LAUNCHER, f"{where}: {SET_BY_LAUNCHER.get(flag)} sets {flag}")
        require(flag not in fixed, f"{where}: --command sets {flag} already")
        require(name not in lists, f"{option} names {name} twice")
        require(all(values), f"{where}: a value is empty")
        require(len(set(values)) == len(values), f"{where}: a value is repeated")
        lists[name] = values
    return lists


def grid_size(lists: dict[str, list[str]]) -> int:
    return math.prod(map(len, lists.values()))


def grid(lists: dict[str, list[str]]) -> list[dict[str, str]]:
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
