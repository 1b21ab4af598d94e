"""Write a comparison out: results.md, the CSV files, the figures, and a summary on the console."""

import shlex
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils.analysis.comparison import UNITS, Comparison, Row
from cleanrl_utils.analysis.drawing import Style
from cleanrl_utils.analysis.figures import write_figures
from cleanrl_utils.analysis.stats import Estimate
from cleanrl_utils.analysis.tables import escape, format_estimate, format_number, markdown_table, write_csv

CSV_HEADER = (
    "environment experiment statistic seeds score low high std "
    "difference difference_low difference_high improvement improvement_low improvement_high"
).split()


class RunScore(NamedTuple):
    environment: str
    experiment: str
    seed: int
    steps: int
    score: float
    folder: Path


def csv_cells(row: Row) -> list[Any]:
    names = [row.environment, row.experiment, row.statistic]
    return [*names, row.seeds, *row.score, row.std, *row.difference, *row.probability_of_improvement]


def as_text(cell: Any) -> Any:
    if isinstance(cell, float):
        return "" if isnan(cell) else format_number(cell)
    return format_estimate(cell) if isinstance(cell, Estimate) else cell


def table(rows: list[Any]) -> str:
    """Of named tuples, without the columns that would be empty."""
    columns = zip(rows[0]._fields, *(map(as_text, row) for row in rows), strict=True)
    filled = {name.replace("_", " ").capitalize(): cells for name, *cells in columns if set(cells) != {""}}
    return markdown_table(list(filled), zip(*filled.values(), strict=True))


def describe_method(comparison: Comparison) -> str:
    text = f"A run's score is the mean of its last {comparison.metric.last} values of {comparison.metric.tag}."
    text += f" Brackets hold 95% intervals over seeds. The baseline is {comparison.baseline.label}."
    if comparison.comparisons > 1:
        text += f" The intervals of differences are corrected for {comparison.comparisons} comparisons."
    return text


def write_report(comparison: Comparison, out: Path, notes: list[str], style: Style) -> None:
    experiments = comparison.experiments
    runs = [
        RunScore(env_id, experiment.label, run.seed, run.log.last_step, score, run.folder)
        for experiment in experiments
        for env_id, own in experiment.runs.items()
        for run, score in zip(own, experiment.scores[env_id], strict=True)
    ]
    best = sorted({run.environment: run for run in sorted(runs, key=lambda run: run.score)}.values())
    pooled = [row for row, shared in zip(comparison.across, comparison.shared.values(), strict=True) if len(shared) > 1]
    verdicts = [comparison.verdict(experiment) for experiment in experiments if experiment is not comparison.baseline]

    out.mkdir(parents=True, exist_ok=True)
    write_figures(comparison, out, style, notes)
    write_csv(out / "results.csv", CSV_HEADER, map(csv_cells, comparison.within + comparison.across))
    write_csv(out / "runs.csv", RunScore._fields, runs)

    parts = ["# Results", *map(escape, [*verdicts, describe_method(comparison)]), table(comparison.within)]
    if pooled:
        pooling = (
            f"Where the baseline has runs too, {UNITS[comparison.normalisation]} are pooled. "
            "A verdict on several environments widens its intervals, so that all its claims hold together."
        )
        parts += ["## Across environments", pooling, table(pooled)]
    if len(experiments) > 1:
        cells = [[e.label, ", ".join(e.differences(experiments)), e.all_runs[0].folder] for e in experiments]
        parts += ["## What differs", markdown_table(["Experiment", "Settings", "One of its runs"], cells)]
    parts += ["## Highest scores", table(best)]
    if notes:
        parts += ["## Notes", "\n".join(f"- {escape(note)}" for note in notes)]
    (out / "results.md").write_text("\n\n".join(parts) + "\n", "utf-8", errors="replace")

    print(
        *notes,
        *(f"{row.environment}, {row.experiment}: {format_estimate(row.score)}" for row in comparison.within),
        *(f"Pooled, {row.experiment}: {format_estimate(row.score)}" for row in pooled),
        *(f"Highest in {run.environment}: {shlex.quote(str(run.folder))}" for run in best),
        *verdicts,
        f"The figures and results.md are in {out}",
        sep="\n",
    )
