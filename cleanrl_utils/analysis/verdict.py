"""The tests behind a verdict, which share one error rate. `benchmark/error_rates.py` measures it.

Seeds are on the last axis, so that one call can judge many simulated comparisons.
"""

from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils.analysis import stats
from cleanrl_utils.analysis.collapse import Collapses, clear_excess, count_collapses
from cleanrl_utils.analysis.scales import Scale
from cleanrl_utils.analysis.stats import Estimate

# With several environments, each kind of claim gets a share of the error rate. The shares add up to 1.
POOLED_SHARE = 0.6
ENVIRONMENTS_SHARE = 0.3
COLLAPSE_SHARE = 0.1


class Scores(NamedTuple):
    """The final scores of an experiment and of the baseline, in one environment."""

    ours: np.ndarray
    theirs: np.ndarray
    lowest_level: Any  # of any of their curves
    scale: Scale  # on which they are pooled with other environments


class OwnDifference(NamedTuple):
    """The difference of the means in one of several environments."""

    difference: Estimate
    enough_seeds: bool  # for its interval to hold if scores have two peaks


class Verdict(NamedTuple):
    difference: Estimate  # of the means in one environment, or pooled over several
    own_differences: dict[str, OwnDifference]
    collapses: dict[str, Collapses]
    collapse_excess: Any  # 1 if ours clearly collapse more often, -1 if less often, else 0

    def claims_other_scores(self) -> Any:
        own = [excludes_zero(own.difference) for own in self.own_differences.values() if own.enough_seeds]
        return np.any([excludes_zero(self.difference), *own], axis=0)

    def claims_a_difference(self) -> Any:
        return self.claims_other_scores() | (self.collapse_excess != 0)


def excludes_zero(difference: Estimate) -> Any:
    return difference.low is not None and (difference.low > 0) | (difference.high < 0)


def deciding_statistic(environments: int) -> stats.Statistic:
    return stats.mean if environments == 1 else stats.iqm


def normalised(environments: dict[str, Scores]) -> tuple[stats.Strata, stats.Strata]:
    ours = [scores.scale.normalise(scores.ours) for scores in environments.values()]
    theirs = [scores.scale.normalise(scores.theirs) for scores in environments.values()]
    return ours, theirs


def split_probability(our_seeds: int, their_seeds: int) -> float:
    """If scores have two peaks, how often at most all our seeds land on one, and all theirs on the other."""
    share = our_seeds / (our_seeds + their_seeds)  # the weight of our peak that makes it most likely
    return 2 * share**our_seeds * (1 - share) ** their_seeds


def own_difference(scores: Scores, alpha: float) -> OwnDifference:
    # A t interval takes such a split for a certain difference, so splits must be rarer than it may be wrong.
    enough_seeds = split_probability(scores.ours.shape[-1], scores.theirs.shape[-1]) <= alpha
    return OwnDifference(stats.cautious_difference(scores.ours, scores.theirs, alpha), enough_seeds)


def judge(environments: dict[str, Scores], alpha: float = stats.ALPHA, resamples: int = stats.RESAMPLES) -> Verdict:
    """Of two identical experiments, the verdict claims any difference with a probability of about `alpha` at most."""
    collapses = {env_id: count_collapses(s.ours, s.theirs, s.lowest_level) for env_id, s in environments.items()}
    if len(environments) == 1:
        (scores,) = environments.values()
        difference = stats.difference(stats.mean, [scores.ours], [scores.theirs], alpha)
        # A mean includes the collapsed seeds. To test them only once it is clear adds no false verdicts.
        excess = clear_excess(list(collapses.values()), alpha) * excludes_zero(difference)
        return Verdict(difference, {}, collapses, excess)
    difference = stats.difference(stats.iqm, *normalised(environments), POOLED_SHARE * alpha, resamples)
    own_alpha = ENVIRONMENTS_SHARE * alpha / len(environments)
    own_differences = {env_id: own_difference(scores, own_alpha) for env_id, scores in environments.items()}
    excess = clear_excess(list(collapses.values()), COLLAPSE_SHARE * alpha)
    return Verdict(difference, own_differences, collapses, excess)


def seeds_needed(environments: dict[str, Scores], alpha: float) -> int | None:
    """With how many seeds the verdict would find a true difference of the observed size. None if too many."""
    ours, theirs = normalised(environments)
    if stats.has_single_seed([*ours, *theirs]):
        return None
    share = 1 if len(environments) == 1 else POOLED_SHARE
    return stats.seeds_needed(deciding_statistic(len(environments)), ours, theirs, share * alpha)
