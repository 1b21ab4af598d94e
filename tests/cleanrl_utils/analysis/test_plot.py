"""The plotter, on real event files with known contents."""

import json
import re
import shutil

import numpy as np
import pytest
from logs import TAG, write_events
from scipy.stats import ttest_ind

from cleanrl_utils.analysis import runs
from cleanrl_utils.harness.errors import UserError


def numbers(row, names):
    return [float(row[name]) for name in names.split()]


def test_scores_intervals_and_the_verdict(add, compare):
    for seed, score in enumerate([0, 0, 0, 100, 100]):
        add(score, seed), add(10, seed, "B"), add(200, seed, name="idea")
        best = add(20 + seed / 1e4, seed, "B", "idea")
    rows, text = compare("--baseline", "ppo")
    assert numbers(rows["A", "ppo"], "seeds score low high std") == pytest.approx(
        [5, 40, -28.00874, 108.00874, 3000**0.5]
    )
    assert numbers(rows["A", "idea"], "difference difference_low difference_high improvement") == pytest.approx(
        [160, 91.99126, 228.00874, 1]
    )
    # Normalised, ppo has three scores of 0 and seven of 0.5, and idea has ten of 1.
    assert numbers(rows["all", "ppo"], "score") == pytest.approx([0.45], abs=1e-4)
    assert numbers(rows["all", "idea"], "difference improvement") == pytest.approx([0.55, 1], abs=1e-4)
    assert "idea scores higher than ppo" in text
    assert text.endswith(str(best))
    assert "ppo scores lower than idea" in compare("--baseline", "idea")[1]


def test_noise_is_not_called_a_difference(add, compare):
    for seed in range(4):
        add(seed, seed), add(seed + 0.1, seed, name="idea")
    assert "does not clearly differ" in compare()[1]


def test_with_one_environment_the_verdict_is_in_returns(add, compare):
    for seed in range(3):
        add(100 + seed, seed), add(150 + seed, seed, name="idea")
    sentence = "On A: idea scores higher than ppo: the difference is 50 [47.73, 52.27] in mean episodic return."
    assert sentence in compare("--baseline", "ppo")[1].splitlines()


def test_with_several_the_verdict_names_its_scale(add, compare):
    for seed, env_id in [(1, "A"), (2, "A"), (1, "B"), (2, "B")]:
        add(seed, seed, env_id), add(9, seed, env_id, "idea")
    assert "] in the interquartile mean of normalised scores (0 is" in compare()[1]


def test_differences_are_corrected_for_the_number_of_comparisons(add, compare):
    base = np.array([1.0, 2, 3])
    for seed in range(3):
        add(base[seed], seed), add(base[seed] + 2.5, seed, name="idea")
    assert "idea scores higher" in compare("--baseline", "ppo")[1]
    for seed in range(3):
        add(base[seed], seed, name="other")
    rows, text = compare("--baseline", "ppo")
    expected = ttest_ind(base + 2.5, base, equal_var=False).confidence_interval(0.975)
    assert numbers(rows["A", "idea"], "difference_low difference_high") == pytest.approx(list(expected))
    assert re.search("idea does not clearly differ .*, corrected for 2 comparisons", text)


def test_an_open_verdict_says_how_many_seeds_would_decide_it(add, compare):
    for seed in range(3):
        add(seed, seed), add(seed + 1, seed, name="idea")
    # The textbook figure for a gap of one standard deviation.
    assert "return; about 17 seeds of each would detect a difference of this size." in compare()[1]


def test_the_verdict_objects_to_other_budgets(add, compare):
    add(1, total_timesteps=100_000), add(2, name="idea", total_timesteps=500_000)
    objection = "apart; the comparison is unfair, because their budgets differ (500,000 and 100,000 steps)."
    assert objection in compare("--baseline", "ppo")[1]


def test_a_run_that_stopped_early_is_scored_and_named(add, compare):
    add(2), (stopped := add(6, 2, stop=60))
    rows, text = compare("--last", 10)
    assert numbers(rows["A", "ppo"], "seeds score") == [2, 4]
    assert f"Included {stopped}: it stopped early, at step 60." in text


