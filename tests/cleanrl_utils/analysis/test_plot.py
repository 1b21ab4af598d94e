"""The plotter, on real event files with known contents."""

import json
from math import nan

import pytest
from logs import TAG, cut_events, edit_config, write_events
from scipy.stats import ttest_ind
from tensorboard.plugins.text.summary_v2 import text_pb

from cleanrl_utils.analysis import experiments
from cleanrl_utils.harness.storage.source import code_hash
from cleanrl_utils.harness.system.errors import UserError


def test_scores_intervals_and_the_verdict(add, compare, results):
    add(0, 0, 0, 100, 100), add(*[200] * 5, name="idea"), add(*[10] * 5, envs="B")
    best = add(20, 20, 20, 20, 20.0001, envs="B", name="idea")
    assert "ppo scores lower than idea" in compare("--baseline idea")
    text = compare("--baseline ppo")
    assert "idea scores higher than ppo" in text
    assert "] in the interquartile mean of normalised scores (0 is" in text
    assert text.endswith(str(best))
    assert results("seeds score low high std")["ppo"] == [5, 40, -28.0087, 108.0087, 54.7723]
    assert results("difference difference_low difference_high improvement")["idea"] == [160, 91.9913, 228.0087, 1]
    # Normalised, ppo has three scores of 0 and seven of 0.5, and idea has ten of 1.
    assert results("score difference improvement", "all") == {"ppo": [0.45, "", ""], "idea": [1, 0.55, 1]}


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        (
            [50, 51, 52],
            "On A: idea scores higher than ppo: the difference is 50 [47.73, 52.27] in mean episodic return.",
        ),
        ([0.1, 1.1, 2.1], "On A: idea does not clearly differ from ppo: "),
        # This is the textbook figure for a gap of one standard deviation.
        ([1, 2, 3], "return; about 17 seeds of each would detect a difference of this size."),
    ],
)
def test_the_verdict_in_one_environment(add, compare, scores, words):
    add(0, 1, 2), add(*scores, name="idea")
    assert words in compare("--baseline ppo")


@pytest.mark.parametrize("tag", [TAG, "info/cost"])
@pytest.mark.parametrize(("episodes", "score"), [(50, 45.5), (500, 450.5), (1000, 950.5)])
def test_a_score_is_of_the_last_hundred_episodes_in_the_last_fifth(add, compare, results, tag, episodes, score):
    add(list(range(1, episodes + 1)), tag=tag)
    compare(f"--tag {tag}")
    assert results("score") == {"ppo": [score]}


def test_a_run_with_no_episode_in_its_last_fifth_is_scored_only_on_request(add, compare, results):
    add(1), write_events(endless := add([5] * 96, seed=2), [0] * 24, "losses/loss", first_step=97, clock=2000.0)
    assert f"Left out {endless}: no episode ended in its last fifth" in compare()
    compare("--last 1")
    assert results("seeds score") == {"ppo": [2, 3]}


def test_a_baseline_that_was_swept_is_compared_with_at_each_value(add, compare, results):
    for rate in (1, 2):
        add(10 * rate, rate=rate, name="ppo_lstm", script="other", size=8), add(11 * rate, rate=rate)
    add(5, rate=3)
    text = compare("--baseline ppo_lstm --label ppo_lstm LSTM")
    assert results("difference") == {
        **{"ppo (rate=1)": [1], "ppo (rate=2)": [2], "ppo (rate=3)": [""]},
        **{"LSTM (rate=1)": [""], "LSTM (rate=2)": [""]},
    }
    assert "so ppo (rate=2) and LSTM (rate=2) cannot be told apart" in text
    assert "ppo (rate=3) has no baseline with its settings" in text


def test_if_lower_is_better_the_lower_cost_wins(add, compare, results, capsys):
    add(20, 21, 22, envs="AB")
    safest = add(3, 2, 1, envs="AB", name="safe")
    assert "safe scores lower than ppo, which is better: " in compare("--baseline ppo --lower-is-better")
    assert f"Lowest in B: {safest}" in capsys.readouterr().out
    assert results("score difference improvement")["safe"] == [2, -19, 1]
    assert results("score improvement", "all")["safe"] == [round(1 / 21, 4), 1]  # 0 is the best run, and 1 the worst.
    assert "ppo scores higher than safe, which is worse: " in compare("--baseline safe --lower-is-better")


def test_one_seed_says_that_there_is_no_interval(add, compare, results):
    add(1, envs="AB"), add(2, envs="AB", name="idea")
    assert "with one seed there is no interval" in compare()
    assert results("low std difference_low")["ppo"] == results("low std difference_low", "all")["ppo"] == [""] * 3


