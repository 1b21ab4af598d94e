"""The launcher's seeds in shared processes."""

import os
import signal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from launches import STAND_IN, grouping_stand_in, groups, launch, starts
from scripts import finish, wait_for

from cleanrl_utils import capacity
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.launch.grouping import keep_busy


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


def test_each_worker_stays_within_its_share_of_the_memory(tmp_path):
    a_third_of_a_share = int(capacity.local_memory(2, []) / 3.5)
    assert a_third_of_a_share < psutil.virtual_memory().total / 7
    finish(launch(tmp_path, "--num-seeds", 12, command=grouping_stand_in(tmp_path, a_third_of_a_share)))
    assert [len(group) for group in groups(tmp_path)] == [3, 3, 3, 3]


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
    pieces = keep_busy(lengths, [1] * len(lengths), workers)
    assert all(count <= length for count, length in zip(pieces, lengths, strict=True))
    assert sum(pieces) % workers == 0 or pieces == lengths
    assert sum(pieces) < len(lengths) + workers


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script first on the PATH."""

    def program(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}")
        (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return program


def test_workers_divide_the_free_memory_of_the_fullest_gpu(program):
    program("nvidia-smi", "echo 80; echo 40")
    assert capacity.local_memory(3, ["0", "1"]) == capacity.USABLE * 20 * 2**20


def test_the_limits_of_enclosing_cgroups_count(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("4000\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    assert capacity.cgroup_limits(tmp_path, tmp_path / "membership") == [4000]


@pytest.mark.parametrize(
    ("options", "megabytes"),
    [({"mem": "8G"}, 8192), ({"mem": "500"}, 500), ({"cpus_per_task": 2}, 600), ({"partition": "big"}, 9000)],
)
def test_slurms_memory_is_the_flags_or_the_partitions_or_the_clusters(program, options, megabytes):
    partitions = "PartitionName=big Default=NO DefMemPerNode=9000\nPartitionName=a Default=YES DefMemPerNode=UNLIMITED"
    program("scontrol", f'if [ "$2" = config ]; then echo "DefMemPerCPU   = 300"; else echo "{partitions}"; fi')
    assert capacity.slurm_memory(options) == capacity.USABLE * megabytes * 2**20


def test_a_size_that_slurm_would_not_take_is_named():
    with pytest.raises(UserError, match="such as 8G or 500M, and not lots"):
        capacity.slurm_memory({"mem": "lots"})
