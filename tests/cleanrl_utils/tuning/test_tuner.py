"""The tuner, with a real study and real processes, on a score whose best flags are known."""

import csv
import io
import json
import shlex
import shutil
import statistics
import sys
from collections import Counter
from contextlib import chdir, redirect_stdout
from types import SimpleNamespace

import optuna
import pytest
from launches import HILL, groups, starts, survivors, tool
from optuna.distributions import FloatDistribution
from scripts import ROOT, wait_for

from cleanrl_utils import tuner
from cleanrl_utils.analysis import figures
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.tuning.study import Study, as_text, read_distribution


def words(flags, command=HILL):
    return ["--command", command, "--out", "out", "--num-seeds", "2", "--confirm-seeds", "3", *shlex.split(flags)]


def tune(folder, flags, command=HILL, draw=False):
    """The output, and trials.csv."""
    with chdir(folder), redirect_stdout(io.StringIO()) as output, pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_TAGS", "")
        if not draw:
            patch.setattr(figures, "draw_panels", lambda *_: set())
        tuner.main(words(flags, command))
    with open(folder / "out/trials.csv") as file:
        return output.getvalue(), list(csv.DictReader(file))


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    folder = tmp_path_factory.mktemp("what? 100%41 $odd", numbered=True)
    output, trials = tune(folder, "--env-ids Small Large --search rate=1e-3,1e-2,5 width=0,1 --workers 2")
    return SimpleNamespace(folder=folder, output=output, trials={(t["rate"], t["width"]): t for t in trials})


def test_the_last_line_is_the_winning_command(search):
    assert search.output.splitlines()[-1] == f"{HILL} --rate=1e-2 --width=1"


def test_refused_and_diverged_trials_are_recorded_with_their_cause(search):
    refused, diverged = search.trials["1e-3", "0"], search.trials["5", "1"]
    assert (refused["outcome"], refused["why"]) == ("refused", "error: --width must be at least 1")
    assert (diverged["outcome"], diverged["why"]) == ("diverged", "error: not finite at step 50: losses/value_loss")
    assert Counter(trial["outcome"] for trial in search.trials.values()) == {"refused": 3, "diverged": 1, "complete": 2}


def test_environments_are_put_on_the_scale_of_the_defaults(search):
    # The defaults score about 8 and 8,000, and this trial about 10 and 10,000.
    assert float(search.trials["1e-2", "1"]["score"]) == pytest.approx(0.25, abs=0.01)


def test_the_verdict_comes_from_fresh_seeds(search):
    assert "On Large, Small: tuned scores higher than defaults" in search.output
    with open(search.folder / "out/results/runs.csv") as file:
        assert {row["seed"] for row in csv.DictReader(file)} == {"3", "4", "5"}
    assert {record["seed"] for record in starts(search.folder / "out/trials")} == {1, 2}


def test_a_trials_seeds_share_a_process(search):
    assert [1, 2] in groups(search.folder / "out/trials")


def test_the_study_is_in_the_folder_whatever_its_name(search):
    assert (search.folder / "out/study.db").stat().st_size


def test_a_poor_trial_is_stopped_halfway(tmp_path):
    output, trials = tune(tmp_path, "--env-ids A --search width=2,3,4,5,6,7", f"{HILL} --slow-width 7", draw=True)
    assert [trial["outcome"] for trial in trials] == ["complete"] * 5 + ["pruned"]
    assert not list(tmp_path.glob("out/trials/*width=7*/result.json"))
    assert not survivors(tmp_path)
    assert "tuned does not clearly differ from defaults" in output
    assert (tmp_path / "out/results/A-steps.png").exists()


def test_a_repeat_after_a_kill_goes_on_and_does_no_trial_twice(tmp_path):
    flags, command = "--env-ids A --search width=2,3,4 --storage sqlite:///elsewhere.db", f"{HILL} --slow-width 3"
    first = tool("tuner", *words(flags, command), cwd=tmp_path)
    wait_for(lambda: any(record["width"] == 3 for record in starts(tmp_path)), first)
    with pytest.raises(UserError, match="another search is using out"):
        tune(tmp_path, flags, command)
    first.kill()
    wait_for(lambda: not survivors(tmp_path))
    (tmp_path / "open").touch()
    _, trials = tune(tmp_path, flags, command)
    assert [(trial["width"], trial["outcome"]) for trial in trials] == [(width, "complete") for width in "234"]
    assert Counter(record["width"] for record in starts(tmp_path / "out/trials")) == {1: 2, 2: 2, 3: 4, 4: 2}
    assert (tmp_path / "elsewhere.db").exists()