def test_differences_are_corrected_for_the_number_of_comparisons(add, compare, results):
    add(1, 2, 3), add(3.5, 4.5, 5.5, name="idea")
    assert "idea scores higher" in compare("--baseline ppo")
    add(1, 2, 3, name="other")
    assert "idea does not clearly differ" in (text := compare("--baseline ppo"))
    assert "return, corrected for 2 comparisons" in text
    expected = ttest_ind([3.5, 4.5, 5.5], [1, 2, 3], equal_var=False).confidence_interval(0.975)
    assert results("difference_low difference_high")["idea"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "objection"),
    [
        ({"total_timesteps": 5000}, "their budgets or steps taken differ (5,000 and 120 steps)."),
        ({"stop": 60}, "their budgets or steps taken differ (60 to 120 and 120 steps)."),
        ({"init_from": "parent"}, "only idea began from a trained agent."),
        ({"teacher": "older"}, "only idea had a teacher."),
        ({"total_timesteps": 5000, "stop": 120}, ""),
    ],
)
def test_the_verdict_objects_to_an_unequal_start_or_length(add, compare, flags, objection):
    flags = {"name": "idea", "total_timesteps": 120} | flags
    add(1, total_timesteps=120), add(2, **flags), add(2, seed=2, **flags | {"stop": flags.get("stop") and 120})
    verdict = compare("--baseline ppo").splitlines()[1]
    assert verdict.partition("; the comparison is unfair, because ")[2] == objection


def test_the_verdict_objects_to_prior_data_on_one_side(add, compare):
    data = {"dataset": {"name": "minari/mine-v0", "hash": "0"}}
    baseline = add(1)
    edit_config(add(2, name="idea"), **data)
    assert "the comparison is unfair, because only idea had prior data." in compare("--baseline ppo")
    edit_config(baseline, **data)
    assert "unfair" not in compare("--baseline ppo")


def test_the_verdict_objects_to_runs_that_were_left_out(add, compare, tmp_path):
    add(1), add(1, finished=False), add(1, seed=2, name="another", finished=False)  # Neither costs a seed of these two.
    add(2, name="idea").rename(tmp_path / "runs/A__idea__1__abcdef0123")
    add(2, seed=2, name="idea", finished=False), add(nan, seed=3, name="idea")
    (tmp_path / "runs/A__idea__4__abcdef0123").mkdir()
    assert "; the comparison is unfair, because it leaves out 3 runs of idea." in compare()


@pytest.mark.parametrize(
    ("steps", "note", "expected"),
    [(31, "Included {}: it stopped early, at step 31.", [2, 4]), (40, "Left out {}: it trained for 40 steps", [1, 2])],
)
def test_a_run_that_stopped_within_an_iteration_of_its_last_point_is_scored(
    add, compare, results, steps, note, expected
):
    add(2)
    stopped = add(6, seed=2, stop=30)
    (stopped / "result.json").write_text(json.dumps({"steps": steps, "stopped_early": True}))
    assert note.format(stopped) in compare("--last 10")
    assert results("seeds score") == {"ppo": expected}


def test_many_runs_are_read_side_by_side(add, compare, results, monkeypatch):
    monkeypatch.setattr(experiments, "MANY_RUNS", 1)
    add(1, 5), add(2, name="idea")
    compare()
    assert results("score") == {"idea": [2], "ppo": [3]}


def test_a_stray_experiment_leaves_the_verdict_alone(add, compare):
    add(10, 10, envs="ABC"), add(12, 12, name="my_ppo"), add(1, 1, envs="BC", name="my_ppo")
    add(5, name="a stray"), add(5, envs="D", name="another")
    assert "On A, B, C: my_ppo scores lower than ppo" in compare("--baseline ppo")
    assert "The baseline is my_ppo" in compare()


def test_other_settings_or_other_code_make_another_experiment(add, compare, results, tmp_path):
    add(1), add(1, seed=2, script="text  # a comment\r\n"), add(2, gamma=0.9), add(3, script="edited")
    (tmp_path / "mine.py").write_text("edited")
    compare("--baseline mine.py")
    found = results("score seeds difference")
    assert sorted(found.values()) == [[1, 2, -2], [2, 1, -1], [3, 1, ""]]
    assert min(found).startswith("ppo (gamma=0.9, script=")


@pytest.mark.parametrize(
    ("second", "seeds"),
    [
        ({"nets.py": "a"}, {"ppo": [3]}),
        ({"nets.py": "b"}, {"ppo": [1], "ppo (nets.py=a)": [1], "ppo (nets.py=b)": [1]}),
        ({"nets.py": "a", "more.py": "c"}, {"ppo": [2], "ppo (more.py=c)": [1]}),
    ],
)
def test_only_modules_that_set_runs_of_one_environment_apart_split_them(add, compare, results, second, seeds):
    add(1, seed=3)  # Its format records no modules.
    modules = {add(1): {"nets.py": "a"}, add(1, seed=2): second, add(1, envs="B"): {"nets.py": "a", "task.py": "t"}}
    for folder, hashes in modules.items():
        records = {name: {"hash": own} for name, own in hashes.items()}
        edit_config(folder, format=3, script={"hash": code_hash(b"text")}, modules=records)
    compare()
    assert results("seeds") == seeds
    assert set(results("seeds", "B")) <= set(seeds)


