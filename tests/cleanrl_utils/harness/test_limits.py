"""Many seeds against the limits of one process: they run, or are refused before training."""

import json

import pytest
from launches import grouping_stand_in, groups, launch
from scripts import finish, quick, quick_flags, result, start

from cleanrl import ppo
from cleanrl_utils.harness import checks


def ulimit(option):
    return ["sh", "-c", f'ulimit {option}; exec "$@"', "sh"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"num_envs": 4096, "total_timesteps": 10**6}, 16),
        ({"num_envs": 100, "num_steps": 200_000, "total_timesteps": 10**8}, 5),
        ({}, 300),  # Each has a lock, an event file and the launcher's log.
    ],
)
def test_a_script_tells_the_launcher_how_many_seeds_it_takes(tmp_path, monkeypatch, capsys, flags, expected):
    monkeypatch.setenv("CLEANRL_DESCRIBE", "1")
    monkeypatch.setattr(checks, "files_left", lambda: 900)
    with pytest.raises(SystemExit, match="0"):
        ppo.train(quick(ppo, tmp_path, num_seeds=2, **flags))
    assert json.loads(capsys.readouterr().out)["most_seeds"] == expected


@pytest.mark.parametrize("flags", [[], ["--seeds-per-process", 20]])
def test_the_launcher_keeps_to_what_the_script_takes(tmp_path, flags):
    command = f"{grouping_stand_in(tmp_path)} --most-seeds 16"
    output = finish(launch(tmp_path, "--num-seeds", 20, *flags, command=command, workers=1))
    assert [len(group) for group in groups(tmp_path)] == [10, 10]
    assert ("some groups are smaller" in output) == bool(flags)


def test_an_evaluation_too_large_for_one_pool_is_played_in_rounds(tmp_path, monkeypatch):
    monkeypatch.setitem(checks.MOST_COPIES, "envpool", 8)
    ppo.train(quick(ppo, tmp_path, num_seeds=2, eval_episodes=7))
    assert [len(result(folder)["eval_returns"]) for folder in tmp_path.iterdir()] == [7, 7]


def test_more_seeds_than_there_are_files_for_are_refused_in_a_line(tmp_path):
    process = start(ppo.__file__, "--num-seeds", 600, cwd=tmp_path, prefix=ulimit("-n 1024"))
    (line,) = finish(process, 1).splitlines()
    assert "`ulimit -n` allows 1,024" in line
    assert not any(tmp_path.iterdir())


def test_a_soft_limit_on_files_is_raised(tmp_path):
    flags = [*quick_flags(ppo), "--num-seeds", 24, "--total-timesteps", 32]
    finish(start(ppo.__file__, *flags, cwd=tmp_path, prefix=ulimit("-S -n 40")))
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 24


def test_a_launch_makes_groups_that_there_are_files_for(tmp_path):
    flags = ["--num-seeds", 600, "--seeds-per-process", 600]
    finish(launch(tmp_path, *flags, command=grouping_stand_in(tmp_path), workers=1, prefix=ulimit("-n 1024")))
    assert [len(group) for group in groups(tmp_path)] == [300, 300]


def test_more_workers_than_there_are_files_for_are_refused_in_a_line(tmp_path):
    output = finish(launch(tmp_path, "--num-seeds", 100, workers=100, prefix=ulimit("-n 100")), 1)
    assert output.splitlines()[-1].endswith("lower --workers")
    assert not groups(tmp_path)
