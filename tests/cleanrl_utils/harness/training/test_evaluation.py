"""Evaluations play whole episodes, on the options that were meant, and say what they did."""

import csv
import dataclasses
import json

import gymnasium as gym
import jax
import numpy as np
import pytest
from launches import tool
from scripts import curves, finish, parse, play, quick, result, same

from cleanrl import ppo
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.simulators.envpool import envpool_simulator
from cleanrl_utils.harness.simulators.reuse import Reuse
from cleanrl_utils.harness.training import evaluation
from cleanrl_utils.harness.training.evaluation import Evaluator
from cleanrl_utils.harness.training.info import EpisodeInfo


def train(folder, env, kwargs=None, **flags):
    ppo.train(quick(ppo, folder, env_id=env, env_kwargs=kwargs or {}, hidden_sizes=(4,), **flags))


def test_an_episode_of_a_year_of_quarter_hours_is_played_whole(tmp_path):
    train(tmp_path, "jax_probes:gymnax", {"length": 35_040, "first_pay": 1}, env_backend="jax", eval_episodes=1)
    assert (result(tmp_path)["eval_returns"], result(tmp_path)["eval_cut"]) == ([35_040], [False])


@pytest.mark.parametrize(
    ("env", "kwargs", "flags", "steps", "cut"),
    [
        ("probes:Count-v0", {"length": -1}, {}, 20, True),
        ("probes:Count-v0", {"length": -1, "max_episode_steps": 30}, {}, 30, False),
        ("probes:Count-v0", {"length": -1, "max_episode_steps": 10**9}, {}, 20, True),
        ("probes:Count-v0", {"length": 7}, {"eval_max_steps": 7}, 7, False),
        ("MountainCar-v0", {}, {}, -200, False),
        ("gymnax/MountainCar-v0", {}, {}, -200, False),
    ],
)
def test_only_an_episode_past_every_limit_is_cut(tmp_path, monkeypatch, capsys, env, kwargs, flags, steps, cut):
    monkeypatch.setattr(evaluation, "MAX_STEPS", 20)
    train(tmp_path, env, kwargs, eval_episodes=2, **flags)
    assert (result(tmp_path)["eval_returns"], result(tmp_path)["eval_cut"]) == ([steps] * 2, [cut] * 2)
    assert ("2 of these 2 episodes had not ended" in capsys.readouterr().out) == cut


def test_each_episode_can_be_started_again_from_its_seed(tmp_path):
    train(tmp_path, "wild:Split-v0", {"pay": None}, eval_episodes=5)
    train(tmp_path, "wild:Split-v0", {"pay": None}, eval_episodes=5, eval_only=True, eval_out=str(tmp_path / "e.csv"))
    env = gym.make("wild:Split-v0", pay=None)
    for seed, score in zip(result(tmp_path)["eval_seeds"], result(tmp_path)["eval_returns"], strict=True):
        env.reset(seed=seed)
        assert env.step(0)[1] == pytest.approx(score)
    rows = list(csv.DictReader((tmp_path / "e.csv").read_text().splitlines()))
    assert [int(row["env_seed"]) for row in rows] == result(tmp_path)["eval_seeds"]


def test_a_flag_that_is_set_only_on_success_gives_the_success_rate(tmp_path):
    train(tmp_path, "wild:Modest-v0", log_info=("is_success", "won"), eval_episodes=20)
    rate = np.mean(result(tmp_path)["eval_returns"])
    assert 0 < rate < 1
    assert result(tmp_path)["eval_info"] == {"is_success": rate, "won": rate}
    np.testing.assert_array_equal(curves(tmp_path)["info/is_success"], curves(tmp_path)["charts/episodic_return"])


def test_a_missing_number_is_no_zero():
    info = EpisodeInfo()
    assert np.isnan(info.complete("distance", np.array([2.5, np.nan]))[1])
    assert np.isnan(info.complete("distance", np.array([1, np.nan]))[1])


