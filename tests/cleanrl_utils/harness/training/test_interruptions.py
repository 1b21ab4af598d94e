"""What goes wrong around a run loses nothing, and is said."""

import dataclasses
import errno
import linecache
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st
from scripts import (
    checkpoint,
    curves,
    edited_copy,
    offered,
    parse,
    quick,
    quick_flags,
    result,
    same,
    start,
    stop_at,
)

from cleanrl import dqn, dqn_atari, ppg_procgen, ppo
from cleanrl_utils.analysis import runs
from cleanrl_utils.harness import memory
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.storage import packing
from cleanrl_utils.harness.storage.checkpoints import read_checkpoint, write_checkpoint
from cleanrl_utils.harness.storage.restoring import restore_state
from cleanrl_utils.harness.system import ram
from cleanrl_utils.harness.system.signals import StopRequest

SMALL = {"hidden_sizes": (8,), "env_id": "probes:Count-v0"}  # Its programs come from the compilation cache.


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch, stop_at(64, patch):
        ppo.train(quick(ppo, folder, **SMALL))
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    shutil.copytree(stopped_once, tmp_path, dirs_exist_ok=True)
    return quick(ppo, tmp_path, **SMALL)


def test_without_its_checkpoint_a_run_starts_again_and_keeps_the_old_curves(stopped, tmp_path, capsys):
    shutil.rmtree(tmp_path / "checkpoints")
    ppo.train(stopped)
    (aside,) = tmp_path.glob("earlier-start-*")
    assert f"it starts again. The earlier curves are in {aside}" in capsys.readouterr().out
    assert curves(aside)["charts/SPS"][:, 0].tolist() == [32, 64]
    assert curves(tmp_path)["charts/SPS"][:, 0].tolist() == [32, 64, 96, 128]
    assert runs.find_folders([tmp_path]) == [tmp_path]


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 300)], ids=["deleted", "cut"])
def test_a_harmed_event_file_is_warned_of(stopped, tmp_path, capsys, harm):
    (events,) = tmp_path.glob("events.*")
    harm(events)
    ppo.train(stopped)
    assert f"Resuming at step 64.\nwarning: {events} has been cut or deleted" in capsys.readouterr().out


def test_a_full_disk_ends_in_a_line_and_spares_the_checkpoint(stopped, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr("cleanrl_utils.harness.command.parse_flags", lambda *_: stopped)
    with pytest.raises(SystemExit, match=r"^error: cannot write: .*No space left on device.*$"):
        main(ppo.Args, ppo.train)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["latest.msgpack"]
    assert checkpoint(tmp_path)["step"] == 64


@pytest.fixture
def hang_ups():
    """Sets what a hang-up does to this process, which may itself run under nohup."""
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield partial(signal.signal, signal.SIGHUP)
    signal.signal(signal.SIGHUP, earlier)


def test_a_hang_up_is_ignored_under_nohup(hang_ups):
    hang_ups(signal.SIG_IGN)
    with StopRequest() as request:
        request.listen()
        signal.raise_signal(signal.SIGHUP)
    assert request.exit_status == 0


def test_a_hang_up_is_obeyed_with_a_checkpoint_and_recorded_as_pre_empted(stopped, tmp_path, monkeypatch, hang_ups):
    calls = []

    class Tracker:
        def __getattr__(self, name):
            return lambda *_, **options: calls.append((name, options.get("exit_code")))

    record = TrainingRun.record
    monkeypatch.setattr(TrainingRun, "record", lambda *a: (record(*a), signal.raise_signal(signal.SIGHUP)))
    monkeypatch.setattr("wandb.init", lambda **_: Tracker())
    with pytest.raises(SystemExit, match="129"):
        ppo.train(dataclasses.replace(stopped, track=True))
    assert checkpoint(tmp_path)["step"] == 96
    assert calls[-2:] == [("mark_preempting", None), ("finish", 129)]


def test_a_run_whose_reader_has_gone_saves_and_stops(tmp_path):
    flags = [*quick_flags(ppo), "--total-timesteps", 10**8, "--eval-frequency", 64, "--eval-episodes", 1]
    process = start(ppo.__file__, *flags, "--run-dir", tmp_path, cwd=tmp_path)
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(timeout=300) == 128 + signal.SIGPIPE
    assert checkpoint(tmp_path)["step"] == curves(tmp_path)["charts/SPS"][-1, 0]


def test_an_interrupt_before_training_ends_quietly(monkeypatch):
    monkeypatch.setattr("sys.argv", ["ppo.py"])
    with pytest.raises(SystemExit, match="130"):
        main(ppo.Args, lambda _: signal.raise_signal(signal.SIGINT))


def test_a_users_metric_that_is_nan_is_left_out(tmp_path):
    line = "    metrics['charts/mine'] = episodes.returns.mean(where=episodes.over)\n    return state, env_state, ep"
    idea = edited_copy(ppo, tmp_path, {"    return state, env_state, ep": line})
    idea.train(quick(idea, tmp_path / "run", env_kwargs={"length": 40}, **SMALL))
    assert curves(tmp_path / "run")["charts/mine"].tolist() == [[96, 40]]


def test_a_cell_of_a_notebook_trains_off_the_main_thread(tmp_path, monkeypatch):
    source, cell = Path(ppo.__file__).read_text(), {"__name__": "builtins"}
    typed = source.partition("if __name__")[0] + "state = train(Args())"
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(typed), None, typed.splitlines(True), "<cell-1>"))
    exec(compile(source, "<cell-1>", "exec"), cell)
    args = cell["Args"](**vars(quick(ppo, tmp_path, **SMALL)) | {"exp_name": ""})
    with ThreadPoolExecutor() as pool:
        pool.submit(cell["train"], args).result()
    assert (args.exp_name, result(tmp_path)["steps"]) == ("notebook", 128)
    assert (tmp_path / "script.py").read_text() == source


