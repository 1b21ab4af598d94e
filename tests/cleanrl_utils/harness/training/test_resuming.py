"""A resume changes as little as the simulator allows, and loses nothing."""

import random
import shutil
import signal
from contextlib import suppress

import filelock
import gymnasium as gym
import numpy as np
import probes
import pytest
import toy
import wild
from hypothesis import given
from hypothesis import strategies as st
from scripts import SCRIPTS, contents, curves, each, has_goals, is_continuous, offered, plays_games, same
from toy_runs import LOOP, Run, after_each_iteration, at_step, kill, pooled, train

from cleanrl import ppo_cnn
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.training import logger


def assert_resumes_exactly(script, num_seeds=1, **flags):
    flags |= {"num_seeds": num_seeds, "eval_episodes": 1, "eval_frequency": 64}
    train("whole/{seed}", script, **flags)
    Run("parts/{seed}", script, **flags).stop_at(64).train()
    for seed in range(1, num_seeds + 1):
        whole, parts = Run(f"whole/{seed}"), Run(f"parts/{seed}")
        assert len(whole.values()) > 2
        assert same([whole.curves, whole.saved_state], [parts.curves, parts.saved_state])
        assert whole.result | {"seconds": 0} == parts.result | {"seconds": 0}


@pytest.mark.parametrize("num_seeds", [1, 3])  # Three do not divide evenly among the two devices.
def test_a_jax_task_resumes_bit_for_bit(num_seeds):
    assert_resumes_exactly(toy, num_seeds, buffer_rows=3)


@pytest.mark.slow
@each(script for script in SCRIPTS if hasattr(script.Args, "env_backend"))
def test_it_does_in_every_script(script):
    env_id = "gymnax/Pendulum-v1" if is_continuous(script) else "gymnax/CartPole-v1"
    flags = {"env_id": "gymnax/Breakout-MinAtar" if script is ppo_cnn else env_id}
    flags |= {"env_kwargs": {"max_steps_in_episode": 13}}
    flags |= {"env_id": "goals:walk", "env_backend": "jax"} if has_goals(script) else {}
    flags |= {"env_id": "jax_games:AB", "env_kwargs": {}} if plays_games(script) else {}
    assert_resumes_exactly(script, **flags | offered(script, {"action_repeat": 3}))  # It stops within an action.


def test_the_parameters_of_a_curriculum_are_resumed():
    change = "            if run.step == 32:\n                env_state = envs.set_params(env_state, pay=50.0)\n"
    assert_resumes_exactly(Run().edit({LOOP: LOOP + change}).script)


# ---- Simulators that restart ----


def released(over, rows_at_once):
    """The steps and the lengths that are logged of these episodes."""
    rows, copies = over.shape
    lengths = np.zeros(over.shape)
    for row in range(rows):
        lengths[row] = 1 + (lengths[row - 1] * ~over[row - 1] if row else 0)
    order, found = logger.StartOrder(0, copies), []
    for start in range(0, rows, rows_at_once):
        part = slice(start, start + rows_at_once)
        steps = start * copies + over[part].ravel().nonzero()[0] + 1
        found += zip(*order.release(steps.tolist(), lengths[part][over[part]], over[: part.stop].size), strict=True)
    return found


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 9))
def test_episodes_are_logged_in_the_order_in_which_they_began(seed, copies, rows_at_once):
    over = np.random.default_rng(seed).random((40, copies)) < 0.3
    begun, running = [], []
    for copy in range(copies):
        bounds = [0, *(over[:, copy].nonzero()[0] + 1)]
        begun += [(bounds[i], copy, bounds[i + 1] - bounds[i]) for i in range(len(bounds) - 1)]
        running.append((bounds[-1], copy))
    lengths = [length for start, copy, length in sorted(begun) if (start, copy) < min(running)]
    assert released(over, rows_at_once) == list(zip(over.ravel().nonzero()[0] + 1, lengths, strict=False))


def test_an_endless_episode_holds_the_others_back_only_so_long(monkeypatch):
    monkeypatch.setattr(logger, "PATIENCE", 10)
    over = np.tile([False, True], (12, 1))
    assert (len(released(over[:9], 3)), len(released(over, 3))) == (0, 12)


def test_a_restart_of_1024_copies_shows_no_collapse():
    """The agent does not learn, so its episodes are alike throughout, and those after the restart must be too."""
    run = Run(env_id="CartPole-v1", num_envs=1024, num_steps=64, total_timesteps=8 * 65536, learning_rate=0.0)
    run.flags["env_backend"] = "envpool"
    steps, returns = run.stop_at(4 * 65536).train().curves["charts/episodic_return"].T
    level = returns[(steps > 2 * 65536) & (steps <= 4 * 65536)].mean()
    after = returns[steps > 4 * 65536]
    assert len(after) > 5000
    assert np.convolve(after, np.ones(200) / 200, "valid").min() > 0.85 * level
    assert (np.diff(steps) > 0).all()


# ---- Nothing is lost ----


def test_steps_logged_after_the_last_checkpoint_are_logged_once(stopped):
    stopped.kill_at(128)
    assert (stopped.saved_step, len(stopped.steps())) == (64, 4)
    assert stopped.train().values("charts/learning_rate") == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_the_lock_is_taken_before_the_environment_opens(stopped):
    with TrainingRun(stopped.args(), toy.Envs, toy.act), pytest.raises(filelock.Timeout):
        filelock.FileLock(stopped / ".lock", blocking=False).acquire()