def test_flags_that_were_drawn_before_are_not_run_again(tmp_path):
    _, trials = tune(tmp_path, "--env-ids A --search width=int:0:1 --num-trials 6 --target-scores A=0:4")
    assert Counter(trial["outcome"] for trial in trials) == {"refused": 1, "complete": 1, "repeated": 4}
    assert [float(t["score"]) for t in trials if t["outcome"] == "complete"] == pytest.approx([2], abs=0.05)


def test_a_trial_that_stops_early_is_scored_by_its_last_values(tmp_path):
    output, trials = tune(tmp_path, "--env-ids A --search width=2,3 --target-scores A=0:1", f"{HILL} --early-width 3")
    assert [float(trial["score"]) for trial in trials] == pytest.approx([8, 9], abs=0.15)
    assert output.endswith("--width=3\n")
    assert "it stopped early, at step 30" in output


def test_an_edit_during_the_search_stops_it(tmp_path):
    shutil.copy(ROOT / "tests/support/hill.py", tmp_path / "mine.py")
    command = f"{shlex.quote(sys.executable)} mine.py --slow-width 2"
    search = tool("tuner", *words("--env-ids A --search width=2,3", command), cwd=tmp_path)
    wait_for(lambda: any(record["width"] == 2 for record in starts(tmp_path)), search)
    (tmp_path / "mine.py").write_text("edited = True")
    (tmp_path / "open").touch()
    assert "mine.py was edited during the search" in search.communicate()[0]


def test_so_does_an_edit_to_a_module_that_only_the_runs_know_of(tmp_path):
    search = tool("tuner", *words("--env-ids A --search width=2,3", f"{HILL} --slow-width 2"), cwd=tmp_path)
    wait_for(lambda: any(record["width"] == 2 for record in starts(tmp_path)), search)
    (tmp_path / "nets.py").write_text("edited = True")
    path = next(tmp_path.rglob("A__hill__1__*/config.json"))
    recorded = {"origin": str(tmp_path), "modules": {"nets.py": {"hash": "other", "origin": str(tmp_path / "nets.py")}}}
    path.with_suffix(".new").write_text(json.dumps(json.loads(path.read_text()) | recorded))
    path.with_suffix(".new").replace(path)
    (tmp_path / "open").touch()
    assert "a module or the parent changed during the search" in search.communicate()[0]


def test_the_search_closes_in_on_the_best_value_across_restarts():
    storage, space = optuna.storages.InMemoryStorage(), {"x": read_distribution("x", ["uniform:0:100"])}
    drawn = []
    for _ in range(50):
        study = Study(storage, "test", space)
        for trial in study.next_trials(1):
            drawn.append(abs(trial.params["x"] - 70))
            study.complete(trial, [-drawn[-1]])
    assert len(set(drawn[:10])) == 10
    assert statistics.median(drawn[20:]) < 15  # Blind draws have a median of 25.


def test_a_trial_that_was_cut_off_between_its_draws_is_completed():
    space = {"a": read_distribution("a", ["log:1e-3:1"]), "b": read_distribution("b", ["logint:1:64"])}
    study = Study(optuna.storages.InMemoryStorage(), "test", space)
    half = study.study.ask({"a": space["a"]})
    (trial,) = study.next_trials(1)
    assert (trial.number, trial.params["a"], set(trial.params)) == (0, half.params["a"], {"a", "b"})


@pytest.mark.parametrize(
    ("value", "low", "high", "text"),
    [(0.00123456, 1e-5, 1e-2, "0.00123"), (0.9998765, 0.99, 0.9999, "0.99988"), (0.12341, 0.1234, 1, "0.1234")],
)
def test_a_drawn_value_is_short_and_stays_in_its_range(value, low, high, text):
    assert as_text(value, FloatDistribution(low, high)) == text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search rate=log:0:1", "must start above 0"),
        ("--search rate=log:1:0.1", "LOW must be below HIGH"),
        ("--search rate=uniform:0:inf", "both finite"),
        ("--search rate=log:1", "with two numbers"),
        ("--search rate=1e-5:1e-2", "KIND:LOW:HIGH"),
        ("--search rate=0,log:1:2", "KIND:LOW:HIGH"),
        ("--search width=int:1:2.5", "whole numbers"),
        ("--search rat=1,2", "no such flag. Is it rate"),
        ("--search rate=1,2 --target-scores B=0:1", "one of the --env-ids"),
        ("--search rate=1,2 --target-scores A=1:1", "two different"),
        ("--search rate=1,2 --storage nonsense", "cannot open the study's --storage"),
        ("--search rate=1,2 --tag nonsense", "it has no nonsense"),
        ("--search rate=2,3", "no trial has a score"),
    ],
)
def test_mistakes_are_named(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        tune(tmp_path, f"--env-ids A --num-seeds 1 {flags}")
