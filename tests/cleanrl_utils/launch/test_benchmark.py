"""The launcher on one machine, with real processes."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launches import STAND_IN, launch, starts, survivors
from scripts import ROOT, finish, start, wait_for

from cleanrl_utils import benchmark
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.launch.local import share

GATED = f"{STAND_IN} --gate open"


@pytest.fixture(autouse=True)
def let_stragglers_go(tmp_path):
    yield
    (tmp_path / "open").touch()


@pytest.fixture
def copy(tmp_path):
    shutil.copy(ROOT / "tests/support/stand_in.py", tmp_path / "idea.py")
    return tmp_path / "idea.py"


def edit(script):
    script.write_text(script.read_text() + "edited = True\n")


def test_no_workers_prints_the_commands_with_seeds_outermost(tmp_path):
    flags = ["--command", "other -x", "--num_seeds=2", "--start-seed", 7]
    output = finish(launch(tmp_path, *flags, command="train", env_ids=["A", "B"], workers=0))
    expected = [f"{c} --env-id {e} --seed {s}" for s in (7, 8) for e in "AB" for c in ("train", "other -x")]
    assert [line.split(" ", 1)[1] for line in output.splitlines()] == expected
    assert not list(tmp_path.iterdir())


def test_only_new_seeds_commands_and_texts_are_run(tmp_path, copy):
    def total(*flags, extra=""):
        finish(launch(tmp_path, *flags, command=f"{shlex.quote(sys.executable)} idea.py {extra}"))
        return len(starts(tmp_path))

    assert [total(), total(), total("--num-seeds", 4), total(extra="--fail-seed 9")] == [3, 3, 4, 7]
    copy.write_bytes(copy.read_bytes().replace(b"\n", b"  # a comment\r\n"))
    assert total() == 7
    edit(copy)
    assert total() == 10


def test_a_wrapper_cannot_hide_that_one_of_our_scripts_did_not_finish(tmp_path):
    output = finish(launch(tmp_path, command="""sh -c 'touch "$CLEANRL_RUN_DIR/script.py"'"""), 1)
    assert "0 of 3 runs have finished" in output
    assert "warning: found no script" in output


def test_a_script_edited_while_runs_are_queued_is_not_run_under_the_old_name(tmp_path, copy):
    launcher = launch(tmp_path, command=f"{shlex.quote(sys.executable)} idea.py --gate open", workers=1)
    wait_for(lambda: starts(tmp_path), launcher)
    edit(copy)
    (tmp_path / "open").touch()
    assert finish(launcher, 1).count("idea.py was edited after the launch") == 2
    assert len(starts(tmp_path)) == 1


def test_a_failure_is_shown_spares_the_others_and_is_tried_again(tmp_path):
    for total in (3, 4):
        output = finish(launch(tmp_path, command=f"{STAND_IN} --fail-seed 1"), 1)
        assert all(text in output for text in ["exit status 1", "line 99\n    the last words", "2 of 3 runs"])
        assert "line 50" not in output
        assert len(starts(tmp_path)) == total


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("command", [f"{GATED} --stop-status 0", f"sh -c {shlex.quote(GATED + ' $@; true')} sh"])
def test_children_checkpoint_and_end_with_the_launcher(tmp_path, number, command):
    launcher = launch(tmp_path, command=command)
    wait_for(lambda: len(starts(tmp_path)) == 2, launcher)
    launcher.send_signal(number)
    finish(launcher, -number if number == signal.SIGKILL else 128 + number)
    if number == signal.SIGKILL:
        wait_for(lambda: not survivors(tmp_path))
    assert len(list(tmp_path.glob("runs/*/checkpoint"))) == 2
    assert not survivors(tmp_path)
    (tmp_path / "open").touch()
    finish(launch(tmp_path, command=command))
    assert Counter(record["resumed"] for record in starts(tmp_path)) == {False: 3, True: 2}


def test_a_second_signal_kills_what_ignores_the_first(tmp_path):
    launcher = launch(tmp_path, command=f"{GATED} --stubborn")
    wait_for(lambda: len(starts(tmp_path)) == 2, launcher)
    launcher.send_signal(signal.SIGINT)
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(30) == 128 + signal.SIGINT
    assert not survivors(tmp_path)


def test_two_launches_at_once_do_each_run_once(tmp_path):
    first = launch(tmp_path, command=GATED)
    wait_for(lambda: len(starts(tmp_path)) == 2, first)
    second = launch(tmp_path, command=GATED)
    wait_for(lambda: len(starts(tmp_path)) == 3, second)
    (tmp_path / "open").touch()
    finish(first)
    assert "which another launch is running" in finish(second)
    assert [record["seed"] for record in starts(tmp_path)] == [1, 2, 3]


def test_a_sweep_runs_its_grid_in_folders_that_show_the_values(tmp_path):
    finish(launch(tmp_path, "--num-seeds", 1, "--sweep", "learning_rate=1e-4,3e-4", "shift=-1,0"))
    points = [(rate, shift) for rate in ("1e-4", "3e-4") for shift in ("-1", "0")]
    names = sorted(path.name.rpartition("__")[0] for path in tmp_path.glob("runs/*"))
    assert names == [f"A__stand_in__learning-rate={rate},shift={shift}__1" for rate, shift in points]
    given = [record["others"] for record in starts(tmp_path)]
    assert given == [[f"--learning-rate={rate}", f"--shift={shift}"] for rate, shift in points]


def test_swept_values_stay_text(tmp_path):
    values = ["../..", "$(touch x);", '{"a":1,"b":[2,3]}', "é" * 300]
    finish(launch(tmp_path, "--num-seeds", 1, "--sweep", "x=" + ",".join(values), env_ids=["é" * 300]))
    assert sorted(record["others"] for record in starts(tmp_path)) == sorted([f"--x={value}"] for value in values)
    assert len(list(tmp_path.rglob("log.txt"))) == len(list(tmp_path.glob("runs/*/log.txt"))) == len(values)


def test_on_windows_the_tools_import_and_list_runs_but_start_none(tmp_path):
    pretend = """
