"""Telling runs of one script and one set of flags apart by their modules and their parents.

A module that only some environments import must not split an experiment that spans several. So an input becomes one of
a run's settings only where it sets that run apart.
"""

import dataclasses
import json
from collections import defaultdict

from cleanrl_utils.analysis.runs import Run


def differing(tables: list[dict[str, str]]) -> dict[str, set[str]]:
    """The keys that have several values, with those."""
    values = defaultdict(set)
    for table in tables:
        for key, value in table.items():
            values[key].add(value)
    return {key: own for key, own in values.items() if len(own) > 1}


def telling_inputs(runs: list[Run]) -> set[str]:
    """Those that differ among these runs, or that only some runs in one environment have."""
    by_env = defaultdict(list)
    for run in runs:
        if run.has_all_inputs:
            by_env[run.env_id].append(set(run.inputs))
    unshared = [set.union(*names) - set.intersection(*names) for names in by_env.values()]
    return set(differing([run.inputs for run in runs])).union(*unshared)


def with_inputs(runs: list[Run], notes: list[str]) -> list[Run]:
    alike = defaultdict(list)
    for run in runs:
        alike[run.name, json.dumps(run.settings, sort_keys=True)].append(run)
    edited = set(differing([run.inputs for run in runs])) - {"parent"}  # which --init-from shows already
    changed = []
    for own in alike.values():
        names = telling_inputs(own)
        names |= {name for name in edited if all(name in run.inputs for run in own)}
        for run in own:
            shown = {name: value for name, value in run.inputs.items() if name in names}
            changed.append(dataclasses.replace(run, settings=run.settings | shown))
            if not (run.has_all_inputs or run.inputs) and not names and any(other.inputs for other in own):
                notes.append(f"Included {run.folder}: it records no modules or parent, so they are taken to be alike")
    return changed
