"""The launcher on one machine, with real processes."""

import os
import shlex
import subprocess
from collections import Counter
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launches import GATED, STAND_IN, grouping_stand_in, launch, started, starts, survivors
from scripts import finish, start, wait_for

from cleanrl_utils.harness.system.errors import UserError
from cleanrl_utils.launch.local import share

ODD = ["a b", "a/b", "../..", "$(touch x);", """{"it's":1,"b":[2,3]}""", "é" * 300]


def edit(folder, ending):
    with open(folder / "ours.py", "a") as script:
        script.write(ending)


def test_no_workers_prints_the_commands_with_seeds_outermost(do):
    output = do("--workers 0 --command 'other -x' --num_seeds=2 --start-seed 7", "train", "AB")
    expected = [f"{c} --env-id {e} --seed {s}" for s in (7, 8) for e in "AB" for c in ("train", "other -x")]
    assert [line.split(" ", 1)[1] for line in output.splitlines()] == expected
    assert not os.listdir()


def test_only_new_seeds_commands_and_code_are_run(do, tmp_path):
    command = grouping_stand_in(tmp_path)
    assert "3 to do" in do("", command)
    assert "1 to do" in do("--num-seeds 4", command)
    assert "3 to do" in do("", f"{command} --fail-seed 9")
    edit(tmp_path, "# a comment\r\n")
    assert "0 to do" in do("", command)
    edit(tmp_path, "edited = True")
    assert "3 to do" in do("", command)
    assert len(starts(tmp_path)) == 10


def test_a_wrapper_cannot_hide_that_one_of_our_scripts_did_not_finish(do):
    output = do(command="""sh -c 'touch "$CLEANRL_RUN_DIR/script.py"'""", status=1)
    assert "0 of 3 runs have finished" in output
    assert "warning: found no script" in output


def test_a_script_edited_while_runs_are_queued_is_not_run_under_the_old_name(tmp_path, gate):
    launcher = started(launch(tmp_path, command=f"{grouping_stand_in(tmp_path, 0)} --gate open", workers=1), tmp_path)
    edit(tmp_path, "edited = True")
    gate.touch()
    assert finish(launcher, 1).count("ours.py changed after the launch") == 2
    assert len(starts(tmp_path)) == 1


def test_a_failure_is_shown_spares_the_others_and_is_tried_again(do, tmp_path):
    for seeds in [1, 2, 3], [1, 1, 2, 3]:
        output = do(command=f"{STAND_IN} --fail-seed 1", status=1)
        assert all(text in output for text in ["exit status 1", "99\n    the last words", "2 of 3 runs"])
        assert "50 lines" not in output
        assert starts(tmp_path, "seed") == seeds


@pytest.mark.parametrize("number", [SIGINT, SIGTERM, SIGKILL])
@pytest.mark.parametrize(
    "command", [f"{GATED} --stop-status 0", f"sh -c {shlex.quote(GATED + ' $@; true')} sh"], ids=["bare", "sh"]
)
def test_children_checkpoint_and_end_with_the_launcher(do, tmp_path, gate, number, command):
    launcher = started(launch(tmp_path, command=command), tmp_path, 2)
    launcher.send_signal(number)
    finish(launcher, -number if number == SIGKILL else 128 + number)
    if number == SIGKILL:
        wait_for(lambda: not survivors(tmp_path))
    assert not survivors(tmp_path)
    gate.touch()
    do(command=command)
    assert starts(tmp_path, "resumed") == [False, True, False, True, False]


def test_a_second_signal_kills_what_ignores_the_first(tmp_path):
    launcher = started(launch(tmp_path, command=f"{GATED} --stubborn"), tmp_path, 2)
    launcher.send_signal(SIGINT)
    launcher.send_signal(SIGTERM)
    assert launcher.wait(30) == 128 + SIGINT
    assert not survivors(tmp_path)


def test_two_launches_at_once_do_each_run_once(tmp_path, gate):
    first = started(launch(tmp_path, command=GATED), tmp_path, 2)
    second = started(launch(tmp_path, command=GATED), tmp_path, 3)
    gate.touch()
    finish(first)
    assert "which another launch is running" in finish(second)
    assert starts(tmp_path, "seed") == [1, 2, 3]


def test_a_sweep_runs_its_grid_in_folders_that_show_the_values(do, tmp_path):
    do("--num-seeds 1 --sweep learning_rate=1e-4,3e-4 shift=-1,0")
    points = [(f"learning-rate={rate}", f"shift={shift}") for rate in ("1e-4", "3e-4") for shift in (-1, 0)]
    assert [name[:-12] for name in sorted(os.listdir("runs"))] == [f"A__stand_in__{a},{b}__1" for a, b in points]
    assert starts(tmp_path, "others") == [[f"--{a}", f"--{b}"] for a, b in points]