def test_evaluations_play_the_test_set_and_training_does_not(tmp_path):
    train(tmp_path, "wild:Split-v0", {"pay": 1, "bonus": 10}, eval_env_kwargs={"pay": 2}, eval_episodes=2)
    assert (result(tmp_path)["final_return"], result(tmp_path)["eval_returns"]) == (11, [12, 12])

    def replayed(*words):
        args = parse(ppo, ["--eval-only", "--run-dir", tmp_path, *words])
        return args.env_kwargs | args.eval_env_kwargs

    assert replayed() == {"pay": 2, "bonus": 10}
    assert replayed("--env-kwargs", '{"pay": 3}') == {"pay": 3, "bonus": 10}
    assert replayed("--eval-env-kwargs", '{"bonus": 0}') == {"pay": 2, "bonus": 0}
    assert replayed("--env-id", "CartPole-v1", "--env-kwargs", "{}") == {}


def test_enjoy_keeps_the_options_that_are_not_given_again(tmp_path):
    train(tmp_path / "run", "wild:Split-v0", {"pay": 1, "bonus": 10})
    replay = tool("enjoy", tmp_path / "run", "--env-kwargs", json.dumps({"pay": 5}), cwd=tmp_path)
    assert "mean 15.00" in finish(replay)


@pytest.mark.parametrize(
    ("options", "message"), [({"split": "test"}, "with --eval-env-kwargs, .*'split'"), ({"size": 3}, r"of \(3,\)")]
)
def test_a_test_set_that_cannot_be_played_is_refused_before_training(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", "wild:Split-v0", eval_env_kwargs=options, eval_episodes=1)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags",
    [{}, {"env_backend": "gymnasium", "eval_episodes": 3}, {"env_id": "gymnax/CartPole-v1", "num_seeds": 2}],
    ids=str,
)
def test_only_the_first_evaluation_compiles_and_the_others_score_as_if_they_did(tmp_path, caplog, flags):
    args = quick(ppo, tmp_path, **{"eval_episodes": 4} | flags)
    state = jax.device_get(ppo.train(dataclasses.replace(args, eval_episodes=0)))
    evaluator = Evaluator(ppo.Envs, ppo.act, programs={})
    first = evaluator.evaluate(args, state, step=1)
    with jax.log_compiles():
        second = evaluator.evaluate(args, state, step=2)
        assert "Compiling" not in caplog.text
        alone = Evaluator(ppo.Envs, ppo.act).evaluate(args, state, step=2)
        assert "Compiling" in caplog.text
    assert second.returns.tolist() == alone.returns.tolist() != first.returns.tolist()


def test_environments_that_keep_something_of_their_seeds_are_compiled_again(tmp_path):
    class Paid(ppo.Envs):
        def __init__(self, args, seeds):
            super().__init__(args, seeds)
            self.pay = np.float32(seeds) % 100

        def step(self, handle, action):
            handle, timestep = super().step(handle, action)
            return handle, timestep._replace(raw_reward=self.pay * timestep.episode_over)

    evaluator = Evaluator(Paid, lambda args, envs, state, obs, key: np.zeros(len(obs), int), programs={})
    for step in (1, 2):
        scores = evaluator.evaluate(quick(ppo, tmp_path, eval_episodes=2), None, step)
        assert scores.returns.tolist() == (np.float32(scores.env_seeds) % 100).tolist()


@pytest.mark.parametrize("env_id", ["Hopper-v4", "MiniGrid-DoorKey-5x5-v0"])
def test_envpool_answers_an_evaluation_as_it_answers_training(env_id):
    inside_xla = envpool_simulator(env_id, [1, 2], {})
    with Reuse().opening():
        relayed = envpool_simulator(env_id, [1, 2], {})
    space = inside_xla.pool.single_action_space
    space.seed(0)
    actions = np.array([[space.sample(), space.sample()] for _ in range(60)])
    (_, ours), (_, theirs) = (play(simulator, simulator.handle, actions) for simulator in (relayed, inside_xla))
    assert same(ours, theirs)
