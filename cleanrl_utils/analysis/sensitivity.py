"""Score against each flag in which experiments of one script differ."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from cleanrl_utils.analysis.comparison import Comparison
from cleanrl_utils.analysis.drawing import COLOURS, ErrorBars, Line, Panel
from cleanrl_utils.analysis.experiments import Experiment, differences
from cleanrl_utils.analysis.stats import Estimate

MAX_TICKS = 8  # More values than this, as a search gives, go on an axis of numbers.
MIN_SCATTERED = 4  # Fewer experiments that differ in several flags at once say nothing about any one of them.


class Sweep(NamedTuple):
    flag: str
    panels: list[Panel]
    bars: ErrorBars


def by_script(experiments: list[Experiment]) -> list[list[Experiment]]:
    """The experiments of each name and script."""
    found = defaultdict(list)
    for experiment in experiments:
        found[experiment.example.name, experiment.example.settings.get("script")].append(experiment)
    return list(found.values())


def value_of(experiment: Experiment, flag: str) -> str:
    return str(experiment.example.settings[flag])


def varies(flag: str, variants: list[Experiment]) -> bool:
    return all(flag in e.example.settings for e in variants) and len({value_of(e, flag) for e in variants}) > 1


def as_number(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        return np.inf  # so that None comes after the numbers


def series(flag: str, swept: list[list[Experiment]]) -> tuple[dict[str, list[Experiment]], bool]:
    """The experiments of each line by its label, and whether they differ in nothing but the flag."""
    examples = [experiment.example for variants in swept for experiment in variants]
    alike = defaultdict(list)
    by_name = defaultdict(list)
    for experiment in (experiment for variants in swept for experiment in variants):
        run = experiment.example
        same_name = [other for other in examples if other.name == run.name]
        others = [detail for detail in differences(run, same_name) if not detail.startswith(f"{flag}=")]
        alike[f"{run.name} ({', '.join(others)})" if others else run.name].append(experiment)
        by_name[run.name].append(experiment)
    is_grid = len(alike) <= 2 * len(COLOURS) and 2 * len(alike) <= len(examples)
    return (alike if is_grid else by_name), is_grid


def axis(values: set[str], joined: bool) -> tuple[dict[str, float], ErrorBars]:
    """Each value's position on the x axis, and how that axis is drawn."""
    ordered = sorted(values, key=lambda value: (as_number(value), value))
    numbers = [as_number(value) for value in ordered]
    if len(ordered) <= MAX_TICKS or not np.isfinite(numbers).all():
        return {value: index for index, value in enumerate(ordered)}, ErrorBars(ordered, joined=joined)
    logarithmic = numbers[0] > 0 and numbers[-1] > 20 * numbers[0]
    return dict(zip(ordered, numbers, strict=True)), ErrorBars([], logarithmic, joined)


def sweep(comparison: Comparison, flag: str, swept: list[list[Experiment]]) -> Sweep:
    lines_of, joined = series(flag, swept)
    positions, bars = axis({value_of(experiment, flag) for variants in swept for experiment in variants}, joined)
    scores = {(row.environment, row.experiment): row.score for row in comparison.within}
    panels = []
    for env_id in comparison.env_ids:
        lines = []
        for number, (label, experiments) in enumerate(lines_of.items()):
            present = sorted((e for e in experiments if env_id in e.runs), key=lambda e: positions[value_of(e, flag)])
            if present:
                x = np.array([positions[value_of(experiment, flag)] for experiment in present])
                y = np.array([scores[env_id, experiment.label] for experiment in present], float)  # None becomes NaN.
                lines.append(Line(number, label, x, Estimate(*y.T)))
        if lines:
            panels.append(Panel(env_id, lines))
    return Sweep(flag.replace("_", "-"), panels, bars)


def sweeps(comparison: Comparison) -> list[Sweep]:
    found = []
    for flag in sorted({flag for experiment in comparison.experiments for flag in experiment.example.settings}):
        if swept := [variants for variants in by_script(comparison.experiments) if varies(flag, variants)]:
            own = sweep(comparison, flag, swept)
            if own.bars.joined or sum(map(len, swept)) >= MIN_SCATTERED:
                found.append(own)
    return found
