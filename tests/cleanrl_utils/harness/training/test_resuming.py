"""A resume changes as little as the simulator allows, and loses nothing."""

import dataclasses
import json
import random
import shutil
import signal
from contextlib import suppress

import filelock
import gymnasium as gym
import numpy as np
import probes
import pytest
from hypothesis import given
from hypothesis import strategies as st
from projects import config
from scripts import (
    SCRIPTS,
    checkpoint,
    contents,
    curves,
    edited_copy,
    has_goals,
    is_continuous,
    offered,
    one_score,
    plays_games,
    quick,
    result,
    same,
    stop_at,
)
from selection import slow_except

from cleanrl import dqn, ppo, ppo_cnn
from cleanrl_utils.analysis.experiments import read_experiments
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.storage.checkpoints import read_checkpoint
from cleanrl_utils.harness.storage.folder import peek
from cleanrl_utils.harness.training import episode_order
from cleanrl_utils.harness.training.evaluation import Evaluator
from cleanrl_utils.harness.training.logger import Logger

SMALL = {"hidden_sizes": (8,), "env_id": "probes:Count-v0"}
TAKE_JAX = [script for script in SCRIPTS if hasattr(script.Args, "env_backend")]


def learning_curves(folder):
    return {tag: points for tag, points in curves(folder).items() if "SPS" not in tag}


def assert_resumes_exactly(script, args, tmp_path, monkeypatch):
    script.train(dataclasses.replace(args, run_dir=str(tmp_path / "whole")))
    args = dataclasses.replace(args, run_dir=str(tmp_path / "parts"))
    with stop_at(64, monkeypatch):
        script.train(args)
    script.train(args)
    seeds = [f"seed-{seed + 1}" for seed in range(args.num_seeds)] if args.num_seeds > 1 else [""]
    for seed in seeds:
        whole, parts = tmp_path / "whole" / seed, tmp_path / "parts" / seed
        assert len(curves(whole)["charts/episodic_return"]) > 2
        assert same(learning_curves(whole), learning_curves(parts))
        assert same(checkpoint(whole)["state"], checkpoint(parts)["state"])
        assert result(whole) | {"seconds": 0} == result(parts) | {"seconds": 0}


@pytest.mark.parametrize("script", slow_except(TAKE_JAX, quick=[ppo]))
def test_a_jax_task_resumes_bit_for_bit(script, tmp_path, monkeypatch, num_seeds=1):
    env_id = "gymnax/Pendulum-v1" if is_continuous(script) else "gymnax/CartPole-v1"
    flags = {"env_id": "gymnax/Breakout-MinAtar" if script is ppo_cnn else env_id, "num_seeds": num_seeds}
    flags |= {"env_kwargs": {"max_steps_in_episode": 13}, "eval_episodes": 1, "eval_frequency": 64}
    flags |= {"env_id": "goals:walk", "env_backend": "jax"} if has_goals(script) else {}
    flags |= {"env_id": "jax_games:AB", "env_backend": "jax", "env_kwargs": {}} if plays_games(script) else {}
    flags |= offered(script, {"action_repeat": 3})  # so that it stops in the middle of an action
    assert_resumes_exactly(script, quick(script, tmp_path, **flags), tmp_path, monkeypatch)


@pytest.mark.parametrize("script", slow_except([ppo, dqn], quick=[]))
def test_many_seeds_do_too(script, tmp_path, monkeypatch):
    test_a_jax_task_resumes_bit_for_bit(script, tmp_path, monkeypatch, num_seeds=3)


@pytest.mark.slow
def test_the_parameters_of_a_curriculum_are_resumed(tmp_path, monkeypatch):
    line = "            state, env_state, episodes, metrics = compiled"
    change = "            if run.step == 32:\n                env_state = envs.set_params(env_state, gravity=50.0)\n"
    idea = edited_copy(ppo, tmp_path, {line: change + line})
    assert_resumes_exactly(idea, quick(idea, tmp_path, env_id="gymnax/CartPole-v1"), tmp_path, monkeypatch)


# ---- Simulators that restart ----


