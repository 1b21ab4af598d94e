"""Compare experiments with a baseline, within each environment and across them, and give a verdict on each."""

import re
from collections.abc import Iterator
from itertools import chain
from math import isclose, nan
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from cleanrl_utils.analysis import stats
from cleanrl_utils.analysis.experiments import Metric, RunSet
from cleanrl_utils.analysis.runs import Run, nearly_reaches
from cleanrl_utils.analysis.sentence import MAX_NAMED, Names, verdict_clauses
from cleanrl_utils.analysis.stats import Estimate, Scale, Statistic, Strata
from cleanrl_utils.analysis.tables import counted, format_range
from cleanrl_utils.analysis.verdict import Scores
from cleanrl_utils.harness.storage.catalogue import is_dataset
from cleanrl_utils.harness.system.errors import UserError, require

Normalisation = Literal["range", "human", "none"]
HEAD_STARTS = {  # by the setting that shows it
    "init_from": "began from a trained agent",
    "teacher": "had a teacher",
    "extended": "had its budget changed in mid-run",
}
UNITS = {
    "range": "normalised scores (0 is an environment's {})",
    "human": "human-normalised scores (0 is random play, 1 human play)",
    "none": "raw scores",
}


class Row(NamedTuple):
    """One experiment's result in one environment, or across them."""

    environment: str
    experiment: str
    statistic: str
    seeds: int  # across environments, the fewest in any
    score: Estimate
    std: float
    difference: Estimate = Estimate()  # from the baseline
    probability_of_improvement: Estimate = Estimate()  # that one of its runs beats one of the baseline's


def atari_scale(env_id: str) -> Scale:
    game = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", env_id)
    for name, random, human in np.genfromtxt(Path(__file__).with_name("atari_scores.csv"), str, delimiter=","):
        if name == game:
            return Scale(float(random), float(human) - float(random))
    raise UserError(f"--normalise human knows the 57 usual Atari games, and {env_id} is none of them")


def worst_level(env_id: str, experiments: list[RunSet], sign: int) -> float:
    return sign * min(min(sign * e.levels(env_id)) for e in experiments)


def scale(kind: Normalisation, env_id: str, experiments: list[RunSet], sign: int) -> Scale:
    """If lower is better, it is so on this scale too."""
    if kind == "none":
        return Scale(0, 1)
    if kind == "human":
        return atari_scale(env_id)
    present = [experiment for experiment in experiments if env_id in experiment.runs]
    best = sign * max(max(sign * e.scores[env_id]) for e in present)
    low, high = sorted([worst_level(env_id, present, sign), best])
    return Scale(low, 1 if isclose(low, high) else high - low)


def steps_taken(run: Run) -> int:
    """A run that used up its budget counts as that, however its script rounded it to whole batches."""
    if run.stopped_early:
        return run.steps
    return int(run.settings.get("total_timesteps", run.log.last_step)) if run.finished else run.log.last_step


def has_data(experiment: RunSet) -> bool:
    return any(map(is_dataset, experiment.all_runs[0].inputs))


def unfairness(ours: RunSet, theirs: RunSet, env_ids: list[str]) -> Iterator[str]:
    """The reasons why a comparison of the two is unfair."""
    for env_id in env_ids:
        steps = [list(map(steps_taken, side.runs[env_id])) for side in (ours, theirs)]
        if not nearly_reaches(min(chain(*steps)), max(chain(*steps))):
            yield f"their budgets or steps taken differ ({' and '.join(map(format_range, steps))} steps)"
            break
    for side, other in [(ours, theirs), (theirs, ours)]:
        for name, what in HEAD_STARTS.items():
            if side.settings.get(name) and not other.settings.get(name):
                yield f"only {side.label} {what}"
        if has_data(side) and not has_data(other):
            yield f"only {side.label} had prior data"
        if side.left_out:
            yield f"it leaves out {counted(side.left_out, 'run')} of {side.label}"


def counterparts(experiments: list[RunSet], baselines: list[RunSet]) -> dict[RunSet, RunSet]:
    """Each experiment's baseline. Of several, as in a sweep, it is the one with its values of what they differ in."""
    found = {e: b for b in baselines for e in experiments if not {*b.differences(baselines)} & {*b.differences([e])}}
    labels = "".join(f"\n  {b.label}" for b in baselines)
    fault = f"no other experiment has the settings of any of these baselines, so name just one:{labels}"
    require(len(baselines) == 1 or len(found) > len(baselines), fault)
    return found


