"""Brief iterations are logged one behind, which changes nothing in a run's folder."""

import math
import sys

import pytest
from scripts import same
from toy_runs import ITERATED, RECORD, Run, after_each_iteration, at_step, train

from cleanrl_utils.harness import run as harness
from cleanrl_utils.harness.system.errors import Diverged


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(harness, "BRIEF", math.inf)


def test_the_logs_lag_and_end_the_same(monkeypatch):
    lags = []
    with after_each_iteration(lambda run: lags.append(bool(run.unwritten))):
        late = train("late", buffer_rows=3)
        monkeypatch.setattr(harness, "BRIEF", 0)
        prompt = train("prompt", buffer_rows=3)
    assert lags == [False, True, True, True] + [False] * 4
    assert same(late.curves, prompt.curves) and same(late.saved_state, prompt.saved_state)


def test_an_iteration_that_fails_its_checks_is_not_saved():
    blow_up = '    metrics["losses/loss"] /= state.opt_state != 3\n'
    run = Run(checkpoint_interval=0).edit({ITERATED: blow_up + ITERATED}).fails("at step 96: losses/loss", Diverged)
    assert run.saved_step == 64


def test_a_script_that_exits_has_logged_its_last_iteration():
    with at_step(96, sys.exit), pytest.raises(SystemExit):
        train()
    assert Run().steps() == [32, 64, 96]


def test_a_part_of_a_donated_state_can_be_logged():
    run = Run(buffer_rows=3).edit({RECORD: '            metrics["charts/updates"] = state.opt_state\n' + RECORD})
    assert run.train().values("charts/updates") == [1, 2, 3, 4]


def test_what_a_script_logs_itself_follows_the_iteration_before():
    run = Run().edit({RECORD: RECORD + '            run.log(run.step + 1, {"losses/loss": 0.0})\n'}).train()
    assert run.steps("losses/loss") == [32, 33, 64, 65, 96, 97, 128, 129]