@pytest.mark.parametrize(("env_ids", "values"), [(ODD, ["1"]), (ODD[-1:], ODD)])
def test_odd_names_and_swept_values_stay_text(do, tmp_path, env_ids, values):
    do(f"""--runs-dir "my $HOME's runs" --num-seeds 1 --sweep x={shlex.quote(",".join(values))}""", env_ids=env_ids)
    given = {(record["env_id"], *record["others"]) for record in starts(tmp_path)}
    assert given == {(env_id, f"--x={value}") for env_id in env_ids for value in values}
    assert os.listdir() == ["my $HOME's runs"]
    assert len(list(tmp_path.glob("*/*/log.txt"))) == len(given)


def test_a_credential_reaches_the_command_and_no_log(do, tmp_path):
    assert "sesame" not in do("", f"env API_TOKEN=sesame {grouping_stand_in(tmp_path)} --fail-seed 3", status=1)
    assert starts(tmp_path, "API_TOKEN") == ["sesame"] * 3
    logs = [path.read_text() for path in tmp_path.glob("runs/*/log.txt")]
    assert [log.startswith("$ env API_TOKEN=REDACTED ") and "sesame" not in log for log in logs] == [True] * 3


def test_on_windows_the_tools_import_and_list_runs_but_start_none(tmp_path):
    pretend = """
# These pick their code by the platform, and must see the real one.
import asyncio, concurrent.futures.process, matplotlib.figure, psutil, scipy.special, tqdm
import os, signal, sys
sys.platform, sys.modules["fcntl"] = "win32", None
del os.killpg, os.sched_getaffinity, signal.SIGKILL, signal.SIGUSR2
from cleanrl_utils import benchmark, plot
benchmark.main("--env-ids A --command train".split())
benchmark.main("--env-ids A --command train --workers 1".split())
"""
    output = finish(start("-c", pretend, cwd=tmp_path), 1)
    assert "train --env-id A --seed 3" in output
    assert "starting runs needs Linux or macOS" in output


@pytest.mark.parametrize(("workers", "gpus", "preallocate"), [(2, ["4,5", "6,7"], ""), (5, list("45674"), "false")])
def test_workers_divide_the_machine(all_cores, do, tmp_path, monkeypatch, workers, gpus, preallocate):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "")
    cores = sorted(os.sched_getaffinity(0))
    do(f"--num-seeds {workers} --workers {workers}")
    assert starts(tmp_path, "CUDA_VISIBLE_DEVICES") == gpus
    assert starts(tmp_path, "XLA_PYTHON_CLIENT_PREALLOCATE") == [preallocate] * workers
    assert starts(tmp_path, "cores") == [share(cores, workers, i) for i in range(workers)]


@given(st.integers(1, 40), st.integers(1, 40))
def test_shares_are_fair_and_leave_nothing_idle(count, workers):
    shares = [share(range(count), workers, worker) for worker in range(workers)]
    load = Counter(item for own in shares for item in own)
    assert (len(load), load.total()) == (count, max(count, workers))
    assert max(load.values()) - min(load.values()) <= 1
    assert 1 <= min(map(len, shares)) >= max(map(len, shares)) - 1


@pytest.mark.parametrize(
    ("history", "flags", "tags"),
    [
        ("", "", "mine"),
        ("$commit; git rev-parse --short HEAD", "", "mine,no-tag-1-g"),
        ("$commit; git tag v1", "", "mine,v1"),
        ("$commit", "--no-auto-tag", "mine"),
    ],
)
def test_auto_tag_names_the_commit_if_there_is_one(do, tmp_path, history, flags, tags):
    commit = "git init -q; git -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m first"
    printed = subprocess.getoutput(history.replace("$commit", commit) or "true")
    do(f"--num-seeds 1 {flags}")
    assert starts(tmp_path, "WANDB_TAGS") == [tags + printed]


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("true --seed=3", "", "leave --seed out of --command"),
        ("true --num_seeds 3", "", "leave --num-seeds out"),
        ("true", "--num-seeds 1e5 --sweep a=1,2", "200,000 runs, and the limit is 100,000"),
        ("true", "--sweep gamma 0.9", "gamma: write FLAG=VALUE,VALUE"),
        ("true", "--sweep gamma=0.9, 0.99", "without spaces"),
        ("true", "--sweep gamma=1,1", "each value once"),
        ("true", "--sweep ent-coef=1 ent_coef=2", "names ent-coef twice"),
        ("true", "--sweep seed=1,2", "leave --seed out of --sweep, and use --start-seed"),
        ("true --no-anneal_lr", "--sweep anneal-lr=True,False", "--command sets --anneal-lr already"),
        ("true > log", "", "not run by a shell"),
        ("true '", "", "No closing quotation"),
        ("", "", "is empty"),
        ("true", "--command cleanrl/ppo.py", "in quotes"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(do, command, flags, message):
    with pytest.raises(UserError, match=message):
        do(flags, command)
    assert not os.listdir()