class Comparison:
    def __init__(
        self, experiments: list[RunSet], baselines: list[RunSet], metric: Metric, normalisation: Normalisation = "range"
    ) -> None:
        self.experiments = experiments
        self.baselines = baselines
        self.against = counterparts(experiments, baselines)
        self.metric = metric
        self.normalisation = normalisation
        self.quantity = metric.tag.split("/", 1)[-1].replace("_", " ")  # "episodic return" for charts/episodic_return
        ends = "lowest level, 1 its best run" if metric.sign > 0 else "best run, 1 its highest level"
        self.unit = UNITS[normalisation].format(ends)
        self.env_ids = sorted({env_id for experiment in experiments for env_id in experiment.runs})
        self.scales = {
            env_id: scale(normalisation, env_id, experiments, metric.sign) for b in baselines for env_id in b.runs
        }
        # To pool only where the baseline has runs too keeps a third experiment out of a verdict.
        self.shared = {e: shared for e, b in self.against.items() if (shared := sorted(e.runs.keys() & b.runs))}
        self.comparisons = len(self.shared) - len(baselines)
        self.alpha = stats.ALPHA / max(self.comparisons, 1)  # Bonferroni's correction
        self.within = [self.row_within(env_id, e) for env_id in self.env_ids for e in experiments if env_id in e.runs]
        self.across = [self.row_across(e, shared) for e, shared in self.shared.items() if len(shared) > 1]

    def normalised(self, experiment: RunSet, env_ids: list[str]) -> list[np.ndarray]:
        return [self.scales[env_id].normalise(experiment.scores[env_id]) for env_id in env_ids]

    def row_within(self, env_id: str, experiment: RunSet) -> Row:
        ours = experiment.scores[env_id]
        std = ours.std(ddof=1) if len(ours) > 1 else nan
        row = Row(env_id, experiment.label, "mean", len(ours), stats.estimate(stats.mean, [ours]), std)
        if experiment in self.baselines or env_id not in self.shared.get(experiment, []):
            return row
        return self.with_difference(row, stats.mean, [ours], [self.against[experiment].scores[env_id]])

    def row_across(self, experiment: RunSet, shared: list[str]) -> Row:
        ours = self.normalised(experiment, shared)
        statistic = f"interquartile mean of {', '.join(shared)}"
        row = Row("all", experiment.label, statistic, min(map(len, ours)), stats.estimate(stats.iqm, ours), nan)
        if experiment in self.baselines:
            return row
        return self.with_difference(row, stats.iqm, ours, self.normalised(self.against[experiment], shared))

    def with_difference(self, row: Row, statistic: Statistic, ours: Strata, theirs: Strata) -> Row:
        difference = stats.difference(statistic, ours, theirs, self.alpha)
        improvement = stats.improvement(ours, theirs, self.metric.sign)
        return row._replace(difference=difference, probability_of_improvement=improvement)

    def verdict(self, experiment: RunSet) -> str:
        if not (baseline := self.against.get(experiment)):
            return f"{experiment.label} has no baseline with its settings."
        if not (shared := self.shared.get(experiment)):
            return f"{experiment.label} has no environment in common with {baseline.label}."
        tag, _, sign = self.metric
        fresh = [run for run in experiment.all_runs + baseline.all_runs if not run.settings.get("init_from")]
        environments = {
            env_id: Scores(
                ours=experiment.scores[env_id],
                theirs=baseline.scores[env_id],
                worst_level=worst_level(env_id, [experiment, baseline], sign),
                scale=self.scales[env_id],
                sign=sign,
                shows_untrained=any(run.log.first_level or not tag.startswith("eval/") for run in fresh),
            )
            for env_id in shared
        }
        unit = own_unit = f"mean {self.quantity}"
        if len(shared) > 1:
            unit = f"the interquartile mean of {self.unit}"
        if self.comparisons > 1:
            unit += f", corrected for {self.comparisons} comparisons"
        clauses = verdict_clauses(
            environments, self.alpha, Names(experiment.label, baseline.label, unit, own_unit, sign)
        )
        if reasons := " and ".join(unfairness(experiment, baseline, shared)):
            clauses.append(f"the comparison is unfair, because {reasons}")
        where = ", ".join(shared) if len(shared) <= MAX_NAMED else f"{len(shared)} environments"
        return f"On {where}: {'; '.join(clauses)}."
