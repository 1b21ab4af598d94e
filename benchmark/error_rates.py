"""Measure how often the plotter's verdict and intervals are wrong, on simulated scores.

python -m benchmark.error_rates     # some minutes; rewrites benchmark/results/error_rates.csv
"""

import csv
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cleanrl_utils import stats
from cleanrl_utils.report import deciding_statistic
from cleanrl_utils.tables import markdown_table, write_csv

RESULTS = Path(__file__).parent / "results/error_rates.csv"
SEEDS, ENVIRONMENTS = (2, 3, 5, 10, 30), (1, 3, 10)
SCORES = 600_000  # drawn for each experiment in a case, which makes from 2,000 to 300,000 trials
GAP = 5  # in standard deviations, for the power

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
SHAPES: dict[str, Draw] = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "two-peaked": lambda rng, size: rng.normal(size=size) - 20 * (rng.random(size) < 0.3),  # Some seeds collapse.
}


class Rates(NamedTuple):
    """Shares of the trials."""

    false_verdict: float  # two identical experiments are told apart
    false_difference: float  # the same, by the interquartile mean of scores that are not normalised
    false_if_uneven: float  # the first again, if one experiment's scores spread 4 times as widely
    power: float  # a gap of `GAP` is found
    mean_missed: float  # the interval of one experiment's score misses the truth
    iqm_missed: float


def excludes(estimate: stats.Estimate, truth: float) -> float:
    return float(np.mean((estimate.low > truth) | (estimate.high < truth)))


def verdict_interval(ours: np.ndarray, theirs: np.ndarray) -> stats.Estimate:
    """The plotter's, for flat curves, where the scores alone set the scale. Each is [environments, trials, seeds]"""
    both = np.concatenate([ours, theirs], axis=-1)
    low, width = both.min(axis=-1, keepdims=True), np.ptp(both, axis=-1, keepdims=True)
    return stats.difference(deciding_statistic(len(ours)), list((ours - low) / width), list((theirs - low) / width))


def measure(shape: str, environments: int, seeds: int, trials: int) -> Rates:
    rng = np.random.default_rng([environments, seeds])
    ours, theirs = SHAPES[shape](rng, (2, environments, trials, seeds))
    population = SHAPES[shape](rng, (1_000_000,))
    centre = deciding_statistic(environments)([population])
    return Rates(
        false_verdict=excludes(verdict_interval(ours, theirs), 0),
        false_difference=excludes(stats.difference(stats.iqm, list(ours), list(theirs)), 0),
        false_if_uneven=excludes(verdict_interval(4 * (ours - centre), theirs - centre), 0),
        power=float(np.mean(verdict_interval(ours + GAP * population.std(), theirs).low > 0)),
        mean_missed=excludes(stats.estimate(stats.mean, list(ours)), population.mean()),
        iqm_missed=excludes(stats.estimate(stats.iqm, list(ours)), stats.iqm([population])),
    )


def recorded(column: str, *shapes: str) -> str:
    """One of the recorded rates as a table, for all shapes unless some are named."""
    with open(RESULTS, encoding="utf-8") as file:
        rates = {(r["shape"], int(r["environments"]), int(r["seeds"])): float(r[column]) for r in csv.DictReader(file)}
    rows = [
        [shape, environments, *(f"{rates[shape, environments, seeds]:.1%}" for seeds in SEEDS)]
        for shape, environments in product(shapes or SHAPES, ENVIRONMENTS)
    ]
    return markdown_table(["Scores", "Environments", *(f"{seeds} seeds" for seeds in SEEDS)], rows)


def main() -> None:
    rows = []
    for shape, environments, seeds in product(SHAPES, ENVIRONMENTS, SEEDS):
        trials = SCORES // (environments * seeds)
        rates = measure(shape, environments, seeds, trials)
        rows.append([shape, environments, seeds, trials, *(round(rate, 4) for rate in rates)])
        print(*rows[-1], flush=True)
    write_csv(RESULTS, ["shape", "environments", "seeds", "trials", *Rates._fields], rows)


if __name__ == "__main__":
    main()
