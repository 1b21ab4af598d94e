"""Compare experiments, within each environment and across them, and put the result in tables."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils.analysis import scales, stats
from cleanrl_utils.analysis.experiments import Experiment, differences
from cleanrl_utils.analysis.stats import Estimate
from cleanrl_utils.analysis.tables import escape, markdown_table, write_csv
from cleanrl_utils.fairness import objections

NOTHING = Estimate(None)
CSV_HEADER = (
    "environment experiment statistic seeds score low high std "
    "difference difference_low difference_high improvement improvement_low improvement_high"
).split()


class Row(NamedTuple):
    """One experiment's result in one environment, or across them."""

    environment: str
    experiment: str
    statistic: str
    seeds: int  # across environments, the fewest in any
    score: Estimate
    std: float | None
    difference: Estimate  # from the baseline
    improvement: Estimate

    def cells(self) -> list[Any]:
        names = [self.environment, self.experiment, self.statistic]
        return [*names, self.seeds, *self.score, self.std, *self.difference, *self.improvement]


class Scored(NamedTuple):
    environment: str
    experiment: str
    seed: int
    steps: int
    score: float
    folder: str


def number(x: float) -> str:
    if abs(x) >= 100:
        return f"{x:,.1f}"
    return f"{x:.4g}" if abs(x) >= 1 else f"{x:.3g}"


def show(estimate: Estimate) -> str:
    if estimate.value is None:
        return ""
    if estimate.low is None:
        return f"{number(estimate.value)} [no interval: one seed]"
    return f"{number(estimate.value)} [{number(estimate.low)}, {number(estimate.high)}]"


def quantity(tag: str) -> str:
    """`episodic return` for `charts/episodic_return`."""
    return tag.split("/", 1)[-1].replace("_", " ")


def deciding_statistic(environments: int) -> stats.Statistic:
    return stats.mean if environments == 1 else stats.iqm


def is_open(difference: Estimate) -> bool:
    return difference.low is not None and difference.low <= 0 <= difference.high


def verdict(row: Row, baseline: str, unit: str = "score", remarks: Sequence[str] = ()) -> str:
    if row.difference.low is None:
        finding = f"with one seed there is no interval, so {row.experiment} and {baseline} cannot be told apart"
    else:
        claim = "scores higher than" if row.difference.value > 0 else "scores lower than"
        if is_open(row.difference):
            claim = "does not clearly differ from"
        finding = f"{row.experiment} {claim} {baseline}: the difference is {show(row.difference)} in {unit}"
    return "; ".join([finding, *remarks]) + "."


