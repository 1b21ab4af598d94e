import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, trim_mean

from cleanrl_utils import stats

scores = st.lists(st.integers(-5, 5), min_size=1, max_size=6).map(lambda xs: np.array(xs, float))


def test_the_interval_of_five_seeds():
    assert stats.estimate(stats.mean, [np.array([0.0, 0, 0, 100, 100])]) == pytest.approx((40, 0, 80))


def test_one_seed_gives_no_interval():
    assert stats.estimate(stats.mean, [np.array([1.0, 3]), np.array([4.0])]) == (3, None, None)


def test_seeds_are_redrawn_within_their_environment():
    assert stats.estimate(stats.iqm, [np.zeros(5), np.ones(5)]) == pytest.approx((0.5, 0.5, 0.5))


def test_the_interval_of_a_difference_matches_theory():
    ours, theirs = np.random.default_rng(0).normal([[1], [0]], [[1], [2]], (2, 200))
    value, low, high = stats.difference(stats.mean, [ours], [theirs])
    reach = 1.96 * np.sqrt((ours.var() + theirs.var()) / 200)
    assert value == ours.mean() - theirs.mean()
    assert (low, high) == pytest.approx((value - reach, value + reach), abs=0.015)


@given(st.lists(scores, min_size=1, max_size=4))
def test_iqm_is_the_trimmed_mean_of_equally_weighted_environments(strata):
    evened = np.concatenate([np.repeat(stratum, 240 // len(stratum)) for stratum in strata])
    assert stats.iqm(strata) == pytest.approx(trim_mean(evened, 0.25), abs=1e-9)


@given(st.lists(st.tuples(scores, scores), min_size=1, max_size=3))
def test_improvement_is_the_mean_mann_whitney_statistic(pairs):
    expected = np.mean([mannwhitneyu(x, y).statistic / len(x) / len(y) for x, y in pairs])
    assert stats.improvement(*zip(*pairs, strict=True)).value == pytest.approx(expected)


@pytest.mark.parametrize("seeds", [3, 5, 7])
def test_equal_scores_do_not_differ_by_rounding(seeds):
    assert stats.difference(stats.iqm, [np.full(seeds, 500.0)], [np.full(10, 500.0)]) == (0, 0, 0)


def test_a_profile_is_the_share_of_runs_above():
    found = stats.profile([np.array([0.0, 1]), np.array([1.0, 1, 1, 3])], np.array([-1, 0, 1, 3]))
    assert found.value.tolist() == [1, 0.75, 0.125, 0]


def test_a_curves_interval_is_over_seeds_and_not_over_points():
    x = np.arange(10_000.0)
    noise = np.where(x % 2, 50, -50)
    _, (value, low, high) = stats.curve([(x, level + noise) for level in (0, 0, 0, 100, 100)])
    np.testing.assert_allclose([value, low, high], np.broadcast_to([[40], [0], [80]], (3, 100)), atol=1)


def test_a_curve_spans_what_all_runs_span_unless_told_to_hold():
    runs = [(np.array([1.0, 10]), np.array([0.0, 9])), (np.array([2.0, 20]), np.array([1.0, 19]))]
    (x, y), (held_x, held_y) = stats.curve(runs), stats.curve(runs, hold=True)
    assert (x[0], x[-1], y.value[-1]) == (2, 10, 9)
    assert (held_x[0], held_y.value[0], held_x[-1], held_y.value[-1]) == (1, 0.5, 20, 14)
