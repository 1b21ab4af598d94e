"""What the verdict's sentence says of single environments and of collapsed seeds."""

import numpy as np
import pytest
from scipy.stats import fisher_exact, ttest_ind

from cleanrl_utils.analysis import stats
from cleanrl_utils.analysis.collapse import Collapses, Count, clear_excess, count_collapses

HEALTHY = 400 + 5 * np.arange(10.0)
FOUR_COLLAPSED = np.concatenate([[20, 25, 30, 35], HEALTHY[4:]])


@pytest.fixture
def sentence(add, compare):
    """The verdict on `idea`, given its scores and those of `ppo` by environment."""

    def sentence(*flags, **environments):
        for env_id, both in environments.items():
            for name, scores in zip(["idea", "ppo"], both, strict=True):
                for seed, score in enumerate(scores):
                    add(score, seed, env_id, name)
        lines = compare("--baseline", "ppo", *flags)[1].splitlines()
        return next(line for line in lines if line.startswith("On "))

    return sentence


def same(env_ids, scores=HEALTHY):
    return dict.fromkeys(env_ids, (scores, scores))


@pytest.mark.parametrize("normalise", ["range", "none"])
def test_four_collapses_in_one_of_three_environments_are_counted_first(sentence, normalise):
    text = sentence("--normalise", normalise, B=(FOUR_COLLAPSED, HEALTHY), **same("AC"))
    assert text.startswith(
        "On A, B, C: 4 of 30 seeds of idea collapsed, against 0 of 30 of ppo (4 of 10 against 0 of 10 in B), "
        "which may be chance; the overall score is inconclusive: the difference is "
    )
    assert "does not clearly differ" not in text
    assert "not even" not in text


def test_four_collapses_in_each_environment_are_clear(sentence):
    text = sentence(**dict.fromkeys("ABCD", (FOUR_COLLAPSED, HEALTHY)))
    assert "idea collapses more often: 16 of 40 seeds of idea collapsed, against 0 of 40 of ppo (" in text
    assert "4 of 10 against 0 of 10 in C, and unequal shares in 1 more environment)" in text


def test_collapses_of_the_baseline_count_too(sentence):
    assert "idea collapses less often: 0 of 20 " in sentence(**dict.fromkeys("AB", (HEALTHY, FOUR_COLLAPSED)))


def test_with_one_environment_the_count_follows_the_mean(sentence):
    text = sentence(A=(FOUR_COLLAPSED, HEALTHY))
    assert text.startswith("On A: idea scores lower than ppo: ")
    assert text.endswith("; 4 of 10 seeds of idea collapsed, against 0 of 10 of ppo, which may be chance.")


def test_collapses_are_counted_where_better_seeds_hide_them_from_the_mean(sentence):
    text = sentence(A=(1.6 * FOUR_COLLAPSED, HEALTHY))
    assert text.startswith("On A: 4 of 10 seeds of idea collapsed, against 0 of 10 of ppo, which may be chance; ")


def test_collapses_that_cancel_over_environments_are_both_named(sentence):
    text = sentence(A=(FOUR_COLLAPSED, HEALTHY), B=(HEALTHY, FOUR_COLLAPSED))
    assert "(4 of 10 against 0 of 10 in A, 0 of 10 against 4 of 10 in B), which may be chance" in text


def test_equal_shares_of_collapses_are_no_finding(sentence):
    assert sentence(**same("AB", FOUR_COLLAPSED)).startswith("On A, B: idea does not clearly differ from ppo: ")


def test_an_environment_that_the_pooled_score_trims_away_is_named(sentence):
    text = sentence(E=(HEALTHY - 100, HEALTHY), **same("ABCD"))
    low, high = ttest_ind(HEALTHY - 100, HEALTHY, equal_var=False).confidence_interval(1 - 0.015 / 5)
    clause = f"in E, idea scores lower than ppo (-100.0 [{low:.1f}, {high:.2f}] in mean episodic return)"
    assert text.startswith(f"On 5 environments: {clause}; the overall score is inconclusive: ")


def test_an_environment_that_contradicts_the_pooled_score_is_named(sentence):
    text = sentence(D=(HEALTHY - 100, HEALTHY), **dict.fromkeys("ABC", (HEALTHY + 200, HEALTHY)))
    assert text.startswith("On 4 environments: idea scores higher than ppo: ")
    assert "; in D, idea scores lower than ppo (" in text


def test_an_environment_that_is_clear_only_before_correction_is_not_named(sentence):
    assert 0.015 / 3 < ttest_ind(HEALTHY - 20, HEALTHY).pvalue < 0.015
    assert "in B" not in sentence(B=(HEALTHY - 20, HEALTHY), **same("AC"))


@pytest.mark.parametrize(("seeds", "claim"), [(3, "may score lower, but there are too few seeds"), (5, "scores lower")])
def test_an_environment_needs_seeds_enough_to_rule_out_two_peaks(sentence, seeds, claim):
    scores = HEALTHY[:seeds]
    assert f"in B, idea {claim}" in sentence(B=(scores - 380, scores), **same("AC", scores))


def test_a_few_seeds_that_all_missed_a_collapse_are_no_clear_difference():
    few = HEALTHY[:5]
    many = np.tile(FOUR_COLLAPSED, 3)
    assert stats.difference(stats.mean, [few], [many], alpha=0.005).low > 0
    assert stats.cautious_difference(few, many, alpha=0.005).low < 0


@pytest.mark.parametrize(
    ("ours", "theirs", "lowest_level", "expected"),
    [
        pytest.param([500, 500, 240], [500, 500, 260], 0, (1, 0), id="below halfway"),
        pytest.param([-90, -85, -500], [-80, -95, -88], -500, (1, 0), id="negative returns"),
        pytest.param([300, 310, 320], [100, 105, 110], 0, (0, 0), id="outdone"),
        pytest.param([300, 310, 5], [100, 105, 110], 0, (1, 0), id="better but for one"),
        pytest.param([10, 30, 45, 55, 70, 100], [50, 60, 100], 0, (0, 0), id="widely spread"),
        pytest.param([390, 410, 411], [409, 410, 412], 390, (0, 0), id="a flat curve"),
        pytest.param([0, 0, 1], [100, 105, 110], 0, (0, 0), id="nothing learned"),
        pytest.param([7, 7], [7, 7], 7, (0, 0), id="all equal"),
    ],
)
def test_which_seeds_count_as_collapsed(ours, theirs, lowest_level, expected):
    found = count_collapses(np.array(ours, float), np.array(theirs, float), lowest_level)
    assert (found.ours.collapsed, found.theirs.collapsed) == expected


def test_in_one_environment_the_test_of_collapses_is_fishers():
    p = 2 * fisher_exact([[5, 3], [1, 11]], alternative="greater").pvalue
    environments = [Collapses(Count(5, 8), Count(1, 12))]
    assert [clear_excess(environments, alpha) for alpha in (0.999 * p, 1.001 * p)] == [0, 1]


def test_over_environments_the_probabilities_of_the_extreme_multiply():
    p = 2 * (10 / 20 * 9 / 19 * 8 / 18 * 7 / 17) ** 2
    environments = 2 * [Collapses(Count(0, 10), Count(4, 10))]
    assert [clear_excess(environments, alpha) for alpha in (0.999 * p, 1.001 * p)] == [0, -1]
