"""The launcher's seeds in shared processes."""

import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launches import STAND_IN, grouping_stand_in, groups, launch, started, starts
from scripts import finish

from cleanrl_utils.launch.launcher import balance


@pytest.fixture
def command(tmp_path):
    return grouping_stand_in(tmp_path)


@pytest.mark.parametrize(
    ("flags", "script_flags", "sizes"),
    [
        ("--num-seeds 5", "", [2, 3]),
        ("--num-seeds 5 --env-ids B", "", [5, 5]),
        ("--num-seeds 5 --seeds-per-process 5", "", [5]),
        ("--num-seeds 5 --seeds-per-process 2", "", [1, 2, 2]),
        ("--seeds-per-process 1", "", [1, 1, 1]),
        ("--workers 1 --num-seeds 8", "--bytes-per-seed 64000000", [4, 4]),
        ("--workers 1 --num-seeds 8", "--bytes-per-seed 65000000", [2, 3, 3]),
        ("--workers 1 --num-seeds 2", "--bytes-per-seed 300000000", [1, 1]),
        ("--workers 1 --num-seeds 32", "", [32]),
        ("--workers 1 --num-seeds 33", "", [16, 17]),
        ("--num-seeds 33 --seeds-per-process 33", "--bytes-per-seed 300000000", [33]),
        ("--seeds-per-process 3", "--bytes-per-seed 0", [1, 1, 1]),  # It cannot train seeds together.
        ("--seeds-per-process 3", "--most-seeds 2", [1, 2]),
        ("--workers 1", "--most-seeds 2", [1, 2]),
    ],
)
def test_seeds_share_processes_as_the_workers_and_the_limits_allow(do, tmp_path, command, flags, script_flags, sizes):
    do(flags, f"{command} {script_flags}")
    assert list(map(len, groups(tmp_path))) == sizes


def test_another_program_is_not_asked(do):
    do(command=f"{STAND_IN} --bytes-per-seed 1")
    assert not Path("questions").exists()


def test_a_sweep_asks_again_for_a_size_but_not_for_a_rate(do, tmp_path, command):
    do("--sweep rate=1e-3,0.5 size=1e3,2", command)
    assert Path("questions").read_text().count("\n") == 3  # of the whole sweep, and of each size
    assert groups(tmp_path) == [[1, 2, 3]] * 4


def test_added_seeds_alone_are_run_whatever_the_grouping_was(do, tmp_path, command):
    do("--start-seed 3 --num-seeds 2 --seeds-per-process 1", command)
    do("--num-seeds 7", command)
    assert groups(tmp_path) == [[1, 2], [3], [4], [5, 6, 7]]


def test_a_seed_fails_alone_and_its_log_leads_to_the_output(do, command):
    output = do("--workers 1", f"{command} --fail-seed 2", status=1)
    (log,) = Path().glob("runs/*__2__*/log.txt")
    assert [output.count(text) for text in ("FAILED", f"FAILED {log.parent}", "the last words")] == [1, 1, 1]
    assert "the last words" in (log.parent / log.read_text().split()[-1]).read_text()


def test_a_stopped_group_resumes(do, tmp_path, command, gate):
    command += " --gate open"
    launcher = started(launch(tmp_path, command=command, workers=1), tmp_path, 3)
    launcher.send_signal(signal.SIGINT)
    assert finish(launcher, 128 + signal.SIGINT).count("stopped runs/") == 3
    gate.touch()
    do("", command)
    assert starts(tmp_path, "resumed") == [False, True] * 3


def test_another_launch_waits_for_any_seed_of_a_running_group(tmp_path, command, gate):
    command += " --gate open"
    first = started(launch(tmp_path, command=command, workers=1), tmp_path, 3)
    second = launch(tmp_path, "--start-seed", 3, "--num-seeds", 1, command=command)
    assert any("which another launch is running" in line for line in second.stdout)
    gate.touch()
    finish(first), finish(second)
    assert groups(tmp_path) == [[1, 2, 3]]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 9))
def test_every_worker_gets_as_many_groups_as_the_others_while_seeds_last(lengths, workers):
    counts = {(i,) * length: 1 for i, length in enumerate(lengths)}
    balance(counts, workers)
    total = sum(counts.values())
    assert all(count <= len(runs) for runs, count in counts.items())
    assert total % workers == 0 or total == sum(lengths)
    assert total < len(lengths) + workers
