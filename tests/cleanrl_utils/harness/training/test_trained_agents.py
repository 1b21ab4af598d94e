"""Training on, starting from another run, and choosing among a run's agents."""

import csv
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from scripts import checkpoint, contents, curves, edited_copy, parse, quick, result, same

from cleanrl import dqn, ppo, ppo_continuous_action, sac_continuous_action
from cleanrl_utils import plot
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.storage.parents import inherit_state

EVALUATION = {"eval_episodes": 3, "eval_frequency": 32, "eval_max_steps": 60, "keep_checkpoints": True}


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    ppo.train(quick(ppo, folder, **EVALUATION))
    return folder


@pytest.fixture
def finished(finished_once, tmp_path):
    return shutil.copytree(finished_once, tmp_path / "runs/finished")


def kept(folder, name):
    return serialization.msgpack_restore((folder / f"checkpoints/{name}.msgpack").read_bytes())


def config(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_larger_budget_extends_a_run_which_is_then_pooled_with_no_other(finished, tmp_path, capsys):
    earlier = result(finished)
    ppo.train(quick(ppo, finished, total_timesteps=256, eval_episodes=1, eval_frequency=1000))
    assert curves(finished)["eval/episodic_return"][:, 0].tolist() == [32, 64, 96, 128, 256]
    assert "annealed to 0 jumps from 0% to 50% of its first value" in capsys.readouterr().out
    shares = [1, 3 / 4, 2 / 4, 1 / 4, 4 / 8, 3 / 8, 2 / 8, 1 / 8]
    np.testing.assert_allclose(curves(finished)["charts/learning_rate"][:, 1], 2.5e-4 * np.array(shares), rtol=1e-6)
    assert config(finished)["extensions"] == [{"step": 128, "earlier_total_timesteps": 128}]
    assert (result(finished)["steps"], json.loads((finished / "result-at-128.json").read_text())) == (256, earlier)
    with pytest.raises(UserError, match="has reached step 256"):
        ppo.train(quick(ppo, finished))

    ppo.train(quick(ppo, tmp_path / "runs/whole", total_timesteps=256, seed=2))
    plot.main([str(tmp_path / "runs"), "--out", str(tmp_path / "out"), "--formats"])
    with open(tmp_path / "out/runs.csv") as file:
        assert {row["experiment"] for row in csv.DictReader(file)} == {"ppo", "ppo (extended=128/128)"}


def test_the_best_agent_is_kept_and_on_request_every_evaluated_one(finished):
    steps, scores = curves(finished)["eval/episodic_return"].T
    assert steps.tolist() == [32, 64, 96, 128]
    best = int(steps[scores.argmax()])
    assert (kept(finished, "best")["step"], kept(finished, "best")["score"]) == (best, pytest.approx(scores.max()))
    assert same(kept(finished, "best")["state"], kept(finished, f"step-{best}")["state"])
    assert not same(kept(finished, "step-32")["state"], checkpoint(finished)["state"])


def test_a_chosen_checkpoint_replays_its_evaluation_into_a_file(finished, tmp_path, monkeypatch):
    flags = ["--eval-only", "--checkpoint=64", "--eval-episodes=3", "--eval-max-steps=60", f"--run-dir={finished}"]
    monkeypatch.setattr("sys.argv", ["ppo.py", *flags, f"--eval-out={tmp_path}/a b/returns.csv"])
    main(ppo.Args, ppo.train)
    with open(tmp_path / "a b/returns.csv") as file:
        returns = [float(row["return"]) for row in csv.DictReader(file)]
    assert (len(returns), np.mean(returns)) == (3, pytest.approx(curves(finished)["eval/episodic_return"][1, 1]))
    with pytest.raises(SystemExit, match=r"returns\.csv exists already"):
        main(ppo.Args, ppo.train)
    with pytest.raises(UserError, match="no checkpoint 65, only 128, 32, 64, 96, best, latest"):
        ppo.train(parse(ppo, [*flags, "--checkpoint=65"]))


def test_an_agent_is_tested_on_another_environment_that_it_fits(finished, capsys):
    before = contents(finished)
    flags = ["--eval-only", "--eval-episodes", 2, "--run-dir", finished]
    ppo.train(parse(ppo, [*flags, "--env-kwargs", '{"max_episode_steps": 4}', "--env-wrappers", "wild:doubled"]))
    assert "mean 8.00" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"Dense_0/kernel is \(4, 32\) there and \(6, 32\) here"):
        ppo.train(parse(ppo, [*flags, "--env-id", "Acrobot-v1"]))
    assert contents(finished) == before