def test_a_run_that_finished_in_a_new_folder_meanwhile_is_left_alone():
    run = Run().edit({"        state = run.start(": "        other()\n        state = run.start("}, other=train)
    assert run.fails("another process has trained", total_timesteps=256).steps() == [32, 64, 96, 128]
    assert run.result["steps"] == 128


def test_a_run_that_finished_past_its_checkpoint_is_not_trained_from_that():
    run = train().train(total_timesteps=256, save_model=False)
    run.refuses("no checkpoint to train on from its step 256", total_timesteps=288)


def test_a_renamed_folder_stops_the_run_and_resumes_whole():
    with at_step(64, shutil.move, "run", "moved"):
        assert not Run().fails("was moved or deleted", checkpoint_interval=0.0).path.exists()
    assert train("moved").steps() == [32, 64, 96, 128]


def test_agents_from_after_the_checkpoint_are_set_aside_with_their_steps(monkeypatch):
    run = Run(env_id="wild:Coin-v0", total_timesteps=192, eval_episodes=1, eval_frequency=32, keep_checkpoints=True)
    scores = {32: 5, 128: 9}
    monkeypatch.setattr(wild.Coin, "pay", lambda _: 0)
    with after_each_iteration(lambda now: setattr(wild.Coin, "pay", lambda _: scores.get(now.step, 0))):
        run.stop_at(64).kill_at(160)
        scores[128] = 1
        run.train(keep_checkpoints=False)
    (aside,) = map(Run, run.path.glob("earlier-start-*"))
    assert (run.checkpoint("best")["step"], aside.checkpoint("best")["step"]) == (32, 128)
    assert {path.stem for path in run.path.glob("checkpoints/*")} == {"best", "latest", "step-32", "step-64"}
    assert aside.curves["eval/episodic_return"].tolist() == [[64, 0], [96, 0], [128, 9]]


def test_other_actions_are_refused_and_a_fresh_start_records_them(monkeypatch):
    run = Run(env_id="probes:Count-v0").stop_at(64)
    monkeypatch.setattr(probes.Count, "action_space", gym.spaces.Discrete(2, start=5))
    run.refuses("action space differs")
    shutil.rmtree(run / "checkpoints")
    assert run.train().json("spaces")["action"]["start"] == 5


def test_a_resume_with_other_evaluation_flags_keeps_only_its_evaluations_apart():
    for seed in (1, 2, 3):
        Run("{seed}", env_id="wild:Coin-v0", seed=seed, eval_episodes=1).stop_at(64).train(eval_greedy=seed == 3)
    assert (pooled(".", "--tag", "eval/episodic_return"), pooled(".")) == ([1, 2], [3])


@pytest.mark.parametrize("interrupt, budget, extensions", [(Run.stop_at, 192, 2), (Run.kill_at, 128, 0)])
def test_a_budget_raised_by_mistake_can_be_lowered(interrupt, budget, extensions):
    run = train()
    interrupt(run, 160, total_timesteps=2 * 10**9)
    run.refuses("has reached step", total_timesteps=96)
    assert run.train(total_timesteps=budget).result["steps"] == budget
    assert (len(run.config.get("extensions", [])), pooled(run)) == (extensions, [1])


def speed_points(*folders):
    return {tuple(point) for folder in folders for point in curves(folder).get("charts/SPS", [])}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_commands_loses_what_finished_or_logs_a_step_twice(seed):
    rng, run = random.Random(seed), Run(env_id="wild:Coin-v0", eval_episodes=1, eval_frequency=64)
    finished, logged, set_aside = {}, set(), 0
    for _ in range(25):
        reached = run.saved_step if (run / "checkpoints/latest.msgpack").exists() else 0
        budget = max(32, reached + 32 * rng.choice([-1, 0, 1, 3, 5, 8]))
        flags = {"save_model": rng.random() < 0.85, "checkpoint_interval": rng.choice([0.0, 60.0])}
        ending = rng.choice([lambda: None, lambda: signal.raise_signal(signal.SIGTERM), kill])
        before = contents(run.path)
        try:
            with at_step(reached + 32 * rng.randint(1, 4), ending), suppress(KeyboardInterrupt, SystemExit):
                run.train(total_timesteps=budget, **flags)
        except UserError as refusal:
            assert contents(run.path) == before
            if "no checkpoint to train on" in str(refusal):  # Nothing can follow, so the sequence begins anew.
                shutil.rmtree(run)
                finished, logged = {}, set()
            continue
        now, steps = curves(run.path), run.steps()
        assert all((np.diff(points[:, 0]) > 0).all() for points in now.values())
        assert steps == list(range(32, 32 * len(steps) + 1, 32))
        assert logged <= speed_points(run.path, *run.path.glob("earlier-start-*"))
        logged |= speed_points(run.path)
        if run.is_finished:
            assert run.result["steps"] == steps[-1] == run.steps("eval/episodic_return")[-1]
            finished[(run / "result.json").read_bytes()] = now
        assert set(finished) <= {path.read_bytes() for path in run.path.glob("result*.json")}
        for earlier in finished.values():
            assert all(same(points, now[tag][: len(points)]) for tag, points in earlier.items())
        if (run / "checkpoints/best.msgpack").exists():
            assert run.checkpoint("best")["step"] in run.steps("eval/episodic_return")
        set_aside += len(logged) > len(steps)
    assert set_aside
