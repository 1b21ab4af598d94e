"""Choosing the scripts of a test by what they define, so that a new script is found without being listed."""

import os
import re
from functools import cache
from pathlib import Path

import pytest
from scripts import SCRIPTS, each, name

from tools.sync import sources

definitions = cache(sources)


def distinct(scripts, pattern):
    """One script, the shortest, for each version of the definitions that match `pattern`.

    The others would compile the same code again. A script with no such definition is always chosen.
    """
    chosen = {}
    for script in sorted(scripts, key=lambda script: os.path.getsize(script.__file__)):
        matching = frozenset(
            source for source in definitions(Path(script.__file__)).values() if re.search(pattern, source)
        )
        chosen.setdefault(matching or script, script)
    return sorted(chosen.values(), key=name)


def each_slow_except(scripts, quick):
    """Runs a test on all of `scripts`. Those not in `quick` belong to the slow suite."""
    return each(script if script in quick else slow(script) for script in scripts)


def having(*words):
    """The scripts that define or import one of these names, or have a flag of it."""
    return [script for script in SCRIPTS if {*dir(script), *dir(script.Args)} & set(words)]


def slow(*values):
    """A case that belongs to the slow suite."""
    return pytest.param(*values, marks=pytest.mark.slow)
