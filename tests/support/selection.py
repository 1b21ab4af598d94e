"""Choosing the scripts of a test by what they define, so that a new script is found without being listed."""

import re
from functools import cache
from pathlib import Path

import pytest
from scripts import SCRIPTS, each, name

from tools.sync import sources


@cache
def definitions(script):
    return sources(Path(script.__file__))


def distinct(scripts, pattern):
    """One script, the shortest, for each version of the definitions that match `pattern`.

    The others would compile the same code again. A script with no such definition is always chosen.
    """
    chosen = {}
    for script in sorted(scripts, key=lambda script: Path(script.__file__).stat().st_size):
        matching = frozenset(source for source in definitions(script).values() if re.search(pattern, source))
        chosen.setdefault(matching or script, script)
    return sorted(chosen.values(), key=name)


def slow_except(scripts, quick):
    """Parameters for all of `scripts`. Those not in `quick` belong to the slow suite."""
    return [script if script in quick else slow(script) for script in scripts]


def each_slow_except(scripts, quick):
    return each(slow_except(scripts, quick))


def having(word, scripts=SCRIPTS):
    """The scripts that define or import this name, or have a flag of it."""
    return [script for script in scripts if hasattr(script, word) or hasattr(script.Args, word)]


def slow(*values):
    """A case that belongs to the slow suite."""
    return pytest.param(*values, marks=pytest.mark.slow)