def released(over, rows_at_once):
    """The steps and the lengths that are logged of these episodes."""
    rows, copies = over.shape
    lengths = np.zeros(over.shape)
    for row in range(rows):
        lengths[row] = 1 + (lengths[row - 1] * ~over[row - 1] if row else 0)
    order, found = episode_order.StartOrder(copies, 1), []
    for start in range(0, rows, rows_at_once):
        part = slice(start, start + rows_at_once)
        steps = start * copies + over[part].ravel().nonzero()[0] + 1
        found.append(np.column_stack(order.release(over[part].ravel(), steps, lengths[part][over[part]][:, None])))
    return np.vstack(found)


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 9))
def test_episodes_are_logged_in_the_order_in_which_they_began(seed, copies, rows_at_once):
    over = np.random.default_rng(seed).random((40, copies)) < 0.3
    begun, running = [], []
    for copy in range(copies):
        bounds = [0, *(over[:, copy].nonzero()[0] + 1)]
        begun += [(bounds[i], copy, bounds[i + 1] - bounds[i]) for i in range(len(bounds) - 1)]
        running.append(bounds[-1])
    lengths = [length for start, _, length in sorted(begun) if start < min(running)]
    steps = (over.ravel().nonzero()[0] + 1)[: len(lengths)]
    assert released(over, rows_at_once).T.tolist() == [steps.tolist(), lengths]


def test_an_endless_episode_holds_the_others_back_only_so_long(monkeypatch):
    monkeypatch.setattr(episode_order, "PATIENCE", 10)
    over = np.tile([True, False], (12, 1))
    assert (len(released(over[:9], 3)), len(released(over, 3))) == (0, 12)


@pytest.mark.slow
def test_a_restart_of_1024_copies_shows_no_collapse(tmp_path, monkeypatch, optimised):
    """The agent does not learn, so its episodes are alike throughout, and those after the restart must be too."""
    flags = {"num_envs": 1024, "num_steps": 64, "total_timesteps": 8 * 65536, "learning_rate": 0.0}
    args = quick(ppo, tmp_path, **flags)
    with stop_at(4 * 65536, monkeypatch):
        ppo.train(args)
    ppo.train(args)
    steps, returns = curves(tmp_path)["charts/episodic_return"].T
    level = returns[(steps > 2 * 65536) & (steps <= 4 * 65536)].mean()
    after = returns[steps > 4 * 65536]
    assert len(after) > 5000
    assert np.convolve(after, np.ones(200) / 200, "valid").min() > 0.85 * level
    assert (np.diff(steps) > 0).all()


class Crashing(probes.Count):
    def act(self, action):
        if self.lifetime == 41:
            raise ConnectionError("gone")
        return super().act(action)


gym.register("Crashing-v0", Crashing)


def test_a_failed_environment_leaves_no_invented_transition(tmp_path, capsys):
    with pytest.raises(ConnectionError):
        dqn.train(quick(dqn, tmp_path, env_id="Crashing-v0", checkpoint_interval=0.0))
    saved = checkpoint(tmp_path)
    buffer = saved["state"]["buffer"]
    assert (saved["step"], buffer["added"]) == (96, 72)
    assert (buffer["rows"]["reward"][:72] == 1).all()


# ---- Nothing is lost ----


@pytest.fixture
def args(tmp_path):
    return quick(ppo, tmp_path / "run", **SMALL)


class Killed(BaseException):
    """Ends a run without a chance to save."""


def interrupt(args, monkeypatch, step, how):
    record = TrainingRun.record

    def record_and_stop(run, *results):
        record(run, *results)
        if run.step == step and how == "kill":
            run.writer.for_each(Logger.flush)
            raise Killed
        if run.step == step:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, suppress(Killed, SystemExit):
        patch.setattr(TrainingRun, "record", record_and_stop)
        ppo.train(args)


@pytest.fixture
def scores(monkeypatch):
    """Evaluations score what this says for their step, or else 0."""
    by_step = {}
    monkeypatch.setattr(Evaluator, "evaluate", lambda *_, step, **__: one_score(by_step.get(step, 0.0)))
    return by_step


