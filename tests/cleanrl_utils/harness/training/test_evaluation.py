"""Evaluations play whole episodes, on the options that were meant, and say what they did."""

import csv
from collections import namedtuple

import gymnasium as gym
import jax
import numpy as np
import pytest
import wild
from launches import tool
from scripts import finish, same
from toy_runs import Run, after_each_iteration, train

from cleanrl_utils.harness.envs import Timestep
from cleanrl_utils.harness.simulators.simulator import MOST_COPIES
from cleanrl_utils.harness.training import evaluation


@pytest.mark.parametrize(
    "env_id, kwargs, max_steps, score, cut",
    [
        ("probes:Count-v0", {"length": -1}, None, 20, True),
        ("probes:Count-v0", {"length": -1, "max_episode_steps": 30}, None, 30, False),
        ("probes:Count-v0", {"length": -1, "max_episode_steps": 10**9}, None, 20, True),
        ("probes:Count-v0", {"length": 7}, 7, 7, False),
        ("MountainCar-v0", {}, None, -200, False),
        ("gymnax/MountainCar-v0", {}, None, -200, False),
    ],
)
def test_only_an_episode_past_every_limit_is_cut(monkeypatch, capsys, env_id, kwargs, max_steps, score, cut):
    monkeypatch.setattr(evaluation, "MAX_STEPS", 20)
    result = train(env_id=env_id, env_kwargs=kwargs, eval_episodes=2, eval_max_steps=max_steps).result
    assert (result["eval_returns"], result["eval_cut"]) == ([score] * 2, [cut] * 2)
    assert ("2 of these 2 episodes had not ended" in capsys.readouterr().out) == cut


def test_an_episode_of_a_year_of_quarter_hours_is_played_whole():
    result = train(env_id="jax_probes:gymnax", env_kwargs={"length": 35_040}, eval_episodes=1).result
    assert (result["eval_returns"], result["eval_cut"]) == ([35_039], [False])


def test_each_episode_can_be_started_again_from_its_seed():
    run = train(env_id="wild:Split-v0", env_kwargs={"pay": None}, eval_episodes=5)
    run.replay("--eval-episodes", 5, "--eval-out", "episodes.csv")
    env = gym.make("wild:Split-v0", pay=None)
    for seed, score in zip(run.result["eval_seeds"], run.result["eval_returns"], strict=True):
        env.reset(seed=seed)
        assert env.step(0)[1] == pytest.approx(score)
    with open("episodes.csv") as file:
        assert [int(row["env_seed"]) for row in csv.DictReader(file)] == run.result["eval_seeds"]


def test_a_flag_that_is_set_only_on_success_gives_the_success_rate():
    run = train(env_id="wild:Modest-v0", log_info=("is_success", "won"), eval_episodes=20)
    rate = np.mean(run.result["eval_returns"])
    assert 0 < rate < 1
    assert run.result["eval_info"] == {"is_success": rate, "won": rate}
    assert run.values("info/is_success") == run.values()


def test_a_missing_number_is_no_zero(monkeypatch):
    """Not even once all that are there are 1."""
    monkeypatch.setattr(wild.Coin, "info", lambda env: {"size": 2.5 if env.lifetime < 9 else 1} if env.coin else {})
    assert set(train(env_id="wild:Coin-v0", log_info=("size",)).values("info/size")) == {2.5, 1}


@pytest.fixture
def with_test_set():
    task = {"env_id": "wild:Split-v0", "env_kwargs": {"pay": 1, "bonus": 10}}
    return train(**task, eval_env_kwargs={"pay": 2}, eval_episodes=2)


def test_evaluations_play_the_test_set_and_training_does_not(with_test_set):
    assert (with_test_set.result["final_return"], with_test_set.result["eval_returns"]) == (11, [12, 12])


def test_a_replay_keeps_the_options_that_are_not_given_again_for_the_same_task(with_test_set):
    replay = with_test_set.replay
    assert "mean 12.00" in replay()
    assert "mean 13.00" in replay("--env-kwargs", '{"pay": 3}')
    assert "mean 2.00" in replay("--eval-env-kwargs", '{"bonus": 0}')
    assert "evaluation" in replay("--env-id", "wild:Coin-v0", "--env-kwargs", "{}")  # which takes no options


@pytest.mark.slow
def test_so_does_enjoy(with_test_set):
    assert "mean 15.00" in finish(tool("enjoy", "run", "--env-kwargs", '{"pay": 5}', cwd="."))


@pytest.mark.parametrize(
    "options, message", [({"split": "test"}, "with --eval-env-kwargs: .*'split'"), ({"size": 3}, r"of \(3,\)")]
)
def test_a_test_set_that_cannot_be_played_is_refused_before_training(options, message):
    Run().refuses(message, env_id="wild:Split-v0", eval_env_kwargs=options, eval_episodes=1)


def test_a_fault_in_the_evaluations_code_shows_before_training():
    Run().edit({"scores = obs @ state.params": "state.weights"}).refuses("weights", AttributeError, eval_episodes=1)


def test_on_a_jax_task_only_the_first_evaluation_compiles_and_the_last_scores_as_if_it_did(caplog):
    with jax.log_compiles(), after_each_iteration(lambda run: run.step == 64 and caplog.clear()):
        run = train(num_seeds=2, eval_episodes=2, eval_frequency=32)
        assert "XLA compilation" not in caplog.text
        replayed = run.seed(2).replay()
        assert "XLA compilation" in caplog.text
    assert f"mean {run.seed(2).values('eval/episodic_return')[-1]:.2f}" in replayed


def test_the_rounds_of_an_evaluation_on_one_python_environment_share_their_program(caplog):
    with jax.log_compiles():
        train(env_id="probes:Count-v0", env_backend="gymnasium", num_envs=1, eval_episodes=3)
    assert caplog.text.count("Compiling jit(play_all)") == 1


def test_environments_may_keep_something_of_their_seeds():
    edits = {
        "(args, seeds))\n": "(args, seeds))\n        self.pay = jnp.array(seeds) % 100\n",
        "timestep._replace(": "timestep._replace(raw_reward=self.pay * timestep.episode_over, ",
    }
    result = Run().edit(edits).train(eval_episodes=2, eval_frequency=64).result
    assert result["eval_returns"] == [seed % 100 for seed in result["eval_seeds"]]


def test_a_field_added_to_the_timestep_leaves_the_evaluation_right():
    richer = namedtuple("Richer", [*Timestep._fields, "alive"])
    edits = {"handle, timestep._replace(": "handle, Richer(*timestep, alive=~timestep.episode_over)._replace("}
    run = Run().edit(edits, Richer=richer).train(env_id="probes:Count-v0", eval_episodes=2)
    assert run.result["eval_returns"] == [3, 3]


def test_the_seed_decides_the_result_and_evaluations_do_not():
    first = train("a", env_id="CartPole-v1", seed=5).state
    assert not same(first.params, train("b", env_id="CartPole-v1").state.params)
    assert same(first, train("c", env_id="CartPole-v1", seed=5, eval_frequency=96, eval_episodes=3).state)


def test_an_evaluation_too_large_for_one_pool_is_played_in_rounds(monkeypatch):
    monkeypatch.setitem(MOST_COPIES, "envpool", 8)
    run = train(env_id="CartPole-v1", env_backend="envpool", num_seeds=2, eval_episodes=7)
    assert len(run.seed(2).result["eval_returns"]) == 7
