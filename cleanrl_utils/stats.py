"""Estimates over seeds, with 95% intervals, after Agarwal et al. 2021 (https://arxiv.org/abs/2108.13264).

A *stratum* is one experiment's scores in one environment, with the seeds on the last axis.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import bootstrap

Strata = Sequence[np.ndarray]


class Estimate(NamedTuple):
    value: Any
    low: Any = None  # None if a stratum has a single seed
    high: Any = None


def estimate(statistic: Callable[[Strata], Any], strata: Strata, resamples: int = 10_000) -> Estimate:
    """The statistic, with the percentile interval from redrawing the seeds within each stratum."""
    if min(stratum.shape[-1] for stratum in strata) < 2:
        return Estimate(statistic(strata))
    result = bootstrap(
        strata,
        lambda *drawn, axis: statistic(drawn),
        n_resamples=resamples,
        batch=500,
        axis=-1,
        method="percentile",
        rng=0,
    )
    return Estimate(statistic(strata), *result.confidence_interval)


def mean(strata: Strata) -> Any:
    return np.mean([stratum.mean(axis=-1) for stratum in strata], axis=0)


def iqm(strata: Strata) -> Any:
    """The mean of the middle half of all scores. Each environment weighs the same, however many seeds it has."""
    scores = np.concatenate(strata, axis=-1)
    weights = np.concatenate([np.full(s.shape[-1], 1 / s.shape[-1] / len(strata)) for s in strata])
    order = np.argsort(scores, axis=-1)
    up_to = np.clip(np.cumsum(weights[order], axis=-1), 0.25, 0.75)
    return 2 * np.sum(np.take_along_axis(scores, order, axis=-1) * np.diff(up_to, prepend=0.25), axis=-1)


def difference(statistic: Callable[[Strata], Any], ours: Strata, theirs: Strata) -> Estimate:
    def gap(both: Strata) -> Any:
        a, b = statistic(both[: len(ours)]), statistic(both[len(ours) :])
        return np.where(np.isclose(a, b, rtol=1e-12, atol=0), 0, a - b)[()]  # Rounding must not decide a tie.

    return estimate(gap, [*ours, *theirs])


def improvement(ours: Strata, theirs: Strata) -> Estimate:
    """The chance that one of our runs beats one of theirs, in a random environment. A tie counts half."""

    def chance(both: Strata) -> Any:
        pairs = zip(both[: len(ours)], both[len(ours) :], strict=True)
        signs = [np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) for x, y in pairs]
        return (1 + np.mean(signs, axis=0)) / 2

    return estimate(chance, [*ours, *theirs])


def profile(strata: Strata, thresholds: np.ndarray) -> Estimate:
    """The share of runs that score above each threshold."""
    return estimate(mean, [1.0 * (stratum > thresholds[:, None]) for stratum in strata], resamples=2000)


def smooth(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One run's points, averaged within each hundredth of its length."""
    bins = np.minimum(100 * x // (x.max() or 1), 99).astype(int)
    counts = np.bincount(bins)
    return np.bincount(bins, x)[counts > 0] / counts[counts > 0], np.bincount(bins, y)[counts > 0] / counts[counts > 0]


def curve(runs: list[tuple[np.ndarray, np.ndarray]], hold: bool = False) -> tuple[np.ndarray, Estimate]:
    """The mean of several runs' (x, y) points, where all have some. With `hold`, each run's end levels extend."""
    smoothed = [smooth(x, y) for x, y in runs]
    starts, ends = [x[0] for x, _ in smoothed], [x[-1] for x, _ in smoothed]
    grid = np.linspace(min(starts), max(ends), 100) if hold else np.linspace(max(starts), max(*starts, min(ends)), 100)
    return grid, estimate(mean, [np.stack([np.interp(grid, x, y) for x, y in smoothed], axis=-1)], resamples=2000)
