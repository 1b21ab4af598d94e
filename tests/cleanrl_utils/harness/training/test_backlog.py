"""Logging short iterations late changes nothing that a user sees."""

import pytest
from scripts import checkpoint, curves, edited_copy, quick, result, same

from cleanrl import dqn, ppo
from cleanrl_utils.harness.errors import Diverged
from cleanrl_utils.harness.training import backlog

RECORD = "            run.record(state, episodes, metrics, env_state)\n"
LONG = {"total_timesteps": 32 * 30}


@pytest.fixture(autouse=True)
def every_iteration_is_short(monkeypatch):
    monkeypatch.setattr(backlog, "SHORT_ITERATION", 1000)


def logs(folder):
    return {tag: x for tag, x in curves(folder).items() if "SPS" not in tag}


def test_the_curves_are_those_of_logging_at_once(tmp_path, monkeypatch):
    script = edited_copy(dqn, tmp_path, {RECORD: f"{RECORD}            WAITING.append(len(run.backlog.waiting))\n"})
    flags = LONG | {"eval_episodes": 1, "eval_frequency": 700}
    script.WAITING = []
    script.train(quick(script, tmp_path / "late", **flags))
    assert max(script.WAITING) == backlog.AHEAD + backlog.MOST_AT_ONCE - 1
    monkeypatch.setattr(backlog, "SHORT_ITERATION", 0)
    script.WAITING = []
    script.train(quick(script, tmp_path / "at once", **flags))
    assert max(script.WAITING) == 0
    assert same(logs(tmp_path / "late"), logs(tmp_path / "at once"))


@pytest.mark.parametrize(("script", "waits"), [(dqn, True), (ppo, False)])
def test_a_large_state_is_kept_only_if_it_is_donated(script, waits, tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "LARGE_STATE", 100)
    script = edited_copy(script, tmp_path, {RECORD: f"{RECORD}            WAITING.append(len(run.backlog.waiting))\n"})
    script.WAITING = []
    script.train(quick(script, tmp_path / "run"))
    assert any(script.WAITING) == waits


def test_a_break_ends_the_run_at_the_step_that_it_saw(tmp_path):
    script = edited_copy(ppo, tmp_path, {RECORD: f"{RECORD}            if run.step == 160:\n                break\n"})
    state = script.train(quick(script, tmp_path / "run", **LONG))
    assert curves(tmp_path / "run")["losses/loss"][:, 0].tolist() == [32, 64, 96, 128, 160]
    assert result(tmp_path / "run")["steps"] == 160
    assert same(checkpoint(tmp_path / "run")["state"]["params"], state.params)


def test_an_exception_loses_no_iteration(tmp_path):
    script = edited_copy(ppo, tmp_path, {RECORD: f"{RECORD}            assert run.step < 160\n"})
    with pytest.raises(AssertionError):
        script.train(quick(script, tmp_path / "run", **LONG))
    assert curves(tmp_path / "run")["losses/loss"][-1, 0] == checkpoint(tmp_path / "run")["step"] == 160


@pytest.mark.parametrize("then", ["pass", "assert run.step < 192", "run.save()"])
def test_a_divergence_is_never_saved(then, tmp_path):
    poison = "            metrics['losses/loss'] += jnp.inf if run.step == 128 else 0\n"
    script = edited_copy(ppo, tmp_path, {RECORD: f"{poison}{RECORD}            {then}\n"})
    with pytest.raises((Diverged, AssertionError)) as raised:
        script.train(quick(script, tmp_path / "run", **LONG))
    assert "assert" in then or str(raised.value) == "not finite at step 160: losses/loss"
    assert not (tmp_path / "run/checkpoints/latest.msgpack").exists() or checkpoint(tmp_path / "run")["step"] == 128


@pytest.mark.parametrize("metric", ["state.buffer.added", "np.add(COUNT, 1, out=COUNT)"])
def test_a_metric_that_the_next_iteration_changes_is_logged_as_it_was(metric, tmp_path):
    own = f"            metrics['own'] = {metric}\n            SEEN.append(float(metrics['own']))\n"
    edits = {RECORD: own + RECORD, "def train(": "SEEN, COUNT = [], np.zeros(())\n\n\ndef train("}
    script = edited_copy(dqn, tmp_path, edits)
    script.train(quick(script, tmp_path / "run", **LONG))
    assert curves(tmp_path / "run")["own"][:, 1].tolist() == script.SEEN