def test_a_budget_may_end_inside_an_iteration_or_before_learning(tmp_path, capsys):
    flags = ["--learning-starts", 200, "--total-timesteps", 205, "--eval-episodes", 0, "--env-id", "probes:Count-v0"]
    dqn.train(parse(dqn, [*flags, "--run-dir", tmp_path]))
    assert curves(tmp_path)["charts/SPS"][:, 0].tolist() == [100, 200, 205]
    assert "the budget ended before learning started" in capsys.readouterr().out
    state = dqn.train(parse(dqn, [*flags, "--run-dir", tmp_path, "--total-timesteps", 305]))
    assert optax.tree.get(state.q.opt_state, "count") == len(range(210, 305, 10))


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (dqn_atari, {"num_envs": 1, "num_steps": 100, "learning_starts": 10, "total_timesteps": 16, "buffer_size": 10}),
        (ppg_procgen, {"num_envs": 1, "n_iteration": 1, "num_aux_rollouts": 4, "total_timesteps": 16}),
    ],
    ids=["dqn_atari", "ppg"],
)
def test_cleanrls_short_commands_learn(script, probe, tmp_path, flags):
    script.train(probe("Count", **offered(script, flags)))
    assert {"losses/td_loss", "losses/aux/kl_loss"} & set(curves(tmp_path))
    assert result(tmp_path)["steps"] == 16


@given(st.integers(0, 9), st.sampled_from([1, 2]))
def test_large_arrays_are_written_in_flaxs_format_and_read_back_in_place(tmp_path_factory, seed, num_seeds):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("pieces")
    rows = 20 + seed % 2
    states = [
        {
            "buffer": {"obs": rng.random((rows, 7), np.float32), "over": rng.random(99) < 0.5},
            "none": None,
            "n": np.int32(i),
        }
        for i in range(num_seeds)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "PIECE", 64)
        for i, state in enumerate(states):
            write_checkpoint(folder / str(i), {"recent": [[1.5, 2]]}, state)
    assert same(serialization.msgpack_restore((folder / "0").read_bytes())["state"], states[0])
    saved = [read_checkpoint(folder / str(i))["state"] for i in range(num_seeds)]
    assert isinstance(saved[0]["buffer"]["obs"], packing.StoredArray)
    whole = jax.tree.map(lambda *x: np.stack(x) if num_seeds > 1 else x[0], *states)
    assert same(restore_state(jax.device_put(jax.tree.map(np.zeros_like, whole)), saved, folder), whole)


@pytest.mark.parametrize(
    ("limit", "name"),
    [("cgroup", "this container or job"), ("slurm", "this container or job"), ("ulimit", "ulimit -v")],
)
def test_the_memory_check_heeds_every_limit(monkeypatch, limit, name):
    memory.check_buffer_fits(dqn.Args(), 10**9)
    earlier = resource.getrlimit(resource.RLIMIT_AS)
    if limit == "cgroup":
        monkeypatch.setattr(ram, "cgroup_limits", lambda: [10**9])
    elif limit == "slurm":
        monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000")
    else:
        resource.setrlimit(resource.RLIMIT_AS, (ram.psutil.Process().memory_info().vms + 10**9, earlier[1]))
    try:
        with pytest.raises(UserError, match=f"{name}.*lower --buffer-size"):
            memory.check_buffer_fits(dqn.Args(), 10**9)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, earlier)