@pytest.mark.parametrize(("steps", "verb"), [(31, "Included"), (40, "Left out")])
def test_an_early_stop_may_come_one_iteration_after_the_last_point(add, compare, steps, verb):
    add(2), (stopped := add(6, 2, stop=30))
    (stopped / "result.json").write_text(json.dumps({"steps": steps, "stopped_early": True}))
    assert f"{verb} {stopped}: it " in compare("--last", 10)[1]


def test_the_verdict_objects_to_an_early_stop_within_the_same_budget(add, compare):
    for seed, stop in [(1, None), (2, 60)]:
        add(1, seed, total_timesteps=120), add(2, seed, name="idea", total_timesteps=120, stop=stop)
    assert "because the steps that they took differ (60 to 120 and 120 steps)." in compare("--baseline", "ppo")[1]


def test_other_budgets_are_fair_if_the_runs_took_the_same_steps(add, compare):
    add(1, total_timesteps=120), add(2, name="idea", total_timesteps=500, stop=120)
    assert "unfair" not in compare()[1]


def test_the_verdict_objects_to_runs_that_were_left_out(add, compare, tmp_path):
    add(1), add(1, finished=False), add(1, 2, name="another", finished=False)  # Neither costs a seed of these two.
    add(2, name="idea").rename(tmp_path / "runs/A__idea__1__abcdef0123")
    add(2, 2, name="idea", finished=False), add(np.nan, 3, name="idea")
    (empty := tmp_path / "runs/A__idea__4__abcdef0123").mkdir()
    (empty / "log.txt").touch()
    assert "; the comparison is unfair, because it leaves out 3 runs of idea." in compare()[1]


def test_large_logs_are_read_side_by_side(add, compare, monkeypatch):
    monkeypatch.setattr(runs, "BYTES_PER_READER", 1)
    add(1), add(5, 2), add(2, name="idea")
    assert [row["score"] for (env_id, _), row in compare()[0].items() if env_id == "A"] == ["2.0", "3.0"]


def test_a_stray_experiment_leaves_the_verdict_alone(add, compare):
    for seed in range(2):
        for env_id, score in [("A", 12), ("B", 1), ("C", 1)]:
            add(10, seed, env_id), add(score, seed, env_id, "my_ppo")
    add(5, name="a stray"), add(5, env_id="D", name="another")
    assert "On A, B, C: my_ppo scores lower than ppo" in compare("--baseline", "ppo")[1]
    assert "The baseline is my_ppo" in compare()[1]


def test_the_baseline_is_not_taken_from_a_longer_name(add, compare):
    add(1, finished=False), add(1, name="my_ppo")
    with pytest.raises(UserError, match="does not single out"):
        compare("--baseline", "ppo")


def test_one_seed_says_that_there_is_no_interval(add, compare):
    add(1), add(2, name="idea")
    rows, text = compare()
    assert {row["low"] + row["std"] + row["difference_low"] for row in rows.values()} == {""}
    assert "with one seed there is no interval" in text


def test_other_settings_or_other_code_make_another_experiment(add, compare, tmp_path):
    add(1), add(2, 2, gamma=0.9), add(3, 3, script="edited"), add(1, 4, script="text  # a comment\r\n")
    (tmp_path / "mine.py").write_text("edited")
    rows, _ = compare("--baseline", tmp_path / "mine.py")
    found = {row["score"]: row for (env_id, _), row in rows.items() if env_id == "A"}
    assert {score: row["difference"] for score, row in found.items()} == {"1.0": "-2.0", "2.0": "-1.0", "3.0": ""}
    assert found["2.0"]["experiment"].startswith("ppo (gamma=0.9, script=")
    assert found["1.0"]["seeds"] == "2"
    with pytest.raises(UserError, match=r"does not single out(.|\n)*gamma=0\.9,"):
        compare("--baseline", "ppo")


