"""The launcher's seeds in shared processes."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launches import STAND_IN, grouping_stand_in, groups, launch, starts
from scripts import finish, wait_for

from cleanrl_utils.launch.grouping import balance


@pytest.fixture
def command(tmp_path):
    yield grouping_stand_in(tmp_path)
    (tmp_path / "open").touch()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], [[1, 2], [3, 4, 5]]),
        (["--env-ids", "B"], [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5]]),
        (["--seeds-per-process", 5], [[1, 2, 3, 4, 5]]),
        (["--seeds-per-process", 2], [[1], [2, 3], [4, 5]]),
        (["--seeds-per-process", 1], [[1], [2], [3], [4], [5]]),
    ],
)
def test_seeds_share_processes_as_the_workers_and_the_flag_allow(tmp_path, command, flags, expected):
    finish(launch(tmp_path, "--num-seeds", 5, *flags, command=command))
    assert groups(tmp_path) == expected


@pytest.mark.parametrize(
    ("megabytes", "flags", "sizes"),
    [
        (64, ["--num-seeds", 8], [4, 4]),
        (65, ["--num-seeds", 8], [2, 3, 3]),
        (300, ["--num-seeds", 2], [1, 1]),
        (1, ["--num-seeds", 32], [32]),
        (1, ["--num-seeds", 33], [16, 17]),
        (300, ["--num-seeds", 33, "--seeds-per-process", 33], [33]),
    ],
)
def test_a_process_takes_32_seeds_and_256_megabytes_unless_the_flag_says_more(tmp_path, megabytes, flags, sizes):
    finish(launch(tmp_path, *flags, command=grouping_stand_in(tmp_path, megabytes * 10**6), workers=1))
    assert [len(group) for group in groups(tmp_path)] == sizes


def test_a_script_that_cannot_group_runs_its_seeds_singly(tmp_path):
    output = finish(launch(tmp_path, "--seeds-per-process", 3, command=grouping_stand_in(tmp_path, 0)))
    assert groups(tmp_path) == [[1], [2], [3]]
    assert "no seeds can share a process" in output


def test_another_program_is_not_asked(tmp_path):
    finish(launch(tmp_path, command=f"{STAND_IN} --bytes-per-seed 1", workers=1))
    assert not (tmp_path / "questions").exists()


def test_a_sweep_asks_again_for_a_size_but_not_for_a_rate(tmp_path, command):
    finish(launch(tmp_path, "--sweep", "rate=1e-3,0.5", "size=1e3,2", command=command))
    assert len((tmp_path / "questions").read_text().splitlines()) == 2
    assert groups(tmp_path) == [[1, 2, 3]] * 4


def test_added_seeds_alone_are_run_whatever_the_grouping_was(tmp_path, command):
    finish(launch(tmp_path, "--start-seed", 3, "--num-seeds", 2, "--seeds-per-process", 1, command=command))
    finish(launch(tmp_path, "--num-seeds", 7, command=command))
    assert groups(tmp_path) == [[1, 2], [3], [4], [5, 6, 7]]


def test_a_seed_fails_alone_and_its_log_leads_to_the_output(tmp_path, command):
    output = finish(launch(tmp_path, command=f"{command} --fail-seed 2", workers=1), 1)
    (log,) = tmp_path.glob("runs/*__2__*/log.txt")
    assert (output.count("FAILED"), output.count("the last words")) == (1, 1)
    assert f"FAILED {log.parent.relative_to(tmp_path)}" in output
    assert "the last words" in (log.parent / log.read_text().split()[-1]).read_text()


def test_a_stopped_group_resumes(tmp_path, command):
    launcher = launch(tmp_path, command=f"{command} --gate open", workers=1)
    wait_for(lambda: len(starts(tmp_path)) == 3, launcher)
    launcher.send_signal(signal.SIGINT)
    assert finish(launcher, 128 + signal.SIGINT).count("stopped runs/") == 3
    (tmp_path / "open").touch()
    finish(launch(tmp_path, command=f"{command} --gate open", workers=1))
    assert [record["resumed"] for record in starts(tmp_path)] == [False, True] * 3


def test_another_launch_waits_for_any_seed_of_a_running_group(tmp_path, command):
    first = launch(tmp_path, command=f"{command} --gate open", workers=1)
    wait_for(lambda: len(starts(tmp_path)) == 3, first)
    second = launch(tmp_path, "--start-seed", 3, "--num-seeds", 1, command=f"{command} --gate open")
    assert any("which another launch is running" in line for line in second.stdout)
    (tmp_path / "open").touch()
    finish(first), finish(second)
    assert groups(tmp_path) == [[1, 2, 3]]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 9))
def test_every_worker_gets_as_many_groups_as_the_others_while_seeds_last(lengths, workers):
    counts = balance(lengths, [1] * len(lengths), workers)
    assert all(count <= length for count, length in zip(counts, lengths, strict=True))
    assert sum(counts) % workers == 0 or counts == lengths
    assert sum(counts) < len(lengths) + workers
