"""Compare experiments, within each environment and across them, and put the result in tables."""

import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cleanrl_utils import scales, stats
from cleanrl_utils.experiments import Experiment, differences
from cleanrl_utils.stats import Estimate
from cleanrl_utils.tables import escape, markdown_table, write_csv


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


class Scored(NamedTuple):
    environment: str
    experiment: str
    seed: int
    steps: int
    score: float
    folder: str


def show(estimate: Estimate) -> str:
    def number(x: float) -> str:
        return f"{x:,.1f}" if abs(x) >= 100 else f"{x:.4g}" if abs(x) >= 1 else f"{x:.3g}"

    if estimate.value is None:
        return ""
    interval = "no interval: one seed" if estimate.low is None else f"{number(estimate.low)}, {number(estimate.high)}"
    return f"{number(estimate.value)} [{interval}]"


def verdict(row: Row, baseline: str) -> str:
    if row.difference.low is None:
        return f"with one seed there is no interval, so {row.experiment} and {baseline} cannot be told apart."
    side = "higher than" if row.difference.low > 0 else "lower than" if row.difference.high < 0 else None
    claim = f"scores {side}" if side else "does not clearly differ from"
    return f"{row.experiment} {claim} {baseline}: the difference is {show(row.difference)}."


class Report:
    def __init__(self, experiments: list[Experiment], baseline: Experiment, tag: str, last: int, scale: str) -> None:
        self.experiments, self.baseline, self.tag, self.last, self.scale = experiments, baseline, tag, last, scale
        self.env_ids = sorted({env_id for experiment in experiments for env_id in experiment.runs})
        self.common = [env_id for env_id in self.env_ids if all(env_id in e.runs for e in experiments)]
        self.ends = {env_id: scales.scale(scale, env_id, experiments, last) for env_id in baseline.runs}
        self.within = [self.row_within(env_id, e) for env_id in self.env_ids for e in experiments if env_id in e.runs]
        self.across = [self.row_across(experiment) for experiment in experiments if self.shared(experiment)]

    def shared(self, experiment: Experiment) -> list[str]:
        """Where it meets the baseline. Pooling just these keeps a stray third experiment out of the verdict."""
        return [env_id for env_id in experiment.runs if env_id in self.baseline.runs]

    def normalised(self, experiment: Experiment, env_ids: list[str]) -> list[np.ndarray]:
        ends = [(env_id, *self.ends[env_id]) for env_id in env_ids]
        return [(experiment.scores(env_id, self.last) - zero) / (one - zero) for env_id, zero, one in ends]

    def row_within(self, env_id: str, experiment: Experiment) -> Row:
        ours, versus = experiment.scores(env_id, self.last), (Estimate(None), Estimate(None))
        if experiment is not self.baseline and env_id in self.baseline.runs:
            theirs = self.baseline.scores(env_id, self.last)
            versus = stats.difference(stats.mean, [ours], [theirs]), stats.improvement([ours], [theirs])
        std = ours.std(ddof=1) if len(ours) > 1 else None
        return Row(env_id, experiment.label, "mean", len(ours), stats.estimate(stats.mean, [ours]), std, *versus)

    def row_across(self, experiment: Experiment) -> Row:
        ours, theirs = (self.normalised(e, self.shared(experiment)) for e in (experiment, self.baseline))
        versus = Estimate(None), Estimate(None)
        if experiment is not self.baseline:
            versus = stats.difference(stats.iqm, ours, theirs), stats.improvement(ours, theirs)
        score, pooled = stats.estimate(stats.iqm, ours), ", ".join(self.shared(experiment))
        return Row(
            "all", experiment.label, f"interquartile mean of {pooled}", min(map(len, ours)), score, None, *versus
        )

    def verdicts(self) -> list[str]:
        found, rows = [], {row.experiment: row for row in self.across}
        for experiment in self.experiments:
            if not (shared := self.shared(experiment)):
                found.append(f"{experiment.label} has no environment in common with {self.baseline.label}.")
            elif experiment is not self.baseline:
                where = ", ".join(shared) if len(shared) <= 3 else f"{len(shared)} environments"
                found.append(f"On {where}: {verdict(rows[experiment.label], self.baseline.label)}")
        if any(1 < row.seeds < 10 for row in self.within):
            found.append("With fewer than 10 seeds, bootstrap intervals are too narrow: take a close call as open.")
        return found

    def summary(self) -> list[str]:
        """The main findings, as plain lines."""
        scores = [f"{row.environment}, {row.experiment}: {show(row.score)}" for row in self.within]
        best = [f"Highest in {run.environment}: {shlex.quote(run.folder)}" for run in self.best_runs()]
        return scores + best + self.verdicts()

    def scored_runs(self) -> list[Scored]:
        return [
            Scored(env_id, experiment.label, run.seed, run.log.last_step, score, str(run.folder))
            for experiment in self.experiments
            for env_id, runs in experiment.runs.items()
            for run, score in zip(runs, experiment.scores(env_id, self.last), strict=True)
        ]

    def best_runs(self) -> list[Scored]:
        return sorted({run.environment: run for run in sorted(self.scored_runs(), key=lambda run: run.score)}.values())

    def markdown(self, notes: list[str]) -> str:
        versus = ["Difference", "Chance of improvement"] if len(self.experiments) > 1 else []

        def compared(row: Row) -> list[str]:
            return [show(row.difference), show(row.improvement)][: len(versus)]

        method = f"A run's score is the mean of its last {self.last} values of {self.tag}."
        method += " Brackets hold 95% bootstrap intervals over seeds."
        parts = ["# Results", escape(method + f" The baseline is {self.baseline.label}." * bool(versus))]
        rows = [
            [r.environment, r.experiment, r.seeds, show(r.score), "" if r.std is None else f"{r.std:.4g}", *compared(r)]
            for r in self.within
        ]
        parts += [markdown_table(["Environment", "Experiment", "Seeds", "Mean", "Std. dev.", *versus], rows)]
        parts += ["## Across environments"]
        parts += [escape(f"Scores are pooled where the baseline has runs too: {scales.MEANINGS[self.scale]}.")]
        rows = [[row.experiment, row.statistic, show(row.score), *compared(row)] for row in self.across]
        parts += [markdown_table(["Experiment", "Statistic", "Score", *versus], rows)]
        parts += map(escape, self.verdicts())
        if versus:
            examples = [experiment.example for experiment in self.experiments]
            rows = [[e.label, ", ".join(differences(e.example, examples)), e.example.folder] for e in self.experiments]
            parts += ["## What differs", markdown_table(["Experiment", "Settings", "One of its runs"], rows)]
        rows = [[run.environment, run.experiment, f"{run.score:.5g}", Path(run.folder)] for run in self.best_runs()]
        parts += ["## Highest scores", markdown_table(["Environment", "Experiment", "Score", "Run"], rows)]
        if notes:
            parts += ["## Notes", "\n".join(f"- {escape(note)}" for note in notes)]
        return "\n\n".join(parts) + "\n"

    def write(self, out: Path, notes: list[str]) -> None:
        (out / "results.md").write_text(self.markdown(notes), "utf-8", errors="replace")
        header = "environment experiment statistic seeds score low high std".split()
        header += [name + end for name in ("difference", "improvement") for end in ("", "_low", "_high")]
        rows = [[*row[:4], *row.score, row.std, *row.difference, *row.improvement] for row in self.within + self.across]
        write_csv(out / "results.csv", header, rows)
        write_csv(out / "runs.csv", Scored._fields, self.scored_runs())
