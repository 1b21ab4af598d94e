"""The settings that `--tuned` takes."""

import json
import shutil

import pytest
from scripts import ROOT, SCRIPTS, edited_copy, name, parse

from cleanrl import ppo, sac_continuous_action
from cleanrl_utils.analysis.experiments import read_experiments
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.flags import training_flag_names
from cleanrl_utils.harness.projects import tuned as shipped
from cleanrl_utils.launch.folders import is_outdated

TUNED = ROOT / "cleanrl/tuned"
FILES = sorted(TUNED.rglob("*.yaml"))
SHORT = ["--total-timesteps", 256, "--num-envs", 4, "--num-steps", 64, "--num-minibatches", 1, "--eval-episodes", 0]


def training(args):
    return {flag: getattr(args, flag) for flag in training_flag_names(args)}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.relative_to(TUNED).as_posix())
def test_each_file_is_found_by_its_script_and_changes_only_training(path):
    stem, _, env_id = path.relative_to(TUNED).with_suffix("").as_posix().partition("/")
    (script,) = [script for script in SCRIPTS if name(script) == stem]
    tuned = parse(script, ["--tuned", "--env-id", env_id])
    assert training(tuned) == training(parse(script, ["--config", path, "--env-id", env_id]))
    assert set(tuned.tuned_from["defaults"]) <= set(training_flag_names(tuned))
    assert path.read_text().startswith("# ")  # its source


def test_the_command_line_wins_over_a_file_and_that_over_the_tuned_settings(tmp_path):
    (tmp_path / "mine.yaml").write_text("gamma: 0.5\nnum_steps: 8\nenv_id: Acrobot-v1\ntuned: true\n")
    args = parse(ppo, ["--config", tmp_path / "mine.yaml", "--num_steps=64"])
    tuned = parse(ppo, ["--tuned", "True", "--env_id=Acrobot-v1"])
    assert training(args) == training(tuned) | {"gamma": 0.5, "num_steps": 64}
    assert training(tuned) != training(parse(ppo, ["--env-id", "Acrobot-v1"]))
    assert training(parse(ppo, ["--tuned", "--no-tuned"])) == training(ppo.Args())


def test_a_copy_of_a_script_takes_its_settings(tmp_path):
    idea = edited_copy(ppo, tmp_path, {"nn.tanh": "nn.relu"})
    assert training(parse(idea, ["--tuned"])) == training(parse(ppo, ["--tuned"]))


def test_a_default_may_come_from_a_factory(tmp_path):
    idea = edited_copy(ppo, tmp_path, {"float = 0.99": "float = dataclasses.field(default_factory=lambda: 0.9)"})
    args = parse(idea, ["--tuned"])
    assert (args.gamma, args.tuned_from["defaults"]["gamma"]) == (0.98, 0.9)


@pytest.mark.parametrize(
    ("script", "message"), [(ppo, "It has them for Acrobot-v1, CartPole-v1"), (sac_continuous_action, "dqn.py, ppo.py")]
)
def test_where_there_are_none_it_names_those_that_there_are(script, message):
    with pytest.raises(UserError, match=message):
        parse(script, ["--tuned", "--env-id", "FrozenLake-v1"])


def test_the_field_alone_is_refused():
    with pytest.raises(UserError, match="read on the command line"):
        ppo.Args(tuned=True)


def test_runs_on_several_tasks_and_their_repeats_are_one_experiment(tmp_path):
    for task in ("CartPole-v1", "MountainCar-v0"):
        words = ["--tuned", "--env-id", task, "--run-dir", tmp_path / task, *SHORT]
        ppo.train(parse(ppo, words))
    config = tmp_path / "CartPole-v1/config.json"
    assert json.loads(config.read_text())["flags"]["gamma"] == 0.98
    for seed, more in [(2, ["--env-id", "CartPole-v1"]), (3, ["--gamma", 0.5])]:
        ppo.train(parse(ppo, ["--config", config, "--seed", seed, "--run-dir", tmp_path / str(seed), *more]))
    experiments = read_experiments([tmp_path], "losses/loss", 1, False, [])
    assert sorted(experiment.size() for experiment in experiments) == [1, 3]


def test_a_changed_file_makes_a_new_experiment_on_its_own_task_alone(tmp_path, monkeypatch):
    files = shutil.copytree(ROOT / "cleanrl/tuned", tmp_path / "cleanrl/tuned")
    monkeypatch.setattr(shipped, "__file__", str(tmp_path / "cleanrl_utils/harness/projects/tuned.py"))

    def train(seed):
        ppo.train(parse(ppo, ["--tuned", "--seed", seed, "--run-dir", tmp_path / f"runs/{seed}", *SHORT]))
        return sorted(
            experiment.size() for experiment in read_experiments([tmp_path / "runs"], "losses/loss", 1, False, [])
        )

    def change(task):
        with open(files / f"ppo/{task}.yaml", "a") as file:
            file.write("target_kl: 0.5\n")

    train(1)
    change("Acrobot-v1")
    assert not is_outdated(tmp_path / "runs/1")
    assert train(2) == [2]
    change("CartPole-v1")
    assert is_outdated(tmp_path / "runs/1")
    assert train(3) == [1, 2]