class Report:
    def __init__(self, experiments: list[Experiment], baseline: Experiment, tag: str, last: int, scale: str) -> None:
        self.experiments, self.baseline, self.tag, self.last, self.scale = experiments, baseline, tag, last, scale
        self.env_ids = sorted({env_id for experiment in experiments for env_id in experiment.runs})
        self.common = [env_id for env_id in self.env_ids if all(env_id in e.runs for e in experiments)]
        self.ends = {env_id: scales.scale(scale, env_id, experiments, last) for env_id in baseline.runs}
        self.rivals = [e for e in experiments if e is not baseline and self.shared(e)]
        self.within = [self.row_within(env_id, e) for env_id in self.env_ids for e in experiments if env_id in e.runs]
        self.across = [self.row_across(experiment) for experiment in experiments if self.shared(experiment)]

    def shared(self, experiment: Experiment) -> list[str]:
        """Where it meets the baseline. Pooling just these keeps a stray third experiment out of the verdict."""
        return [env_id for env_id in experiment.runs if env_id in self.baseline.runs]

    def normalised(self, experiment: Experiment, env_ids: list[str]) -> list[np.ndarray]:
        strata = []
        for env_id in env_ids:
            zero, one = self.ends[env_id]
            strata.append((experiment.scores(env_id, self.last) - zero) / (one - zero))
        return strata

    def row_within(self, env_id: str, experiment: Experiment) -> Row:
        ours = experiment.scores(env_id, self.last)
        difference = improvement = NOTHING
        if experiment is not self.baseline and env_id in self.baseline.runs:
            theirs = self.baseline.scores(env_id, self.last)
            difference = stats.difference(stats.mean, [ours], [theirs], len(self.rivals))
            improvement = stats.improvement([ours], [theirs])
        score = stats.estimate(stats.mean, [ours])
        std = ours.std(ddof=1) if len(ours) > 1 else None
        return Row(env_id, experiment.label, "mean", len(ours), score, std, difference, improvement)

    def row_across(self, experiment: Experiment) -> Row:
        shared = self.shared(experiment)
        ours = self.normalised(experiment, shared)
        difference = improvement = NOTHING
        if experiment is not self.baseline:
            theirs = self.normalised(self.baseline, shared)
            difference = stats.difference(stats.iqm, ours, theirs, len(self.rivals))
            improvement = stats.improvement(ours, theirs)
        statistic = f"interquartile mean of {', '.join(shared)}"
        score = stats.estimate(stats.iqm, ours)
        return Row("all", experiment.label, statistic, min(map(len, ours)), score, None, difference, improvement)

    def pooled(self) -> list[Row]:
        """Those of the rows across environments that span more than one."""
        labels = [experiment.label for experiment in self.experiments if len(self.shared(experiment)) > 1]
        return [row for row in self.across if row.experiment in labels]

    def seeds_remark(self, experiment: Experiment) -> str:
        shared = self.shared(experiment)
        ours, theirs = self.normalised(experiment, shared), self.normalised(self.baseline, shared)
        seeds = stats.seeds_needed(deciding_statistic(len(shared)), ours, theirs, len(self.rivals))
        amount = f"about {seeds:,}" if seeds else f"not even {stats.MOST_SEEDS:,}"
        return f"{amount} seeds of each would detect a difference of this size"

    def verdict_on(self, experiment: Experiment) -> str:
        shared = self.shared(experiment)
        if len(shared) == 1:
            rows = [row for row in self.within if row.environment == shared[0]]
            unit = f"mean {quantity(self.tag)}"
        else:
            rows = self.across
            unit = f"the interquartile mean of {scales.UNITS[self.scale]}"
        row = next(row for row in rows if row.experiment == experiment.label)
        if len(self.rivals) > 1:
            unit += f", corrected for {len(self.rivals)} comparisons"
        remarks = [self.seeds_remark(experiment)] if is_open(row.difference) else []
        if reasons := objections(experiment, self.baseline, shared):
            remarks.append(f"the comparison is unfair, because {' and '.join(reasons)}")
        where = ", ".join(shared) if len(shared) <= 3 else f"{len(shared)} environments"
        return f"On {where}: {verdict(row, self.baseline.label, unit, remarks)}"

    def verdicts(self) -> list[str]:
        strangers = [experiment for experiment in self.experiments if not self.shared(experiment)]
        apart = [f"{e.label} has no environment in common with {self.baseline.label}." for e in strangers]
        return apart + [self.verdict_on(experiment) for experiment in self.rivals]

    def summary(self) -> list[str]:
        """The main findings, as plain lines."""
        scores = [f"{row.environment}, {row.experiment}: {show(row.score)}" for row in self.within]
        pooled = [f"Pooled, {row.experiment}: {show(row.score)}" for row in self.pooled()]
        best = [f"Highest in {run.environment}: {shlex.quote(run.folder)}" for run in self.best_runs()]
        return scores + pooled + best + self.verdicts()

    def scored_runs(self) -> list[Scored]:
        return [
            Scored(env_id, experiment.label, run.seed, run.log.last_step, score, str(run.folder))
            for experiment in self.experiments
            for env_id, runs in experiment.runs.items()
            for run, score in zip(runs, experiment.scores(env_id, self.last), strict=True)
        ]

    def best_runs(self) -> list[Scored]:
        worst_first = sorted(self.scored_runs(), key=lambda run: run.score)
        best = {run.environment: run for run in worst_first}
        return [best[env_id] for env_id in self.env_ids]

    def method(self) -> str:
        sentences = [f"A run's score is the mean of its last {self.last} values of {self.tag}."]
        sentences.append("Brackets hold 95% intervals over seeds.")
        if len(self.experiments) > 1:
            sentences.append(f"The baseline is {self.baseline.label}.")
        if len(self.rivals) > 1:
            sentences.append(f"The intervals of differences are corrected for {len(self.rivals)} comparisons.")
        return " ".join(sentences)

    def table(self, header: list[str], rows: list[Row], cells: list[list[Any]]) -> str:
        """The cells of each row, and its comparison with the baseline if there is anything to compare."""
        if self.rivals:
            header = [*header, "Difference", "Chance of improvement"]
            cells = [[*own, show(row.difference), show(row.improvement)] for own, row in zip(cells, rows, strict=True)]
        return markdown_table(header, cells)

    def within_table(self) -> str:
        cells = []
        for row in self.within:
            std = "" if row.std is None else f"{row.std:.4g}"
            cells.append([row.environment, row.experiment, row.seeds, show(row.score), std])
        return self.table(["Environment", "Experiment", "Seeds", "Mean", "Std. dev."], self.within, cells)

    def across_table(self) -> str:
        cells = [[row.experiment, row.statistic, show(row.score)] for row in self.pooled()]
        return self.table(["Experiment", "Statistic", "Score"], self.pooled(), cells)

    def settings_table(self) -> str:
        examples = [experiment.example for experiment in self.experiments]
        cells = [[e.label, ", ".join(differences(e.example, examples)), e.example.folder] for e in self.experiments]
        return markdown_table(["Experiment", "Settings", "One of its runs"], cells)

    def best_table(self) -> str:
        cells = [[run.environment, run.experiment, f"{run.score:.5g}", Path(run.folder)] for run in self.best_runs()]
        return markdown_table(["Environment", "Experiment", "Score", "Run"], cells)

    def markdown(self, notes: list[str]) -> str:
        parts = ["# Results", *map(escape, self.verdicts()), escape(self.method()), self.within_table()]
        if self.pooled():
            pooling = f"Scores are pooled where the baseline has runs too: {scales.MEANINGS[self.scale]}."
            parts += ["## Across environments", escape(pooling), self.across_table()]
        if len(self.experiments) > 1:
            parts += ["## What differs", self.settings_table()]
        parts += ["## Highest scores", self.best_table()]
        if notes:
            parts += ["## Notes", "\n".join(f"- {escape(note)}" for note in notes)]
        return "\n\n".join(parts) + "\n"

    def write(self, out: Path, notes: list[str]) -> None:
        (out / "results.md").write_text(self.markdown(notes), "utf-8", errors="replace")
        write_csv(out / "results.csv", CSV_HEADER, [row.cells() for row in self.within + self.across])
        write_csv(out / "runs.csv", Scored._fields, self.scored_runs())
