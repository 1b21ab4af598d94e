"""Which figures a comparison gets, and what is in each."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils.analysis.drawing import UNDATED, USUAL, Bars, Line, Look, Panel, draw_panels
from cleanrl_utils.analysis.experiments import Experiment
from cleanrl_utils.analysis.report import Report, quantity
from cleanrl_utils.analysis.sensitivity import sweeps
from cleanrl_utils.analysis.stats import Estimate, curve, profile
from cleanrl_utils.analysis.tables import write_csv
from cleanrl_utils.launch.folders import file_name

SCORE_NAMES = {"range": "normalised score", "human": "human-normalised score", "none": "score"}


class Options(NamedTuple):
    look: Look = USUAL
    grid_size: tuple[float, float] | None = None
    window: float = 0.01  # the share of a run that is averaged
    x_label: str = "steps"
    y_label: str | None = None
    titles: tuple[tuple[str, str], ...] = ()  # an environment, and its name in figures


DEFAULTS = Options()


def legend_label(experiment: Experiment, env_ids: list[str]) -> str:
    counts = [len(experiment.runs[env_id]) for env_id in env_ids if env_id in experiment.runs]
    if max(counts) == 1:
        return f"{experiment.label}, 1 seed: no interval"
    if min(counts) == max(counts):
        return f"{experiment.label}, {counts[0]} seeds"
    return f"{experiment.label}, {min(counts)} to {max(counts)} seeds"


def time_unit(seconds: float) -> tuple[str, int]:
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


class Gallery:
    def __init__(self, report: Report, out: Path, options: Options = DEFAULTS) -> None:
        self.report, self.out, self.options = report, out, options
        self.y_label = options.y_label or quantity(report.tag)
        self.unknown_characters: set[str] = set()

    def draw(self, name: str, panels: list[Panel], x_label: str, y_label: str, bars: Bars | None = None) -> None:
        look = self.options.look if len(panels) == 1 else self.options.look._replace(size=self.options.grid_size)
        titles = dict(self.options.titles)
        panels = [Panel(titles.get(panel.title, panel.title), panel.lines) for panel in panels]
        self.unknown_characters |= draw_panels(panels, x_label, y_label, self.out / name, look, bars)

    def by_steps(self, experiment: Experiment, env_id: str) -> tuple[np.ndarray, Estimate]:
        logs = [run.log for run in experiment.runs[env_id]]
        points = [(log.steps, log.values) for log in logs]
        return curve(points, window=self.options.window, gaps=[log.gaps for log in logs])

    def by_time(self, experiment: Experiment, env_id: str, unit: int) -> tuple[np.ndarray, Estimate]:
        logs = [run.log for run in experiment.runs[env_id]]
        whole = [log for log in logs if not log.gaps] or logs  # How long a gap lasted is not known.
        return curve([(log.seconds / unit, log.values) for log in whole], hold=True, window=self.options.window)

    def curves(self) -> None:
        """Each environment against steps and against time, the grid of them all, and the numbers that they show."""
        grid, rows = [], []
        for env_id, name in file_names(self.report.env_ids).items():
            present = {number: e for number, e in enumerate(self.report.experiments) if env_id in e.runs}
            unit, length = time_unit(max(run.log.seconds[-1] for e in present.values() for run in e.runs[env_id]))
            by_steps, by_time, in_grid = [], [], []
            for number, experiment in present.items():
                label = legend_label(experiment, [env_id])
                stepped = Line(number, label, *self.by_steps(experiment, env_id))
                timed = Line(number, label, *self.by_time(experiment, env_id, length))
                by_steps.append(stepped)
                by_time.append(timed)
                in_grid.append(stepped._replace(label=legend_label(experiment, self.report.env_ids)))
                rows += [[env_id, experiment.label, "steps", *point] for point in points_of(stepped)]
                rows += [[env_id, experiment.label, unit, *point] for point in points_of(timed)]
            self.draw(f"{name}-steps", [Panel(env_id, by_steps)], self.options.x_label, self.y_label)
            self.draw(f"{name}-time", [Panel(env_id, by_time)], unit, self.y_label)
            grid.append(Panel(env_id, in_grid))
        if len(grid) > 1:
            self.draw("grid", grid, self.options.x_label, self.y_label)
        write_csv(self.out / "curves.csv", ["environment", "experiment", "unit", "x", "mean", "low", "high"], rows)

    def profiles(self) -> None:
        report = self.report
        strata = [report.normalised(experiment, report.common) for experiment in report.experiments]
        scores = np.concatenate([np.concatenate(own) for own in strata])
        margin = 0.05 * (np.ptp(scores) or 1)
        x = np.linspace(scores.min() - margin, scores.max() + margin, 200)
        lines = [Line(number, e.label, x, profile(strata[number], x)) for number, e in enumerate(report.experiments)]
        self.draw("profiles", [Panel("Performance profiles", lines)], SCORE_NAMES[report.scale], "share of runs above")

    def draw_all(self) -> None:
        for name in ("profiles", "grid"):  # This comparison may have none, and an earlier one's would pass for its own.
            for extension in UNDATED:
                (self.out / f"{name}.{extension}").unlink(missing_ok=True)
        self.curves()
        if self.report.common:
            self.profiles()
        for sweep in sweeps(self.report):
            self.draw(f"sweep-{file_name(sweep.flag)}", sweep.panels, sweep.flag, f"final {self.y_label}", sweep.bars)
        if self.unknown_characters:
            print(f"warning: no font on this machine has {' '.join(sorted(self.unknown_characters))}: install one")


def points_of(line: Line) -> list[list[Any]]:
    """Rows of x, the mean and its interval. What is not drawn is None."""
    columns = [np.full(len(line.x), np.nan) if column is None else column for column in (line.x, *line.y)]
    return [[None if np.isnan(cell) else cell for cell in row] for row in np.transpose(columns).tolist()]
