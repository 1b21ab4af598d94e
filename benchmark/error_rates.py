"""Measure how often the plotter's verdict and intervals are wrong, on simulated scores.

python -m benchmark.error_rates     # about half an hour; rewrites benchmark/results/error_rates.csv
"""

import csv
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cleanrl_utils.analysis import stats
from cleanrl_utils.analysis.tables import markdown_table, write_csv
from cleanrl_utils.analysis.verdict import Scores, Verdict, excludes_zero, judge, judge_collapses

RESULTS = Path(__file__).parent / "results/error_rates.csv"
SEEDS = (2, 3, 5, 10, 30)
ENVIRONMENTS = (1, 3, 10)
MAX_TRIALS = 10_000  # in a case
MAX_SCORES = 600_000  # in a case, which leaves the largest 2,000 trials
RESAMPLES = 200  # a tenth of the plotter's, which can only make the intervals worse
GAP = 5  # in standard deviations, for the power
COLLAPSE = 20  # in standard deviations, how far a collapsed seed falls

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
SHAPES: dict[str, Draw] = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "two-peaked": lambda rng, size: rng.normal(size=size) - COLLAPSE * (rng.random(size) < 0.3),
    "half-collapsed": lambda rng, size: rng.normal(size=size) - COLLAPSE * (rng.random(size) < 0.5),
}


def claims_other_scores(verdict: Verdict) -> np.ndarray:
    own = [excludes_zero(own.difference) for own in verdict.own_differences.values() if own.enough_seeds]
    return np.any([excludes_zero(verdict.difference), *own], axis=0)


def excludes(estimate: stats.Estimate, truth: float) -> float:
    return float(np.mean((estimate.low > truth) | (estimate.high < truth)))


class Simulation:
    """Many pairs of identical experiments. Each public method gives a share of those trials."""

    def __init__(self, shape: str, environments: int, seeds: int, trials: int, resamples: int = RESAMPLES) -> None:
        rng = np.random.default_rng([environments, seeds])
        self.ours, self.theirs = SHAPES[shape](rng, (2, environments, trials, seeds))
        self.population = SHAPES[shape](rng, (1_000_000,))
        self.statistic = stats.mean if environments == 1 else stats.iqm
        self.resamples = resamples

    def _verdict(self, ours: np.ndarray) -> Verdict:
        """The plotter's verdict for flat curves, where the scores alone set the scale."""
        environments = {}
        for number, (own, theirs) in enumerate(zip(ours, self.theirs, strict=True)):
            both = np.concatenate([own, theirs], axis=-1)
            scale = stats.Scale(both.min(axis=-1, keepdims=True), np.ptp(both, axis=-1, keepdims=True))
            environments[str(number)] = Scores(own, theirs, both.min(axis=-1), scale)
        return judge(environments, resamples=self.resamples)

    def _any_claim(self, ours: np.ndarray) -> float:
        """The share of trials with a claim: overall, in one environment, or in collapsed seeds."""
        verdict = self._verdict(ours)
        claims = claims_other_scores(verdict)
        for trial in np.flatnonzero(~claims):
            environments = {
                str(number): Scores(own, theirs, min(*own, *theirs), stats.Scale(0, 1))
                for number, (own, theirs) in enumerate(zip(ours[:, trial], self.theirs[:, trial], strict=True))
            }
            difference = stats.Estimate(*(x[trial] for x in verdict.difference))
            _, claims[trial] = judge_collapses(environments, difference, stats.ALPHA)
        return float(np.mean(claims))

    def false_verdict(self) -> float:
        """Any part of the sentence claims a difference."""
        return self._any_claim(self.ours)

    def false_if_uneven(self) -> float:
        """One experiment's scores spread 4 times as widely. So it truly has more low seeds, and only scores count."""
        centre = self.statistic([self.population])
        return float(np.mean(claims_other_scores(self._verdict(centre + 4 * (self.ours - centre)))))

    def false_if_fewer(self) -> float:
        """One experiment has a third of the other's seeds."""
        seeds = self.ours.shape[-1] // 3
        return self._any_claim(self.ours[..., :seeds])

    def false_unnormalised(self) -> float:
        return excludes(stats.difference(stats.iqm, list(self.ours), list(self.theirs), resamples=self.resamples), 0)

    def power(self) -> float:
        return float(np.mean(self._verdict(self.ours + GAP * self.population.std()).difference.low > 0))

    def power_in_one(self) -> float:
        """The gap is in the first of several environments alone, and the verdict must name that."""
        ours = self.ours.copy()
        ours[0] += GAP * self.population.std()
        own = self._verdict(ours).own_differences["0"]
        return float(np.mean(own.enough_seeds & (own.difference.low > 0)))

    def mean_missed(self) -> float:
        return excludes(stats.estimate(stats.mean, list(self.ours)), self.population.mean())

    def iqm_missed(self) -> float:
        return excludes(stats.estimate(stats.iqm, list(self.ours), self.resamples), stats.iqm([self.population]))


def rates_to_measure(simulation: Simulation, shape: str, environments: int, seeds: int) -> list[Callable[[], float]]:
    rates = [simulation.false_verdict]
    if seeds == 10:
        rates.append(simulation.false_if_fewer)
    if shape == "half-collapsed":  # It is there as the verdict's hardest case.
        return rates
    rates += [simulation.mean_missed, simulation.iqm_missed]
    if shape == "normal":
        rates += [simulation.false_if_uneven, simulation.false_unnormalised]
    if shape == "normal" and environments > 1 and seeds <= 10:
        rates.append(simulation.power_in_one)
    if seeds <= 3:
        rates.append(simulation.power)
    return rates


def measure(shape: str, environments: int, seeds: int) -> list[list]:
    """The rows of one case."""
    trials = min(MAX_TRIALS, MAX_SCORES // (environments * seeds))
    simulation = Simulation(shape, environments, seeds, trials)
    rates = rates_to_measure(simulation, shape, environments, seeds)
    return [[rate.__name__, shape, environments, seeds, trials, round(rate(), 4)] for rate in rates]


def recorded(name: str) -> str:
    """One of the recorded rates, as a table."""
    table: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    with open(RESULTS, encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["name"] == name:
                table[row["shape"], row["environments"]][f"{row['seeds']} seeds"] = f"{float(row['rate']):.1%}"
    header = ["Scores", "Environments", *next(iter(table.values()))]
    return markdown_table(header, [[*case, *rates.values()] for case, rates in table.items()])


def main() -> None:
    rows = []
    for case in tqdm(list(product(SHAPES, ENVIRONMENTS, SEEDS)), unit="case"):
        rows += measure(*case)
    write_csv(RESULTS, ["name", "shape", "environments", "seeds", "trials", "rate"], rows)


if __name__ == "__main__":
    main()
