"""Which seeds collapsed, and whether one experiment collapses more often than another. Seeds are on the last axis."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

# Low seeds have collapsed only if they lie below the healthy ones by all of these.
MIN_DEVIATIONS = 3  # Less is the ordinary spread of seeds.
MIN_SHARE_OF_SCORE = 0.25  # Less is noise in a curve that never shows where training began.
MIN_SHARE_OF_RANGE = 0.1  # Less is noise in an experiment that learned nothing.

STD_PER_MAD = 1.4826  # the standard deviation of normal scores, in median absolute deviations

convolve = np.vectorize(np.convolve, signature="(a),(b)->(c)")


class Count(NamedTuple):
    collapsed: Any
    seeds: int


class Collapses(NamedTuple):
    """Those of both experiments, in one environment."""

    ours: Count
    theirs: Count

    @property
    def excess(self) -> Any:
        """Our share of collapsed seeds, less theirs."""
        return self.ours.collapsed / self.ours.seeds - self.theirs.collapsed / self.theirs.seeds


def spread(scores: np.ndarray) -> Any:
    """The standard deviation without NaNs, or its robust estimate if less, so that a stray seed hides no collapse."""
    distances = abs(scores - np.nanmedian(scores, axis=-1, keepdims=True))
    return np.minimum(np.nanstd(scores, axis=-1), STD_PER_MAD * np.nanmedian(distances, axis=-1))


def count_collapses(ours: np.ndarray, theirs: np.ndarray, lowest_level: Any) -> Collapses:
    """A seed has collapsed if it ends less than halfway from the lowest level to a score that both experiments reach.

    That score is the best of the weaker experiment, so that one is not called collapsed just for being outdone.
    The low seeds count only if, on average, they stand apart from its other seeds.
    """
    our_best = ours.max(axis=-1, keepdims=True)
    their_best = theirs.max(axis=-1, keepdims=True)
    scores = np.concatenate([ours, theirs], axis=-1)
    is_ours = np.arange(scores.shape[-1]) < ours.shape[-1]
    is_weaker = np.where(is_ours, our_best <= their_best, their_best <= our_best)
    is_low = scores < (np.expand_dims(lowest_level, -1) + np.minimum(our_best, their_best)) / 2

    healthy = np.where(is_weaker & ~is_low, scores, np.nan)
    healthy_score = np.nanmedian(healthy, axis=-1)
    low_score = scores.sum(axis=-1, where=is_low) / np.maximum(is_low.sum(axis=-1), 1)
    drop = healthy_score - low_score
    stand_apart = (
        (drop > MIN_DEVIATIONS * spread(healthy))
        & (drop > MIN_SHARE_OF_SCORE * abs(healthy_score))
        & (drop > MIN_SHARE_OF_RANGE * (scores.max(axis=-1) - lowest_level))
    )
    collapsed = is_low & np.expand_dims(stand_apart, -1)
    return Collapses(
        ours=Count(collapsed[..., is_ours].sum(axis=-1), ours.shape[-1]),
        theirs=Count(collapsed[..., ~is_ours].sum(axis=-1), theirs.shape[-1]),
    )


def log_choose(n: Any, k: Any) -> Any:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def hypergeometric(collapses: Collapses) -> np.ndarray:
    """The probability that 0, 1, 2, ... of these collapses are ours, if any seed is as likely to collapse."""
    ours, theirs = collapses.ours, collapses.theirs
    total = np.expand_dims(ours.collapsed + theirs.collapsed, -1)
    own = np.arange(ours.seeds + 1)
    log_ways = log_choose(ours.seeds, own) + log_choose(theirs.seeds, total - own)
    return np.exp(log_ways - log_choose(ours.seeds + theirs.seeds, total))


def clear_excess(environments: list[Collapses], alpha: float) -> Any:
    """1 if ours clearly collapse more often, -1 if less often, else 0, by Fisher's exact test over environments."""
    probabilities = np.ones(1)
    for collapses in environments:
        probabilities = convolve(probabilities, hypergeometric(collapses))
    possible = np.arange(probabilities.shape[-1])
    observed = np.expand_dims(sum(collapses.ours.collapsed for collapses in environments), -1)
    so_many = probabilities.sum(axis=-1, where=possible >= observed)
    so_few = probabilities.sum(axis=-1, where=possible <= observed)
    return np.select([so_many < alpha / 2, so_few < alpha / 2], [1, -1], 0)