# These pick their code by the platform, and must see the real one.
import asyncio, concurrent.futures.process, matplotlib.figure, psutil, scipy.special, tqdm
import os, sys
sys.platform, sys.modules["fcntl"] = "win32", None
del os.killpg, os.sched_getaffinity
from cleanrl_utils import benchmark
from cleanrl_utils import plot
benchmark.main("--env-ids A --command train".split())
benchmark.main("--env-ids A --command train --workers 1".split())
"""
    output = finish(start("-c", pretend, cwd=tmp_path), 1)
    assert "train --env-id A --seed 3" in output
    assert "starting runs needs Linux or macOS" in output


def test_odd_names_stay_text(tmp_path):
    env_ids = ["a b", "a/b", "../..", "$(touch x)", 'it\'s "so"', "é" * 300]
    finish(launch(tmp_path, "--runs-dir", "my $HOME's runs", "--num-seeds", 1, env_ids=env_ids))
    assert sorted(record["env_id"] for record in starts(tmp_path)) == sorted(env_ids)
    assert [path.name for path in tmp_path.iterdir()] == ["my $HOME's runs"]
    assert len(list(tmp_path.glob("*/*/log.txt"))) == len(env_ids)


@pytest.mark.parametrize(("workers", "gpus", "preallocate"), [(2, ["4,5", "6,7"], ""), (5, list("45674"), "false")])
def test_workers_divide_the_machine(all_cores, tmp_path, workers, gpus, preallocate):
    variables = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "XLA_PYTHON_CLIENT_PREALLOCATE": ""}
    finish(launch(tmp_path, "--num-seeds", workers, workers=workers, **variables))
    records, cores = starts(tmp_path), sorted(os.sched_getaffinity(0))
    assert [record["variables"]["CUDA_VISIBLE_DEVICES"] for record in records] == gpus
    assert {record["variables"]["XLA_PYTHON_CLIENT_PREALLOCATE"] for record in records} == {preallocate}
    assert [record["cores"] for record in records] == [share(cores, workers, i) for i in range(workers)]


@given(st.integers(1, 40), st.integers(1, 40))
def test_shares_are_fair_and_leave_nothing_idle(count, workers):
    shares = [share(list(range(count)), workers, worker) for worker in range(workers)]
    load = Counter(item for own in shares for item in own)
    assert (len(load), load.total()) == (count, max(count, workers))
    assert max(load.values()) - min(load.values()) <= 1
    assert 1 <= min(map(len, shares)) >= max(map(len, shares)) - 1


def test_auto_tag_names_the_commit_if_there_is_one(tmp_path):
    def tags(name, *flags):
        finish(launch(tmp_path, "--num-seeds", 1, "--runs-dir", name, *flags, WANDB_TAGS="mine"))
        return starts(tmp_path / name)[0]["variables"]["WANDB_TAGS"]

    def git(words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words.split()]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    assert tags("outside") == "mine"
    git("init -q"), git("commit --allow-empty -m first")
    assert tags("untagged") == f"mine,no-tag-1-g{git('rev-parse --short HEAD')}"
    git("tag v1")
    assert tags("tagged") == "mine,v1"
    assert tags("off", "--no-auto-tag") == "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--command true --slurm-template-path x", "Use --slurm-partition, --slurm-time"),
        ("--command 'true --seed=3'", "leave --seed out"),
        ("--command 'true --num_seeds 3'", "leave --num-seeds out"),
        ("--command true --num-seeds 1e9", "1,000,000,000 runs, and the limit is 100,000"),
        ("--command true --slurm-mem lots", "such as 8G or 500M, and not lots"),
        ("--command true --sweep gamma 0.9", "write FLAG=VALUE,VALUE"),
        ("--command true --sweep gamma=0.9, 0.99", "a value is empty"),
        ("--command true --sweep gamma=1,1", "a value is repeated"),
        ("--command true --sweep ent-coef=1 ent_coef=2", "names ent-coef twice"),
        ("--command true --sweep seed=1,2", "--start-seed sets --seed"),
        ("--command 'true --no-anneal_lr' --sweep anneal-lr=True,False", "--command sets --anneal-lr already"),
        ("--command 'true > log'", "not run by a shell"),
        ('--command "true \'"', "No closing quotation"),
        ("--command ''", "is empty"),
        ("--command true cleanrl/ppo.py", "in quotes"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        benchmark.main(shlex.split(f"--env-ids A --workers 1 {flags}"))
    assert not list(tmp_path.iterdir())
