"""Compare experiments with a baseline, within each environment and across them, and give a verdict on each."""

from typing import NamedTuple

import numpy as np

from cleanrl_utils.analysis import scales, stats
from cleanrl_utils.analysis.experiments import Experiment
from cleanrl_utils.analysis.runs import Run, nearly_reaches
from cleanrl_utils.analysis.sentence import MAX_NAMED, Names, verdict_clauses
from cleanrl_utils.analysis.stats import Estimate
from cleanrl_utils.analysis.tables import counted
from cleanrl_utils.analysis.verdict import Scores, judge, seeds_needed

NO_ESTIMATE = Estimate(None)


class Row(NamedTuple):
    """One experiment's result in one environment, or across them."""

    environment: str
    experiment: str
    statistic: str
    seeds: int  # across environments, the fewest in any
    score: Estimate
    std: float | None
    difference: Estimate  # from the baseline
    improvement: Estimate  # the probability that one of its runs beats one of the baseline's


def quantity(tag: str) -> str:
    """`episodic return` for `charts/episodic_return`."""
    return tag.split("/", 1)[-1].replace("_", " ")


def steps_taken(run: Run) -> int:
    """A run that used up its budget counts as that, however its script rounded it to whole batches."""
    if run.stopped_at is not None:
        return run.stopped_at
    if run.finished and run.settings.get("total_timesteps"):
        return int(float(run.settings["total_timesteps"]))
    return run.log.last_step


def step_range(runs: list[Run]) -> str:
    low = min(map(steps_taken, runs))
    high = max(map(steps_taken, runs))
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def unfairness(ours: Experiment, theirs: Experiment, env_ids: list[str]) -> list[str]:
    """The reasons why a comparison of the two is unfair, each as a clause of the verdict."""
    reasons = []
    for env_id in env_ids:
        runs = ours.runs[env_id] + theirs.runs[env_id]
        if not nearly_reaches(min(map(steps_taken, runs)), max(map(steps_taken, runs))):
            what = "the steps that they took" if any(run.stopped_at is not None for run in runs) else "their budgets"
            reasons.append(
                f"{what} differ ({step_range(ours.runs[env_id])} and {step_range(theirs.runs[env_id])} steps)"
            )
            break
    for side, other in [(ours, theirs), (theirs, ours)]:
        if side.example.settings.get("init_from") and not other.example.settings.get("init_from"):
            reasons.append(f"only {side.label} began from a trained agent")
        if side.example.settings.get("extended") not in (None, other.example.settings.get("extended")):
            reasons.append(f"the budget of {side.label} was raised in mid-run")
        if count := side.count_left_out([*ours.runs, *theirs.runs]):
            reasons.append(f"it leaves out {counted(count, 'run')} of {side.label}")
    return reasons


class Comparison:
    """A run's score is the mean of its `last` values of `tag`."""

    def __init__(
        self,
        experiments: list[Experiment],
        baseline: Experiment,
        tag: str,
        last: int,
        normalisation: scales.Normalisation,
    ) -> None:
        self.experiments = experiments
        self.baseline = baseline
        self.tag = tag
        self.last = last
        self.normalisation = normalisation
        self.env_ids = sorted({env_id for experiment in experiments for env_id in experiment.runs})
        self.common_env_ids = [env_id for env_id in self.env_ids if all(env_id in e.runs for e in experiments)]
        self.scales = {env_id: scales.scale(normalisation, env_id, experiments, last) for env_id in baseline.runs}
        self.compared = [e for e in experiments if e is not baseline and self.shared_env_ids(e)]
        self.alpha = stats.ALPHA / max(len(self.compared), 1)  # Bonferroni's correction
        self.within = [self.row_within(env_id, e) for env_id in self.env_ids for e in experiments if env_id in e.runs]
        self.across = [self.row_across(experiment) for experiment in experiments if self.shared_env_ids(experiment)]

    def shared_env_ids(self, experiment: Experiment) -> list[str]:
        """Those in which the baseline has runs too. Pooling just these keeps a third experiment out of the verdict."""
        return [env_id for env_id in experiment.runs if env_id in self.baseline.runs]

    def normalised(self, experiment: Experiment, env_ids: list[str]) -> list[np.ndarray]:
        return [self.scales[env_id].normalise(experiment.scores(env_id, self.last)) for env_id in env_ids]

    def row_within(self, env_id: str, experiment: Experiment) -> Row:
        ours = experiment.scores(env_id, self.last)
        difference = improvement = NO_ESTIMATE
        if experiment is not self.baseline and env_id in self.baseline.runs:
            theirs = self.baseline.scores(env_id, self.last)
            difference = stats.difference(stats.mean, [ours], [theirs], self.alpha)
            improvement = stats.improvement([ours], [theirs])
        score = stats.estimate(stats.mean, [ours])
        std = ours.std(ddof=1) if len(ours) > 1 else None
        return Row(env_id, experiment.label, "mean", len(ours), score, std, difference, improvement)

    def row_across(self, experiment: Experiment) -> Row:
        shared = self.shared_env_ids(experiment)
        ours = self.normalised(experiment, shared)
        difference = improvement = NO_ESTIMATE
        if experiment is not self.baseline:
            theirs = self.normalised(self.baseline, shared)
            difference = stats.difference(stats.iqm, ours, theirs, self.alpha)
            improvement = stats.improvement(ours, theirs)
        statistic = f"interquartile mean of {', '.join(shared)}"
        score = stats.estimate(stats.iqm, ours)
        return Row("all", experiment.label, statistic, min(map(len, ours)), score, None, difference, improvement)

    def pooled(self) -> list[Row]:
        """Those of the rows across environments that span more than one."""
        labels = [experiment.label for experiment in self.experiments if len(self.shared_env_ids(experiment)) > 1]
        return [row for row in self.across if row.experiment in labels]

    def scores(self, experiment: Experiment, env_id: str) -> Scores:
        return Scores(
            ours=experiment.scores(env_id, self.last),
            theirs=self.baseline.scores(env_id, self.last),
            lowest_level=scales.scale("range", env_id, [experiment, self.baseline], self.last).zero,
            scale=self.scales[env_id],
        )

    def names(self, experiment: Experiment) -> Names:
        unit = own_unit = f"mean {quantity(self.tag)}"
        if len(self.shared_env_ids(experiment)) > 1:
            unit = f"the interquartile mean of {scales.UNITS[self.normalisation]}"
        if len(self.compared) > 1:
            unit += f", corrected for {len(self.compared)} comparisons"
        return Names(experiment.label, self.baseline.label, unit, own_unit)

    def verdict(self, experiment: Experiment) -> str:
        shared = self.shared_env_ids(experiment)
        environments = {env_id: self.scores(experiment, env_id) for env_id in shared}
        verdict = judge(environments, self.alpha)
        clauses = verdict_clauses(verdict, self.names(experiment), seeds_needed(environments, self.alpha))
        if reasons := unfairness(experiment, self.baseline, shared):
            clauses.append(f"the comparison is unfair, because {' and '.join(reasons)}")
        where = ", ".join(shared) if len(shared) <= MAX_NAMED else f"{len(shared)} environments"
        return f"On {where}: {'; '.join(clauses)}."

    def verdicts(self) -> list[str]:
        unrelated = [experiment for experiment in self.experiments if not self.shared_env_ids(experiment)]
        sentences = [f"{e.label} has no environment in common with {self.baseline.label}." for e in unrelated]
        return sentences + [self.verdict(experiment) for experiment in self.compared]