def test_every_run_that_is_left_out_is_named(add, compare, tmp_path, capsys):
    add(1)
    reasons = {
        add(9, 2, finished=False): "unfinished, at step 120",
        (cut := add(9, 3)): "events.out.tfevents.1000.0 is half-written",
        add(9, 1): "it repeats the seed",
        add(9, 4, tag="other"): f"it has no {TAG} by step 120. Its tags are: other",
        add(np.nan, 5): f"{TAG} is not finite at step 21",
        (damaged := add(9, 6)): f"{damaged}/config.json is missing or damaged",
        (short := add(9, 8)): "it trained for 500 steps, but its log ends at step 120",
        (empty := tmp_path / "runs/A__ppo__7__abc"): "it has no event file",
    }
    (file,) = cut.glob("events*")
    file.write_bytes(file.read_bytes()[:-5])
    (damaged / "config.json").write_text("{")
    (short / "result.json").write_text('{"steps": 500}')
    empty.mkdir(), (empty / "log.txt").touch()
    rows, text = compare(tmp_path / "runs/0")
    assert numbers(rows["A", "ppo"], "seeds score") == [1, 1]
    printed = capsys.readouterr().out
    for folder, reason in reasons.items():
        assert f"Left out {folder}: {reason}" in text
        assert f"Left out {folder}: {reason}" in printed
    assert text.count("Left out") == len(reasons)
    assert numbers(compare("--unfinished")[0]["A", "ppo"], "seeds score") == [2, 5]


def test_cleanrls_folders(compare, tmp_path):
    for seed, rate, steps in [(1, 0.1, 120), (2, 0.1, 119), (3, 0.1, 60), (1, 0.2, 120)]:
        table = {"exp_name": "ppo", "seed": seed, "env_id": "ALE/Pong-v5", "total_timesteps": 120, "track": seed == 1}
        write_events(
            tmp_path / f"runs/ALE/Pong-v5__ppo__{seed}__{rate * 10:.0f}", [seed] * steps, table=table | {"lr": rate}
        )
    for seed, steps in [(1, 120), (2, 50)]:
        write_events(tmp_path / f"runs/B__dqn__{seed}__1700000000", [7] * steps)
    (tmp_path / "out").mkdir(), (tmp_path / "out/profiles.png").touch()
    rows, text = compare()
    expected = {("ALE/Pong-v5", "ppo (lr=0.1)"): "1.5", ("ALE/Pong-v5", "ppo (lr=0.2)"): "1.0", ("B", "dqn"): "7.0"}
    expected |= {("all", "ppo (lr=0.1)"): "0.5", ("all", "ppo (lr=0.2)"): "0.0"}
    assert {key: row["score"] for key, row in rows.items()} == expected
    assert text.count("unfinished") == 2
    assert "dqn has no environment in common with ppo (lr=0.1)" in text
    assert not (tmp_path / "out/profiles.png").exists()


def test_human_normalised_scores(add, compare):
    add(14.6, env_id="Pong-v5"), add(30.5, env_id="BreakoutNoFrameskip-v4"), add(7127.7, env_id="ALE/Alien-v5")
    assert numbers(compare("--normalise", "human")[0]["all", "ppo"], "score") == pytest.approx([1])
    add(1, env_id="CartPole-v1")
    with pytest.raises(UserError, match="CartPole-v1 is none of them"):
        compare("--normalise", "human")


def test_any_tag_and_any_window(add, compare):
    add(6, tag="losses/entropy")
    assert compare("--tag", "losses/entropy")[0]["A", "ppo"]["score"] == "6.0"
    rows, text = compare("--tag", "losses/entropy", "--last", 200, "--normalise", "none")
    assert (rows["A", "ppo"]["score"], rows["all", "ppo"]["score"]) == ("5.0", "5.0")
    assert "just 120 values" in text


def test_names_stay_text(add, compare, tmp_path):
    names = ["=1+1", "_a|b_ *c* `d` ~~e~~", r"$\nonsense{$", "<b>[x](y)</b> &amp;", '"a", b']
    for name in names:
        add(1, name=name, env_id="../a b"), add(1, name=name, env_id="../a/b")
    rows, text = compare(formats=["png"])
    assert {name for _, name in rows} == {"'=1+1", *names[1:]}
    assert set(names) <= set(text.splitlines())
    assert len(list(tmp_path.glob("out/*-steps.png"))) == 2


def test_both_formats_plot_together(add, compare):
    add(1)
    newer = add(3, 2)
    config = json.loads((newer / "config.json").read_text())
    config["flags"]["num_seeds"] = 10
    (newer / "config.json").write_text(json.dumps(config | {"format": 2}))
    assert numbers(compare()[0]["A", "ppo"], "seeds score") == [2, 2]


def test_nothing_to_plot_is_an_error_and_writes_nothing(add, compare, tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        compare()
    shutil.rmtree(add(1))
    with pytest.raises(UserError, match="found no run"):
        compare()
    assert not (tmp_path / "out").exists()