def test_every_run_that_is_left_out_is_named(add, compare, results, tmp_path, capsys):
    add(1)
    reasons = {
        add(9, seed=2, finished=False): "unfinished, at step 120",
        (cut := add(9, seed=3)): "the end of its log is half-written",
        add(9): "it repeats the seed",
        add(9, seed=4, tag="other"): f"it has no {TAG} by step 120. Its tags are: other",
        add(nan, seed=5): f"{TAG} is not finite at step 21",
        (damaged := add(9, seed=6)): f"{damaged}/config.json is missing or damaged",
        (lacking := add(9, seed=9)): "its config.json is damaged, and lacks the key: 'script'",
        (short := add(9, seed=8)): "it trained for 500 steps, but its log ends at step 120",
        (empty := tmp_path / "runs/A__ppo__7__abc"): "it has logged nothing",
    }
    empty.mkdir()
    cut_events(cut)
    edit_config(lacking, format=3)
    (damaged / "config.json").write_text("{")
    (short / "result.json").write_text('{"steps": 500}')
    for text in compare(folder="runs/0"), capsys.readouterr().out:
        assert text.count("Left out") == len(reasons)
        assert all(f"Left out {folder}: {reason}" in text for folder, reason in reasons.items())
    assert results("seeds score") == {"ppo": [1, 1]}
    compare("--unfinished")
    assert results("seeds score") == {"ppo": [2, 5]}


def test_cleanrls_folders(compare, results, tmp_path):
    for seed, rate, steps in [(1, 1, 120), (2, 1, 119), (3, 1, 60), (1, 2, 120)]:
        rows = (
            f"|exp_name|ppo|\n|seed|{seed}|\n|env_id|ALE/Pong-v5|\n|total_timesteps|120|\n|track|{seed}|\n|lr|{rate}|"
        )
        table = text_pb("hyperparameters/text_summary", f"|param|value|\n|-|-|\n{rows}")
        write_events(tmp_path / f"runs/ALE/Pong-v5__ppo__{seed}__{rate}", [seed] * steps, summaries=[table])
    for seed, steps in [(1, 120), (2, 50)]:
        write_events(tmp_path / f"runs/B__dqn__{seed}__1700000000", [7] * steps, suffix=".host.1.0")
    text = compare()
    assert results("score", "ALE/Pong-v5") == {"ppo (lr=1)": [1.5], "ppo (lr=2)": [1]}
    assert results("score", "B") == {"dqn": [7]}
    assert text.count("unfinished") == 2
    assert "dqn has no environment in common with ppo (lr=1)" in text


def test_cleanrls_evaluation_is_the_mean_of_its_episodes(compare, results, tmp_path):
    write_events(folder := tmp_path / "runs/A__ppo__1__1700000000", [7] * 120, suffix=".host.1.0")
    write_events(folder, [1, 2, 6], "eval/episodic_return", first_step=0, suffix=".host.2.0")
    compare("--tag eval/episodic_return")
    assert results("score") == {"ppo": [3]}


def test_human_normalised_scores(add, compare, results):
    add(14.6, envs=["Pong-v5"]), add(30.5, envs=["BreakoutNoFrameskip-v4"]), add(7127.7, envs=["ALE/Alien-v5"])
    compare("--normalise human")
    assert results("score", "all") == {"ppo": [1]}


def test_any_tag_and_any_window(add, compare, results):
    add(6, envs="AB", tag="losses/entropy")
    compare("--tag losses/entropy")
    assert results("score") == {"ppo": [6]}
    compare("--tag losses/entropy --last 200 --normalise none")
    assert results("score") == results("score", "all") == {"ppo": [5]}


def test_environments_whose_figures_would_share_a_name_are_refused(add, compare):
    add(1, envs=["a/b", "A b"])
    with pytest.raises(UserError, match="give one file name"):
        compare()


def test_names_stay_text(add, compare, results, tmp_path):
    names = ["=1+1", "_a|b_ *c* `d` ~~e~~", r"$\nonsense{$", "<b>[x](y)</b> &amp;", '"a", b']
    for name in names:
        add(1, name=name, envs=["../a b", "../b"])
    assert set(names) <= set(compare("svg").splitlines())
    assert set(results("score", "all")) == {"'=1+1", *names[1:]}
    assert len(list(tmp_path.glob("out/*-steps.svg"))) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tag nonsense", "found no run"),
        ("--baseline my_ppo", r"name just one(.|\n)*my_ppo \(gamma=0\.9\)"),
        ("--baseline dqn", "--baseline dqn does not single out"),  # It is only a part of a longer name.
        ("--label ppo x", "--label ppo does not single out"),
        ("--label gamma=0.9 my_dqn", "same name"),
        ("--title B x", "--title B is none of"),
        ("--normalise human", "A is none of them"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(add, compare, tmp_path, flags, message):
    add(1, name="my_ppo"), add(1, name="my_ppo", gamma=0.9), add(1, name="my_dqn", gamma=0.5)
    with pytest.raises(UserError, match=message):
        compare(flags)
    assert not (tmp_path / "out").exists()
