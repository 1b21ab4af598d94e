"""The launcher's sweeps in shared processes, with the toy script."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from scripts import ROOT, curves
from toy_runs import RECORD

TASK = ("jax_walk:make",)


@pytest.fixture
def toy(monkeypatch):
    """Makes the command of a copy with these edits."""
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests/support'}")

    def toy(old="", new=""):
        text = (ROOT / "tests/support/toy.py").read_text()
        assert old in text
        Path("idea.py").write_text(text.replace(old, new))
        return f"{shlex.quote(sys.executable)} idea.py"

    return toy


def first_rates():
    """What each finished run says in its config, and what it trained with."""
    folders = sorted(path.parent for path in Path().glob("runs/*/result.json"))
    stated = [json.loads((folder / "config.json").read_text())["flags"]["learning_rate"] for folder in folders]
    assert [curves(folder)["charts/learning_rate"][0, 1] for folder in folders] == pytest.approx(stated)
    return stated


def count_processes():
    """That trained or tried to."""
    return sum(log.read_text().count("backend:") for log in Path().glob("runs/*/log.txt"))


def test_a_sweep_of_a_rate_is_one_process_and_a_bad_value_fails_alone_with_its_cause(do, toy):
    output = do("--num-seeds 2 --sweep learning-rate=1,0.5,fast", toy(), TASK, status=1)
    assert "Processes to start: 1" in output
    assert first_rates() == [0.5, 0.5, 1, 1]
    assert count_processes() == 1
    assert "fast" in next(Path().glob("runs/*fast__1__*/log.txt")).read_text().split("$ ")[-1].partition("\n")[2]


@pytest.mark.slow
def test_a_size_gets_processes_of_its_own_and_added_runs_join_up(do, toy):
    do("--workers 1 --num-seeds 1 --sweep learning-rate=1 num-envs=2", toy(), TASK)
    assert "to start: 2" in do("--workers 1 --num-seeds 2 --sweep learning-rate=1,2 num-envs=2,4", toy(), TASK)
    assert first_rates() == [1] * 4 + [2] * 4
    assert count_processes() == 3


@pytest.mark.slow
def test_a_flag_that_is_read_only_in_real_training_is_read_for_each_value(do, toy):
    command = toy(RECORD, f"{RECORD}            run.folders and open(f'read {{args.learning_rate}}', 'w').close()\n")
    do("--workers 1 --num-seeds 2 --sweep learning-rate=1,2", command, TASK)
    assert sorted(path.name for path in Path().glob("read *")) == ["read 1.0", "read 2.0"]
    assert first_rates() == [1, 1, 2, 2]


@pytest.mark.parametrize("wrapped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_script_that_asks_for_a_flags_type_or_a_wrapper_that_adds_flags_shares_nothing(do, toy, wrapped):
    command = toy(RECORD, f"{RECORD}            isinstance(args.learning_rate, float)\n")
    if wrapped:
        Path("run.sh").write_text('python="$1"; script="$2"; shift 2; "$python" "$script" --num-steps 8 "$@"')
        command = f"sh run.sh {toy()}"
    do("--workers 1 --num-seeds 1 --sweep learning-rate=1,2", command, TASK)
    assert count_processes() == 2
