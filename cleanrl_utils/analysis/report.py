"""Write a comparison out: results.md, the CSV files, the figures, and a summary on the console."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils.analysis import scales
from cleanrl_utils.analysis.comparison import Comparison, Row
from cleanrl_utils.analysis.experiments import differences
from cleanrl_utils.analysis.figures import FigureArgs, FigureWriter
from cleanrl_utils.analysis.tables import escape, format_estimate, markdown_table, write_csv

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
    folder: str


def csv_cells(row: Row) -> list[Any]:
    names = [row.environment, row.experiment, row.statistic]
    return [*names, row.seeds, *row.score, row.std, *row.difference, *row.improvement]


def run_scores(comparison: Comparison) -> list[RunScore]:
    return [
        RunScore(env_id, experiment.label, run.seed, run.log.last_step, score, str(run.folder))
        for experiment in comparison.experiments
        for env_id, runs in experiment.runs.items()
        for run, score in zip(runs, experiment.scores(env_id, comparison.last), strict=True)
    ]


def best_runs(comparison: Comparison) -> list[RunScore]:
    worst_first = sorted(run_scores(comparison), key=lambda run: run.score)
    best = {run.environment: run for run in worst_first}
    return [best[env_id] for env_id in comparison.env_ids]


def summary(comparison: Comparison) -> list[str]:
    """The main findings, as plain lines."""
    scores = [f"{row.environment}, {row.experiment}: {format_estimate(row.score)}" for row in comparison.within]
    pooled = [f"Pooled, {row.experiment}: {format_estimate(row.score)}" for row in comparison.pooled()]
    best = [f"Highest in {run.environment}: {shlex.quote(run.folder)}" for run in best_runs(comparison)]
    return scores + pooled + best + comparison.verdicts()


def describe_method(comparison: Comparison) -> str:
    sentences = [f"A run's score is the mean of its last {comparison.last} values of {comparison.tag}."]
    sentences.append("Brackets hold 95% intervals over seeds.")
    if len(comparison.experiments) > 1:
        sentences.append(f"The baseline is {comparison.baseline.label}.")
    if len(comparison.compared) > 1:
        sentences.append(f"The intervals of differences are corrected for {len(comparison.compared)} comparisons.")
    if comparison.compared and comparison.pooled():
        sentences.append(
            "A verdict on several environments widens its intervals, so that all its claims hold together."
        )
    return " ".join(sentences)


def score_table(comparison: Comparison, header: list[str], rows: list[Row], cells: list[list[Any]]) -> str:
    """The cells of each row, and its comparison with the baseline if there is anything to compare."""
    if comparison.compared:
        header = [*header, "Difference", "Probability of improvement"]
        cells = [
            [*own, format_estimate(row.difference), format_estimate(row.improvement)]
            for own, row in zip(cells, rows, strict=True)
        ]
    return markdown_table(header, cells)


def within_table(comparison: Comparison) -> str:
    cells = []
    for row in comparison.within:
        std = "" if row.std is None else f"{row.std:.4g}"
        cells.append([row.environment, row.experiment, row.seeds, format_estimate(row.score), std])
    return score_table(
        comparison, ["Environment", "Experiment", "Seeds", "Mean", "Std. dev."], comparison.within, cells
    )


def across_table(comparison: Comparison) -> str:
    rows = comparison.pooled()
    cells = [[row.experiment, row.statistic, format_estimate(row.score)] for row in rows]
    return score_table(comparison, ["Experiment", "Statistic", "Score"], rows, cells)


def settings_table(comparison: Comparison) -> str:
    examples = [experiment.example for experiment in comparison.experiments]
    cells = [[e.label, ", ".join(differences(e.example, examples)), e.example.folder] for e in comparison.experiments]
    return markdown_table(["Experiment", "Settings", "One of its runs"], cells)


def best_table(comparison: Comparison) -> str:
    cells = [[run.environment, run.experiment, f"{run.score:.5g}", Path(run.folder)] for run in best_runs(comparison)]
    return markdown_table(["Environment", "Experiment", "Score", "Run"], cells)


def markdown(comparison: Comparison, notes: list[str]) -> str:
    parts = ["# Results", *map(escape, comparison.verdicts())]
    parts += [escape(describe_method(comparison)), within_table(comparison)]
    if comparison.pooled():
        pooling = f"Scores are pooled where the baseline has runs too: {scales.MEANINGS[comparison.normalisation]}."
        parts += ["## Across environments", escape(pooling), across_table(comparison)]
    if len(comparison.experiments) > 1:
        parts += ["## What differs", settings_table(comparison)]
    parts += ["## Highest scores", best_table(comparison)]
    if notes:
        parts += ["## Notes", "\n".join(f"- {escape(note)}" for note in notes)]
    return "\n\n".join(parts) + "\n"


def write_report(comparison: Comparison, out: Path, notes: list[str], figure_args: FigureArgs) -> None:
    if comparison.common_env_ids != comparison.env_ids:
        where = ", ".join(comparison.common_env_ids) or "nowhere"
        notes = [*notes, f"The profiles pool only where every experiment has runs: {where}"]
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.md").write_text(markdown(comparison, notes), "utf-8", errors="replace")
    write_csv(out / "results.csv", CSV_HEADER, map(csv_cells, comparison.within + comparison.across))
    write_csv(out / "runs.csv", RunScore._fields, run_scores(comparison))
    FigureWriter(comparison, out, figure_args).write_all()
    print(*notes, *summary(comparison), f"The figures and results.md are in {out}", sep="\n")
