"""A quick version of the simulation behind the manual's error rates."""

import math

import pytest

from benchmark.error_rates import ENVIRONMENTS, SEEDS, measure


@pytest.mark.parametrize("environments", ENVIRONMENTS)
@pytest.mark.parametrize("seeds", SEEDS)
def test_on_normal_scores_one_claim_in_twenty_is_wrong_at_most(environments, seeds):
    trials = min(4000, 3_000_000 // (environments * seeds) ** 2 + 30)
    rates = measure("normal", environments, seeds, trials)
    limit = 0.05 + 3 * math.sqrt(0.05 * 0.95 / trials)  # for the simulation's own error
    assert max(rates.false_verdict, rates.false_difference, rates.mean_missed, rates.iqm_missed) <= limit
    assert rates.power >= 0.8 or seeds == 2