def test_the_lock_is_taken_before_the_environment_opens(args, tmp_path, monkeypatch):
    with stop_at(64, monkeypatch):
        ppo.train(args)
    with TrainingRun(args, ppo.Envs, ppo.act), pytest.raises(filelock.Timeout):
        filelock.FileLock(tmp_path / "run/.lock", blocking=False).acquire()


def test_a_run_that_finished_in_a_new_folder_meanwhile_is_left_alone(args, tmp_path, monkeypatch):
    begin = TrainingRun.start

    def start_late(run, *state):
        monkeypatch.setattr(TrainingRun, "start", begin)
        ppo.train(args)
        return begin(run, *state)

    monkeypatch.setattr(TrainingRun, "start", start_late)
    with pytest.raises(UserError, match="another process has trained"):
        ppo.train(dataclasses.replace(args, total_timesteps=256))
    assert (result(tmp_path / "run")["steps"], len(curves(tmp_path / "run")["charts/SPS"])) == (128, 4)


def test_a_run_that_finished_past_its_checkpoint_is_not_trained_from_that(args, tmp_path):
    ppo.train(args)
    ppo.train(dataclasses.replace(args, total_timesteps=256, save_model=False))
    before = contents(tmp_path)
    with pytest.raises(UserError, match="no checkpoint to train on from its step 256"):
        ppo.train(dataclasses.replace(args, total_timesteps=288))
    assert contents(tmp_path) == before


def test_a_renamed_folder_stops_the_run_and_resumes_whole(args, tmp_path, monkeypatch):
    record = TrainingRun.record

    def record_and_move(run, *results):
        record(run, *results)
        if run.step == 64:
            (tmp_path / "run").rename(tmp_path / "moved")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="was moved or deleted"):
        patch.setattr(TrainingRun, "record", record_and_move)
        ppo.train(dataclasses.replace(args, checkpoint_interval=0.0))
    assert not (tmp_path / "run").exists()
    ppo.train(dataclasses.replace(args, run_dir=str(tmp_path / "moved")))
    assert curves(tmp_path / "moved")["charts/SPS"][:, 0].tolist() == [32, 64, 96, 128]


def test_agents_from_after_the_checkpoint_are_set_aside_with_their_steps(args, tmp_path, monkeypatch, scores):
    args = dataclasses.replace(args, total_timesteps=192, eval_episodes=1, eval_frequency=32, keep_checkpoints=True)
    scores |= {32: 5.0, 128: 9.0}
    interrupt(args, monkeypatch, 64, "signal")
    interrupt(args, monkeypatch, 160, "kill")
    scores[128] = 1.0
    ppo.train(dataclasses.replace(args, keep_checkpoints=False))
    (aside,) = tmp_path.glob("run/earlier-start-*")
    assert read_checkpoint(tmp_path / "run/checkpoints/best.msgpack")["step"] == 32
    assert read_checkpoint(aside / "checkpoints/best.msgpack")["step"] == 128
    kept = sorted(path.stem for path in tmp_path.glob("run/checkpoints/*"))
    assert kept == ["best", "latest", "step-32", "step-64"]
    assert curves(aside)["eval/episodic_return"].tolist() == [[64, 0], [96, 0], [128, 9]]


def test_other_actions_are_refused_and_a_fresh_start_records_them(args, tmp_path, monkeypatch):
    with stop_at(64, monkeypatch):
        ppo.train(args)
    monkeypatch.setattr(probes.Count, "action_space", gym.spaces.Discrete(2, start=5), raising=False)
    with pytest.raises(UserError, match="action space differs"):
        ppo.train(args)
    shutil.rmtree(tmp_path / "run/checkpoints")
    ppo.train(args)
    assert json.loads((tmp_path / "run/spaces.json").read_text())["action"]["start"] == 5


def test_a_resume_with_other_evaluation_flags_keeps_only_its_evaluations_apart(args, tmp_path, monkeypatch, scores):
    for seed in (1, 2, 3):
        own = dataclasses.replace(args, seed=seed, run_dir=str(tmp_path / "{seed}"), eval_episodes=1)
        interrupt(own, monkeypatch, 64, "signal")
        ppo.train(dataclasses.replace(own, eval_greedy=seed == 3))
    for tag, sizes in [("eval/episodic_return", [1, 2]), ("charts/episodic_return", [3])]:
        assert sorted(experiment.size() for experiment in read_experiments([tmp_path], tag, 1, False, [])) == sizes


