"""The other ways in which people, and CleanRL's published commands, spell flags."""

import re
from collections.abc import Container
from fractions import Fraction


def flag(name: str) -> str:
    """`--num-envs` for `num_envs`."""
    return "--" + name.replace("_", "-")


def respell_flags(argv: list[str], switches: Container[str] = (), counts: Container[str] = ()) -> list[str]:
    """`--env-id` for `--env_id`, `--no-cuda` for the switch `--cuda False`, and `1000` for the count `1e3`."""
    words: list[str] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            name = name.replace("_", "-")
            if not equals or not (name in switches or name in counts):
                words.append(name + equals + value)
                continue
            words.append(name)
            word = value
        before = words[-1] if words else ""
        if before in switches and word.lower() == "false":
            words[-1] = "--no-" + before.removeprefix("--")
        elif before in counts and is_whole_power(word):
            words.append(str(Fraction(word)))
        elif not (before in switches and word.lower() == "true"):
            words.append(word)
    return words


def is_whole_power(word: str) -> bool:
    """True for 1e6 and 2.5e3, and false for 1.5e0."""
    return bool(re.fullmatch(r"\d+\.?\d*[eE]\+?\d\d?", word)) and Fraction(word).denominator == 1
