"""Which figures a comparison gets, and what is in each."""

import itertools
from collections.abc import Callable
from math import inf
from pathlib import Path

import numpy as np

from cleanrl_utils.analysis import stats
from cleanrl_utils.analysis.comparison import Comparison
from cleanrl_utils.analysis.drawing import COLOURS, ErrorBars, Line, Style, draw_panels
from cleanrl_utils.analysis.experiments import RunSet, group_by, with_details
from cleanrl_utils.analysis.runs import Run
from cleanrl_utils.analysis.stats import Estimate, Series
from cleanrl_utils.analysis.tables import format_range, write_csv
from cleanrl_utils.harness.storage.paths import file_name
from cleanrl_utils.harness.system.errors import require

MAX_SEEDS_DRAWN = 5  # With more, the single curves would hide the means.
MAX_TICKS = 8  # More values of a flag than this, as a search gives, go on an axis of numbers.
MIN_SCATTERED = 4  # Fewer experiments that differ in several flags at once say nothing about any one of them.
SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600}
SCORE_LABELS = {"range": "normalised score", "human": "human-normalised score", "none": "score"}


def legend_label(label: str, *environments: list[Run]) -> str:
    seeds = format_range(map(len, environments))
    return f"{label}, 1 seed: no interval" if seeds == "1" else f"{label}, {seeds} seeds"


def as_series(runs: list[Run], unit: str) -> list[Series]:
    """A run that stopped early keeps its last level. To drop it there would leave a mean of the slower seeds only."""
    if unit == "steps":
        return [Series(run.log.steps, run.log.values, run.log.gaps, hold_last=run.stopped_early) for run in runs]
    whole = [run for run in runs if not run.log.gaps] or runs  # How long a gap lasted is not known.
    return [Series(run.log.seconds / SECONDS[unit], run.log.values, hold_first=True, hold_last=True) for run in whole]


def curve_line(number: int, label: str, runs: list[Run], unit: str, style: Style) -> Line:
    """The mean of the runs, and each of them if they are few. A single run is its own mean."""
    series = as_series(runs, unit)
    window = style.smooth / 100
    seeds = [stats.smooth(run.x, run.y, window) for run in series] if 1 < len(series) <= MAX_SEEDS_DRAWN else []
    return Line(number, legend_label(label, runs), *stats.curve(series, window), seeds)


def write_curves(comparison: Comparison, out: Path, style: Style, y_label: str) -> None:
    """Each environment against steps and against time, the grid of them all, and the numbers that they show."""
    grid = {}
    rows = []
    names = {file_name(env_id).lower() for env_id in comparison.env_ids}  # Some file systems ignore case.
    require(len(names) == len(comparison.env_ids), "the ids of two environments give one file name: plot them apart")
    for env_id in comparison.env_ids:
        present = {e: number for number, e in enumerate(comparison.experiments) if env_id in e.runs}
        longest = max(run.log.seconds[-1] for experiment in present for run in experiment.runs[env_id])
        time_unit = "hours" if longest > 3 * 3600 else "minutes" if longest > 3 * 60 else "seconds"
        for axis, unit, x_label in [("steps", "steps", style.x_label), ("time", time_unit, time_unit)]:
            lines = {e: curve_line(present[e], e.label, e.runs[env_id], unit, style) for e in present}
            draw_panels({env_id: list(lines.values())}, x_label, y_label, out / f"{file_name(env_id)}-{axis}", style)
            for e, line in lines.items():
                rows += [[env_id, e.label, unit, *point] for point in zip(line.x, *line.y, strict=True)]
            if axis == "steps":
                grid[env_id] = [lines[e]._replace(label=legend_label(e.label, *e.runs.values())) for e in lines]
    if len(grid) > 1:
        draw_panels(grid, style.x_label, y_label, out / "grid", style)
    write_csv(out / "curves.csv", ["environment", "experiment", "unit", "x", "mean", "low", "high"], rows)


def write_profiles(comparison: Comparison, env_ids: list[str], out: Path, style: Style) -> None:
    strata = {experiment.label: comparison.normalised(experiment, env_ids) for experiment in comparison.experiments}
    scores = np.hstack(list(map(np.hstack, strata.values())))
    margin = 0.05 * (np.ptp(scores) or 1)
    x = np.linspace(min(scores) - margin, max(scores) + margin, 200)
    lines = [Line(number, label, x, stats.profile(strata[label], x)) for number, label in enumerate(strata)]
    x_label = SCORE_LABELS[comparison.normalisation]
    draw_panels({"Performance profiles": lines}, x_label, "share of runs above", out / "profiles", style)


def swept_values(flag: str, experiments: list[RunSet]) -> dict[RunSet, str]:
    """The flag's value in each experiment, if those of its name and script differ in it."""
    found: dict[RunSet, str] = {}
    for variants in group_by(experiments, lambda e: (e.name, e.settings.get("script"))).values():
        values = {e: str(e.settings[flag]) for e in variants if flag in e.settings}
        if len(values) == len(variants) and len(set(values.values())) > 1:
            found |= values
    return found


def as_number(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        return inf  # so that None comes after the numbers


def write_sweep(comparison: Comparison, flag: str, out: Path, style: Style, y_label: str) -> None:
    """Score against the flag, with a line for each setting of the other flags if the experiments form a grid."""
    values = swept_values(flag, comparison.experiments)
    by_name = group_by(values, lambda e: e.name)
    by_others = group_by(values, lambda e: with_details(e.name, e.differences(by_name[e.name], but=flag)))
    joined = 0 < len(by_others) <= min(2 * len(COLOURS), len(values) / 2)
    if not joined and len(values) < MIN_SCATTERED:
        return
    ticks = sorted(set(values.values()), key=lambda value: (as_number(value), value))
    numbers = list(map(as_number, ticks))
    position: Callable = ticks.index
    bars = ErrorBars(ticks, joined)
    if len(ticks) > MAX_TICKS and np.isfinite(numbers).all():
        position = float
        bars = ErrorBars([], joined, logarithmic=0 < 20 * numbers[0] < numbers[-1])
    panels: dict[str, list[Line]] = {}
    for env_id, rows in group_by(comparison.within, lambda row: row.environment).items():
        scores = {row.experiment: row.score for row in rows}
        for number, (label, experiments) in enumerate((by_others if joined else by_name).items()):
            if points := [(position(values[e]), *scores[e.label]) for e in experiments if env_id in e.runs]:
                x, *y = np.transpose(sorted(points, key=lambda point: point[0]))
                panels.setdefault(env_id, []).append(Line(number, label, x, Estimate(*y)))
    name = flag.replace("_", "-")
    draw_panels(panels, name, f"final {y_label}", out / f"sweep-{file_name(name)}", style, bars)


def write_figures(comparison: Comparison, out: Path, style: Style) -> None:
    # This comparison may have neither, and an earlier one's would pass for its own.
    for name, extension in itertools.product(["grid", "profiles"], ["png", "pdf", "svg"]):
        (out / f"{name}.{extension}").unlink(missing_ok=True)
    y_label = style.y_label or comparison.quantity
    write_curves(comparison, out, style, y_label)
    if common := [env_id for env_id in comparison.env_ids if all(env_id in e.runs for e in comparison.experiments)]:
        write_profiles(comparison, common, out, style)
    for flag in {flag for experiment in comparison.experiments for flag in experiment.settings}:
        write_sweep(comparison, flag, out, style, y_label)