@pytest.mark.parametrize("script", [ppo, dqn, sac_continuous_action], ids=["ppo", "dqn", "sac"])
def test_a_greedy_agents_actions_do_not_depend_on_the_key(script, tmp_path):
    args = quick(script, tmp_path, hidden_sizes=(4,))
    envs = script.Envs(args, list(range(200)))
    network = script.make_network(args, envs)

    @jax.jit
    def actions(key):
        state, _ = script.initialise(args, network, envs)
        both = args, quick(script, tmp_path, hidden_sizes=(4,), eval_greedy=True)
        return [script.act(own, envs, state, envs.first_obs, key) for own in both]

    assert list(map(same, actions(jax.random.key(0)), actions(jax.random.key(1)))) == [False, True]


def test_a_child_takes_the_weights_and_normalisers_and_records_its_parent(tmp_path):
    script, flags = ppo_continuous_action, {"hidden_sizes": (8,), "env_id": "Pendulum-v1"}
    parent = script.train(quick(script, tmp_path / "parent", **flags))
    flags |= {"init_from": str(tmp_path / "parent"), "env_kwargs": {"g": 5.0}, "learning_rate": 0.0}
    script.train(quick(script, tmp_path / "child", total_timesteps=32, num_seeds=2, **flags))
    for folder in (tmp_path / "child").iterdir():
        child = checkpoint(folder)["state"]
        assert same(child["params"], parent.params)
        assert child["normaliser"]["returns"]["seen"] == 128 + 32
        assert child["opt_state"]["1"]["0"]["count"] == 2 < optax.tree.get(parent.opt_state, "count")
        assert [config(folder)["parent"][name] for name in ("run", "step")] == [str(tmp_path / "parent"), 128]


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (ppo, {"hidden_sizes": (16,)}, r"Dense_0/bias is \(32,\) there and \(16,\) here"),
        (ppo, {"hidden_sizes": ()}, "Dense_2 is absent here"),
        (dqn, {}, r"it has \['params'\], and this one \['q'\]"),
    ],
)
def test_a_parent_that_does_not_fit_is_named(finished, tmp_path, script, flags, message):
    with pytest.raises(UserError, match=message):
        script.train(quick(script, tmp_path / "child", init_from=str(finished), **flags))
    assert not (tmp_path / "child").exists()


def test_kept_agents_have_no_buffer_and_still_play(tmp_path, capsys):
    dqn.train(quick(dqn, tmp_path, total_timesteps=32, eval_episodes=2))
    assert kept(tmp_path, "best")["state"]["buffer"] is None
    dqn.train(parse(dqn, ["--eval-only", "--checkpoint=best", "--eval-episodes=2", "--run-dir", tmp_path]))
    assert capsys.readouterr().out.count(f"of {result(tmp_path)['eval_returns']}") == 2


def test_a_fault_in_the_evaluations_code_shows_before_training(tmp_path):
    idea = edited_copy(ppo, tmp_path, {"apply(state.params, obs)": "apply(state.weights, obs)"})
    with pytest.raises(AttributeError, match="weights"):
        idea.train(quick(idea, tmp_path / "run", eval_episodes=1))
    assert not (tmp_path / "run").exists()


def test_another_evaluation_seed_meets_other_episodes(finished, capsys):
    flags = ["--eval-only", "--eval-episodes", 3, "--eval-max-steps", 60, "--run-dir", finished]
    ppo.train(parse(ppo, [*flags, "--eval-seed", 1]))
    assert f"of {result(finished)['eval_returns']}" not in capsys.readouterr().out


def test_a_kept_agent_in_place_of_the_checkpoint_cuts_no_curve(finished):
    shutil.copy(finished / "checkpoints/step-32.msgpack", finished / "checkpoints/latest.msgpack")
    before = contents(finished)
    with pytest.raises(UserError, match=r"holds only an agent.*--init-from"):
        ppo.train(quick(ppo, finished, total_timesteps=256))
    assert contents(finished) == before


def test_a_layer_named_like_the_random_key_is_inherited(tmp_path):
    def state(x):
        return ppo.TrainState(params={"key": np.float32(x)}, opt_state=np.float32(x), key=np.float32(x))

    assert inherit_state(state(0), [serialization.to_state_dict(state(1))], tmp_path) == ({"key": 1}, 0, 0)
