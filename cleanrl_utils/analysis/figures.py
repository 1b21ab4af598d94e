"""Which figures a comparison gets, and what is in each."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, get_args

import numpy as np
from tyro.conf import UseAppendAction
from tyro.constructors import PrimitiveConstructorSpec

from cleanrl_utils.analysis import scales, stats
from cleanrl_utils.analysis.comparison import Comparison, quantity
from cleanrl_utils.analysis.drawing import ErrorBars, Format, Line, Panel, Style, draw_panels
from cleanrl_utils.analysis.experiments import Experiment
from cleanrl_utils.analysis.runs import Run
from cleanrl_utils.analysis.sensitivity import sweeps
from cleanrl_utils.analysis.stats import Series
from cleanrl_utils.analysis.tables import write_csv
from cleanrl_utils.harness.checks import check_range
from cleanrl_utils.launch.folders import file_name

MAX_SEEDS_DRAWN = 5  # With more, the single curves would hide the means.

TextPairs = UseAppendAction[tuple[tuple[str, str], ...]]  # a flag that takes two words, and may be repeated
Size = Annotated[  # For an optional pair, tyro would take all the words that follow, the folders too.
    tuple[float, float] | None,
    PrimitiveConstructorSpec(
        nargs=2,
        metavar="WIDTH HEIGHT",
        instance_from_str=lambda words: tuple(map(float, words)),
        is_instance=lambda size: isinstance(size, tuple),
        str_from_instance=lambda size: list(map(str, size or ())),
    ),
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FigureArgs:
    smooth: float = 1  # the percentage of a run that is averaged into each point
    size: Size = None  # in inches, for one panel; if not given, 5 by 3
    grid_size: Size = None  # the same for several panels; if not given, 6.75 wide
    font_size: float = 9  # of all text, in points
    dpi: float = 100  # of the PNG files
    formats: tuple[Format, ...] = ("png", "pdf")  # with none, only the tables are written
    x_label: str = "steps"  # under the curves against steps
    y_label: str | None = None  # beside the curves; if not given, from --tag
    title: TextPairs = ()  # an environment's id, and the title of its panels

    def __post_init__(self) -> None:
        check_range(self, 0.1, 100, "smooth")
        check_range(self, 4, 40, "font_size")
        check_range(self, 30, 600, "dpi")
        for name in ("size", "grid_size"):
            for inches in getattr(self, name) or ():
                check_range(SimpleNamespace(**{name: inches}), 1.5, 50, name)


def legend_label(experiment: Experiment, env_ids: list[str]) -> str:
    counts = [len(experiment.runs[env_id]) for env_id in env_ids if env_id in experiment.runs]
    if max(counts) == 1:
        return f"{experiment.label}, 1 seed: no interval"
    if min(counts) == max(counts):
        return f"{experiment.label}, {counts[0]} seeds"
    return f"{experiment.label}, {min(counts)} to {max(counts)} seeds"


def time_unit(seconds: float) -> tuple[str, int]:
    """The name and the seconds of the unit that suits an axis of this length."""
    if seconds > 3 * 3600:
        return "hours", 3600
    return ("minutes", 60) if seconds > 3 * 60 else ("seconds", 1)


def file_names(env_ids: list[str]) -> dict[str, str]:
    """All different, even where the file system ignores case."""
    names: dict[str, str] = {}
    for env_id in env_ids:
        name = file_name(env_id)
        while name.lower() in map(str.lower, names.values()):
            name += "_"
        names[env_id] = name
    return names


def series_by_steps(runs: list[Run]) -> list[Series]:
    """A run that stopped early keeps its last level. To drop it there would leave a mean of the slower seeds only."""
    return [Series(run.log.steps, run.log.values, run.log.gaps, hold_last=run.stopped_at is not None) for run in runs]


def series_by_time(runs: list[Run], unit_seconds: int) -> list[Series]:
    whole = [run for run in runs if not run.log.gaps] or runs  # How long a gap lasted is not known.
    return [Series(run.log.seconds / unit_seconds, run.log.values, hold_first=True, hold_last=True) for run in whole]


def seed_curve(run: Series, window: float) -> Series:
    """One run, smoothed as the mean is, and broken where its log has a gap."""
    x, y = stats.smooth(run.x, run.y, window)
    for start, end in run.gaps:
        middle = (start + end) / 2
        index = np.searchsorted(x, middle)
        x = np.insert(x, index, middle)
        y = np.insert(y, index, np.nan)
    return Series(x, y)


def curve_line(number: int, label: str, runs: list[Series], window: float) -> Line:
    """The mean of the runs, and each of them if they are few. A single run is its own mean."""
    seeds = [seed_curve(run, window) for run in runs] if 1 < len(runs) <= MAX_SEEDS_DRAWN else []
    return Line(number, label, *stats.curve(runs, window), seeds)


def csv_points(line: Line) -> list[list[Any]]:
    """Rows of x, the mean and its interval. What is not drawn is None."""
    columns = [np.full(len(line.x), np.nan) if column is None else column for column in (line.x, *line.y)]
    return [[None if np.isnan(cell) else cell for cell in row] for row in np.transpose(columns).tolist()]


class FigureWriter:
    def __init__(self, comparison: Comparison, out: Path, args: FigureArgs) -> None:
        self.comparison = comparison
        self.out = out
        self.args = args
        self.y_label = args.y_label or quantity(comparison.tag)
        self.missing_glyphs: set[str] = set()

    def write(self, name: str, panels: list[Panel], x_label: str, y_label: str, bars: ErrorBars | None = None) -> None:
        args = self.args
        style = Style(args.size if len(panels) == 1 else args.grid_size, args.font_size, args.dpi, args.formats)
        titles = dict(args.title)
        panels = [Panel(titles.get(panel.title, panel.title), panel.lines) for panel in panels]
        self.missing_glyphs |= draw_panels(panels, x_label, y_label, self.out / name, style, bars)

    def write_curves(self) -> None:
        """Each environment against steps and against time, the grid of them all, and the numbers that they show."""
        window = self.args.smooth / 100
        grid = []
        rows = []
        for env_id, name in file_names(self.comparison.env_ids).items():
            present = {number: e for number, e in enumerate(self.comparison.experiments) if env_id in e.runs}
            longest = max(run.log.seconds[-1] for experiment in present.values() for run in experiment.runs[env_id])
            unit, unit_seconds = time_unit(longest)
            step_panel = Panel(env_id, [])
            time_panel = Panel(env_id, [])
            grid_panel = Panel(env_id, [])
            for number, experiment in present.items():
                label = legend_label(experiment, [env_id])
                by_steps = curve_line(number, label, series_by_steps(experiment.runs[env_id]), window)
                by_time = curve_line(number, label, series_by_time(experiment.runs[env_id], unit_seconds), window)
                step_panel.lines.append(by_steps)
                time_panel.lines.append(by_time)
                grid_panel.lines.append(by_steps._replace(label=legend_label(experiment, self.comparison.env_ids)))
                rows += [[env_id, experiment.label, "steps", *point] for point in csv_points(by_steps)]
                rows += [[env_id, experiment.label, unit, *point] for point in csv_points(by_time)]
            self.write(f"{name}-steps", [step_panel], self.args.x_label, self.y_label)
            self.write(f"{name}-time", [time_panel], unit, self.y_label)
            grid.append(grid_panel)
        if len(grid) > 1:
            self.write("grid", grid, self.args.x_label, self.y_label)
        write_csv(self.out / "curves.csv", ["environment", "experiment", "unit", "x", "mean", "low", "high"], rows)

    def write_profiles(self) -> None:
        comparison = self.comparison
        strata = [comparison.normalised(experiment, comparison.common_env_ids) for experiment in comparison.experiments]
        scores = np.concatenate([np.concatenate(own) for own in strata])
        margin = 0.05 * (np.ptp(scores) or 1)
        x = np.linspace(scores.min() - margin, scores.max() + margin, 200)
        lines = [Line(i, e.label, x, stats.profile(strata[i], x)) for i, e in enumerate(comparison.experiments)]
        x_label = scales.AXIS_LABELS[comparison.normalisation]
        self.write("profiles", [Panel("Performance profiles", lines)], x_label, "share of runs above")

    def write_all(self) -> None:
        for name in ("profiles", "grid"):  # This comparison may have none, and an earlier one's would pass for its own.
            for extension in get_args(Format):
                (self.out / f"{name}.{extension}").unlink(missing_ok=True)
        self.write_curves()
        if self.comparison.common_env_ids:
            self.write_profiles()
        for sweep in sweeps(self.comparison):
            self.write(f"sweep-{file_name(sweep.flag)}", sweep.panels, sweep.flag, f"final {self.y_label}", sweep.bars)
        if self.missing_glyphs:
            print(
                f"warning: the figures' fonts lack {' '.join(sorted(self.missing_glyphs))}. "
                "Name a font that has them as font.family in a matplotlibrc file, or rename with --label and --title"
            )
