"""The tests behind a verdict, which share one error rate. `benchmark/error_rates.py` measures it."""

from collections.abc import Iterable
from math import comb
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils.analysis import stats
from cleanrl_utils.analysis.stats import Estimate, Scale, Statistic, Strata, seed_counts

# With several environments, each kind of claim gets a share of the error rate. The shares add up to 1.
POOLED_SHARE = 0.6
ENVIRONMENTS_SHARE = 0.3
COLLAPSE_SHARE = 0.1

# Low seeds have collapsed only if they lie below the healthy ones by all of these.
MIN_DEVIATIONS = 3  # Less is the ordinary spread of seeds.
MIN_SHARE_OF_SCORE = 0.25  # Less is noise in a flat curve.
MIN_SHARE_OF_RANGE = 0.1  # Less is noise in an experiment that learned nothing.

STD_PER_MAD = 1.4826  # the standard deviation of normal scores, in median absolute deviations


class Scores(NamedTuple):
    """The final scores of an experiment and of the baseline, in one environment."""

    ours: np.ndarray
    theirs: np.ndarray
    worst_level: Any  # of any of their curves
    scale: Scale  # on which they are pooled with other environments
    sign: int = 1  # -1 if lower is better
    shows_untrained: bool = True  # whether any of those curves begins with an untrained agent


class Collapses(NamedTuple):
    """Whether each seed of both experiments collapsed."""

    ours: np.ndarray
    theirs: np.ndarray


class OwnDifference(NamedTuple):
    """The difference of the means in one of several environments."""

    difference: Estimate
    enough_seeds: bool  # for its interval to hold if scores have two peaks


class Verdict(NamedTuple):
    difference: Estimate  # of the means in one environment, or pooled over several
    own_differences: dict[str, OwnDifference]


def find_collapses(scores: Scores) -> Collapses:
    """A seed has collapsed if it ends less than halfway from the worst level to a score that both experiments reach.

    That score is the best of the weaker experiment, so that one is not called collapsed just for being outdone.
    The low seeds count only if, on average, they stand apart from its other seeds.
    """
    sides = scores.sign * scores.ours, scores.sign * scores.theirs
    worst_level = scores.sign * scores.worst_level
    reached = min(map(max, sides))
    limit = (worst_level + reached) / 2
    if not scores.shows_untrained:  # The worst level may then be a good one, so a seed must also be twice as bad.
        limit = min(limit, reached / 2, reached * 2)

    both = np.hstack(sides)
    low = both[both < limit]
    healthy = np.hstack([side[side >= limit] for side in sides if max(side) == reached])
    typical = median(healthy)
    # The robust estimate keeps a stray seed from hiding a collapse.
    spread = min(healthy.std(), STD_PER_MAD * median(abs(healthy - typical)))
    margin = max(
        MIN_DEVIATIONS * spread,
        MIN_SHARE_OF_SCORE * abs(typical),
        MIN_SHARE_OF_RANGE * (max(both) - worst_level),
    )
    stand_apart = low.size > 0 and typical - fmean(low) > margin
    return Collapses(*(stand_apart & (side < limit) for side in sides))


def clear_excess(environments: Iterable[Collapses], alpha: float) -> int:
    """1 if ours clearly collapse more often, -1 if less often, else 0, by Fisher's exact test over environments."""
    probabilities = np.ones(1)  # that 0, 1, 2, ... of the collapses are ours, if any seed is as likely to collapse
    observed = 0
    for ours, theirs in environments:
        n = len(ours)
        healthy, collapsed = np.bincount([*ours, *theirs], minlength=2)
        ways = [comb(collapsed, own) * comb(healthy, n - own) for own in range(n + 1)]
        total = sum(ways)
        probabilities = np.convolve(probabilities, [count / total for count in ways])
        observed += sum(ours)
    if sum(probabilities[observed:]) < alpha / 2:
        return 1
    return -1 if sum(probabilities[: observed + 1]) < alpha / 2 else 0


def excludes_zero(difference: Estimate) -> Any:
    return (difference.low > 0) | (difference.high < 0)


def own_difference(scores: Scores, alpha: float) -> OwnDifference:
    """If scores have two peaks, all our seeds may land on one, and all theirs on the other.

    A t interval takes such a split for a certain difference, so splits must be rarer than it may be wrong.
    """
    seeds = seed_counts(scores.ours, scores.theirs)
    weights = seeds / seeds.sum()  # of the peaks, at which a split is most likely
    split_probability = 2 * np.prod(weights**seeds)
    return OwnDifference(stats.cautious_difference(scores.ours, scores.theirs, alpha), split_probability <= alpha)


def overall_test(environments: dict[str, Scores], alpha: float) -> tuple[Statistic, Strata, Strata, float]:
    """The statistic, the strata and the error rate of the verdict's main difference."""
    first, *others = environments.values()
    if not others:
        return stats.mean, [first.ours], [first.theirs], alpha
    ours = [scores.scale.normalise(scores.ours) for scores in environments.values()]
    theirs = [scores.scale.normalise(scores.theirs) for scores in environments.values()]
    return stats.iqm, ours, theirs, POOLED_SHARE * alpha


def judge(environments: dict[str, Scores], alpha: float = stats.ALPHA, resamples: int = stats.RESAMPLES) -> Verdict:
    """Seeds are on the last axis, so that one call can judge many simulated comparisons."""
    first, *others = environments.values()
    if not others:
        return Verdict(stats.cautious_difference(first.ours, first.theirs, alpha), {})
    difference = stats.difference(*overall_test(environments, alpha), resamples)
    own_alpha = ENVIRONMENTS_SHARE * alpha / len(environments)
    return Verdict(difference, {env_id: own_difference(scores, own_alpha) for env_id, scores in environments.items()})


def judge_collapses(
    environments: dict[str, Scores], difference: Estimate, alpha: float
) -> tuple[dict[str, Collapses], int]:
    """The collapsed seeds, and their `clear_excess`. With the claims of `judge`, it is wrong about `alpha` at most."""
    collapses = {env_id: find_collapses(scores) for env_id, scores in environments.items()}
    if len(collapses) > 1:
        return collapses, clear_excess(collapses.values(), COLLAPSE_SHARE * alpha)
    # A mean includes the collapsed seeds. To test them only once it is clear adds no false verdicts.
    return collapses, clear_excess(collapses.values(), alpha) * excludes_zero(difference)
