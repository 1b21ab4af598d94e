"""Measure how often the plotter's verdict and intervals are wrong, on simulated scores.

python -m benchmark.error_rates     # about a quarter of an hour; rewrites benchmark/results/error_rates.csv
"""

import csv
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cleanrl_utils.analysis import stats
from cleanrl_utils.analysis.comparison import deciding_statistic
from cleanrl_utils.analysis.tables import markdown_table, write_csv

RESULTS = Path(__file__).parent / "results/error_rates.csv"
SEEDS = (2, 3, 5, 10, 30)
ENVIRONMENTS = (1, 3, 10)
MAX_TRIALS = 10_000  # in a case
MAX_SCORES = 600_000  # in a case, which leaves the largest 2,000 trials
RESAMPLES = 200  # a tenth of the plotter's, which can only make the intervals worse
GAP = 5  # in standard deviations, for the power

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
SHAPES: dict[str, Draw] = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "two-peaked": lambda rng, size: rng.normal(size=size) - 20 * (rng.random(size) < 0.3),  # Some seeds collapse.
}


def excludes(estimate: stats.Estimate, truth: float) -> float:
    return float(np.mean((estimate.low > truth) | (estimate.high < truth)))


class Simulation:
    """Many pairs of identical experiments. Each public method gives a share of those trials."""

    def __init__(self, shape: str, environments: int, seeds: int, trials: int, resamples: int = RESAMPLES) -> None:
        rng = np.random.default_rng([environments, seeds])
        self.ours, self.theirs = SHAPES[shape](rng, (2, environments, trials, seeds))
        self.population = SHAPES[shape](rng, (1_000_000,))
        self.statistic = deciding_statistic(environments)
        self.resamples = resamples

    def _verdict(self, ours: np.ndarray) -> stats.Estimate:
        """The plotter's interval for flat curves, where the scores alone set the scale."""
        both = np.concatenate([ours, self.theirs], axis=-1)
        low = both.min(axis=-1, keepdims=True)
        width = np.ptp(both, axis=-1, keepdims=True)
        ours = (ours - low) / width
        theirs = (self.theirs - low) / width
        return stats.difference(self.statistic, list(ours), list(theirs), resamples=self.resamples)

    def false_verdict(self) -> float:
        return excludes(self._verdict(self.ours), 0)

    def false_if_uneven(self) -> float:
        """One experiment's scores spread 4 times as widely."""
        centre = self.statistic([self.population])
        return excludes(self._verdict(centre + 4 * (self.ours - centre)), 0)

    def false_unnormalised(self) -> float:
        return excludes(stats.difference(stats.iqm, list(self.ours), list(self.theirs), resamples=self.resamples), 0)

    def power(self) -> float:
        return float(np.mean(self._verdict(self.ours + GAP * self.population.std()).low > 0))

    def mean_missed(self) -> float:
        return excludes(stats.estimate(stats.mean, list(self.ours)), self.population.mean())

    def iqm_missed(self) -> float:
        return excludes(stats.estimate(stats.iqm, list(self.ours), self.resamples), stats.iqm([self.population]))


def measure(shape: str, environments: int, seeds: int) -> list[list]:
    """The rows of one case."""
    trials = min(MAX_TRIALS, MAX_SCORES // (environments * seeds))
    simulation = Simulation(shape, environments, seeds, trials)
    rates = [simulation.false_verdict, simulation.mean_missed, simulation.iqm_missed]
    if shape == "normal":
        rates += [simulation.false_if_uneven, simulation.false_unnormalised]
    if seeds <= 3:
        rates.append(simulation.power)
    return [[rate.__name__, shape, environments, seeds, trials, round(rate(), 4)] for rate in rates]


def recorded(name: str) -> str:
    """One of the recorded rates, as a table."""
    table: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    with open(RESULTS, encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["name"] == name:
                table[row["shape"], row["environments"]][f"{row['seeds']} seeds"] = f"{float(row['rate']):.1%}"
    header = ["Scores", "Environments", *table["normal", "1"]]
    return markdown_table(header, [[*case, *rates.values()] for case, rates in table.items()])


def main() -> None:
    rows = []
    for case in tqdm(list(product(SHAPES, ENVIRONMENTS, SEEDS)), unit="case"):
        rows += measure(*case)
    write_csv(RESULTS, ["name", "shape", "environments", "seeds", "trials", "rate"], rows)


if __name__ == "__main__":
    main()