@pytest.mark.parametrize(("how", "budget", "extensions"), [("signal", 192, 2), ("kill", 128, 0)])
def test_a_budget_raised_by_mistake_can_be_lowered(args, tmp_path, monkeypatch, how, budget, extensions):
    ppo.train(args)
    interrupt(dataclasses.replace(args, total_timesteps=2 * 10**9), monkeypatch, 160, how)
    with pytest.raises(UserError, match="has reached step"):
        ppo.train(dataclasses.replace(args, total_timesteps=96))
    ppo.train(dataclasses.replace(args, total_timesteps=budget))
    assert result(tmp_path / "run")["steps"] == budget
    assert len(config(tmp_path / "run").get("extensions", [])) == extensions
    assert read_experiments([tmp_path], "charts/episodic_return", 1, False, [])[0].size() == 1


def test_one_seed_does_not_train_into_a_groups_folder(args, tmp_path):
    ppo.train(dataclasses.replace(args, run_dir=str(tmp_path / "run/seed-{seed}")))
    assert (tmp_path / "run/seed-1/result.json").exists()
    with pytest.raises(UserError, match="holds the folders of several seeds"):
        ppo.train(args)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_no_sequence_of_commands_loses_what_finished_or_logs_a_step_twice(args, tmp_path, monkeypatch, scores, seed):
    rng, folder = random.Random(seed), tmp_path / "run"
    compiled = {}
    jit = TrainingRun.jit
    # On a JAX task the iteration is the same in every start, so it is compiled once.
    monkeypatch.setattr(TrainingRun, "jit", lambda run, *fixed: compiled.setdefault("it", jit(run, *fixed)))
    args = dataclasses.replace(args, env_id="jax_probes:gymnax", env_backend="jax", eval_episodes=1, eval_frequency=64)
    finished, logged, set_aside = {}, set(), 0
    for _ in range(25):
        reached = peek(folder).step
        budget = max(32, reached + 32 * rng.choice([-1, 0, 1, 3, 5, 8]))
        flags = {"save_model": rng.random() < 0.85, "checkpoint_interval": rng.choice([0.0, 60.0])}
        how = rng.choice(["train", "signal", "kill"])
        stop = 0 if how == "train" else reached + 32 * rng.randint(1, 4)
        before = contents(tmp_path)
        try:
            interrupt(dataclasses.replace(args, total_timesteps=budget, **flags), monkeypatch, stop, how)
        except UserError as refusal:
            assert contents(tmp_path) == before
            if "no checkpoint to train on" in str(refusal):  # Nothing can follow, so the sequence begins anew.
                shutil.rmtree(folder)
                finished, logged = {}, set()
            continue
        now = curves(folder)
        assert all((np.diff(points[:, 0]) > 0).all() for points in now.values())
        steps = now["charts/SPS"][:, 0].tolist()
        assert steps == list(range(32, 32 * len(steps) + 1, 32))
        assert logged <= {step for place in [folder, *folder.glob("earlier-start-*")] for step in speed_points(place)}
        logged |= speed_points(folder)
        if (folder / "result.json").exists():
            assert result(folder)["steps"] == steps[-1] == now["eval/episodic_return"][-1, 0]
            finished[(folder / "result.json").read_bytes()] = now
        assert set(finished) <= {path.read_bytes() for path in folder.glob("result*.json")}
        for earlier in finished.values():
            assert all(same(points, now[tag][: len(points)]) for tag, points in earlier.items())
        if (best := folder / "checkpoints/best.msgpack").exists():
            assert read_checkpoint(best)["step"] in now["eval/episodic_return"][:, 0]
        set_aside += len(logged) > len(steps)
    assert set_aside


def speed_points(folder):
    return set(map(tuple, curves(folder).get("charts/SPS", np.zeros((0, 2))).tolist()))
