import csv
import re

import numpy as np
import pytest
from scripts import named, parse

from benchmark import full_buffers, gpu, speed, sweeps
from benchmark.tasks import Task, script
from cleanrl import rainbow_atari as rainbow


def test_ratios_are_of_medians_against_the_faster_rival():
    speeds = {"ppo.py": [900, 100, 950], "sb3": [50], "sbx": [100], "ppo.py, before": [600]}
    rows = [speed.Measurement("cartpole", k, "3", 1, x, 9000 / x, 500) for k, xs in speeds.items() for x in xs]
    figures = "| ppo.py | 900 (100 to 950) | 9.00 | 10.0 s for 1 | 500 MB |"
    expected = f"{figures} 40x, 1,000 MB: missed; 1.50x before: met |"
    assert speed.table("cartpole", rows).splitlines()[2] == expected


def test_a_goal_may_be_relative_to_another_of_our_scripts():
    rows = [speed.Measurement("dqn", k, "3", 1, x, 1, 500) for k, x in {"dqn.py": 90, "c51.py": 29, "sb3": 1}.items()]
    assert speed.table("dqn", rows).splitlines()[3].endswith("0.33x dqn.py, 1,000 MB: missed |")


@pytest.mark.slow
def test_it_measures_our_scripts_and_sums_their_seeds(tmp_path, monkeypatch):
    monkeypatch.setitem(speed.TASKS, "small", Task("Small", 4096, 1024, script("ppo", "--num-seeds 2", "2 seeds"), {}))
    monkeypatch.setattr(speed, "steps_per_second", lambda clock, warm_up: len(clock))
    speed.main(speed.Args(tasks=("small",), repeats=1, scale=0.5, out=tmp_path / "speed.csv"))
    (row,) = csv.DictReader((tmp_path / "speed.csv").read_text().splitlines())
    assert (row["program"], row["steps"], row["steps_per_second"]) == ("ppo.py, 2 seeds", "2048", "8")
    assert float(row["seconds"]) > 0 < float(row["megabytes"])


def test_the_warm_up_is_not_timed():
    assert speed.steps_per_second([(100, 0.0), (200, 50.0), (300, 51.0), (500, 52.0)], 200) == 150


@pytest.mark.slow
def test_the_gpu_command_runs_on_a_cpu_and_skips_by_name_what_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(gpu.TIMED, "absent", gpu.Case("absent.py", 1, 1, seeds=2))
    monkeypatch.delitem(gpu.LEARNING, "PPO")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert gpu.main(gpu.Args(tasks=("cartpole", "absent"), tiny=True)) == 0
    output = capsys.readouterr().out
    assert re.search(r"\| DQN \| [\d.]+: not judged", output)
    assert re.findall(r"\| cartpole \| (\d+) \| [1-9][\d,]+ \|", output) == ["1", "32"]
    assert re.search(r"\| absent \| 1 \| skipped: .*No module named cleanrl.absent", output)


def test_the_gpu_command_keeps_its_deadline():
    assert gpu.speed_cell(gpu.TIMED["starpilot"], 1, [], tiny=False, deadline=0) == "skipped: out of time"


@pytest.mark.parametrize("name", [*gpu.LEARNING, *gpu.TIMED])
def test_the_gpu_commands_flags_parse(name):
    case = (gpu.LEARNING | gpu.TIMED)[name]
    file, *flags = case.command.split()
    for mode in gpu.MODES.values():
        words = [*flags, *mode, "--num-seeds", case.seeds, "--total-timesteps", case.least_steps]
        assert parse(named(file), words).num_seeds == case.seeds


def test_a_sweeps_ratio_is_of_speeds_whether_it_measured_steps_or_seconds():
    results = {("dqn", "ours"): 300, ("dqn", "release"): 100, ("launch", "ours"): 10, ("forty_seeds", "ours"): 7}
    rows = sweeps.table(sweeps.Measurement(*side, 0, result, 500, "") for side, result in results.items())
    assert rows.splitlines()[2:] == [
        "| dqn.py | 300 steps/s | 100 steps/s | 3.00 | 500 MB | 2.5: met |",
        "| the same, beside one run of 40 seeds | 10.0 s | 7.0 s | 0.70 | 500 MB | 0.8: missed |",
    ]


@pytest.mark.slow
def test_a_buffer_of_a_million_frames_gets_all_of_its_priorities():
    args = rainbow.Args(buffer_size=1_000_000)
    tree = full_buffers.full_rainbow_buffer(args, np.zeros((1, 4, 1, 1), np.uint8)).priorities
    leaves = np.asarray(tree.nodes[tree.leaves :])
    assert np.count_nonzero(leaves) == args.buffer_size
    assert float(tree.nodes[1]) == pytest.approx(leaves.sum(), rel=1e-5)
