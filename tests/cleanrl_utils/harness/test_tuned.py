"""The settings that `--tuned` takes."""

from pathlib import Path

import pytest
from scripts import ROOT, named, parse, refused
from toy_runs import Run, launchers_folder, pooled

from cleanrl import ppo, sac_continuous_action
from cleanrl_utils.harness.storage.args import training_flag_names

TUNED = ROOT / "cleanrl/tuned"
FILES = sorted(path.relative_to(TUNED).as_posix() for path in TUNED.rglob("*.yaml"))
NO_ORIGIN = dict.fromkeys(["tuned", "tuned_from", "exp_name"])


def training(script, *words):
    return vars(parse(script, words)) | NO_ORIGIN


@pytest.mark.parametrize("file", FILES)
def test_each_file_is_found_by_its_script_and_changes_only_training(file):
    stem, _, env_id = file.removesuffix(".yaml").partition("/")
    script = named(stem)
    tuned = parse(script, ["--tuned", "--env-id", env_id])
    assert vars(tuned) | NO_ORIGIN == training(script, "--config", TUNED / file, "--env-id", env_id)
    assert set(tuned.tuned_from["defaults"]) <= set(training_flag_names(tuned))
    assert (TUNED / file).read_text().startswith("# ")  # its source


def test_the_command_line_wins_over_a_file_and_that_over_the_tuned_settings():
    Path("mine.yaml").write_text("gamma: 0.5\nnum_steps: 8\nenv_id: Acrobot-v1\ntuned: true\n")
    tuned = training(ppo, "--tuned", "True", "--env_id=Acrobot-v1")
    assert training(ppo, "--config", "mine.yaml", "--num_steps=64") == tuned | {"gamma": 0.5, "num_steps": 64}
    assert tuned != training(ppo, "--env-id", "Acrobot-v1")
    assert training(ppo, "--tuned", "--no-tuned") == training(ppo)


def test_a_copy_of_a_script_takes_its_settings_even_for_a_default_from_a_factory():
    idea = Run("run", ppo).edit({"float = 0.99": "float = dataclasses.field(default_factory=lambda: 0.9)"}).script
    assert training(idea, "--tuned") == training(ppo, "--tuned")
    assert parse(idea, ["--tuned"]).tuned_from["defaults"]["gamma"] == 0.9


@pytest.mark.parametrize(
    "script, message", [(ppo, "It has them for Acrobot-v1, CartPole-v1"), (sac_continuous_action, "no tuned settings")]
)
def test_where_there_are_none_it_says_so(script, message):
    with refused(message):
        parse(script, ["--tuned", "--env-id", "FrozenLake-v1"])


def test_the_field_alone_is_refused():
    Run().refuses("read on the command line", tuned=True)


def tune(task, rate):
    Path(f"{task}.yaml").write_text(f"learning_rate: {rate}")


@pytest.fixture
def train():
    """Trains a copy of the toy whose tuned settings are in the current folder."""
    tune("CartPole-v1", 0.1)
    tune("Acrobot-v1", 0.2)
    edits = {"    num_envs: int": f"    tuned_for = {str(Path.cwd())!r}\n    num_envs: int"}
    script = Run().edit(edits | {'"jax_walk:make"': '"CartPole-v1"', '"jax"': '"auto"'}).script
    return lambda folder, *words: Run(folder, script).command(*words)


def test_runs_on_several_tasks_and_their_repeats_are_one_experiment(train):
    train("runs/a", "--tuned")
    train("runs/b", "--tuned", "--env-id", "Acrobot-v1")
    train("runs/c", "--config", "runs/a/config.json", "--seed", 2, "--env-id", "CartPole-v1")
    train("runs/d", "--config", "runs/a/config.json", "--seed", 3, "--learning-rate", 0.5)
    assert Run("runs/a").config["flags"]["learning_rate"] == 0.1
    assert pooled("runs", "--tag", "losses/loss") == [1, 3]


def test_a_changed_file_makes_a_new_experiment_on_its_own_task_alone(train):
    first = launchers_folder("train")
    train(first, "--tuned")
    tune("Acrobot-v1", 0.3)
    train("runs/2", "--tuned", "--seed", 2)
    assert (launchers_folder("train"), pooled("runs", "--tag", "losses/loss")) == (first, [2])
    tune("CartPole-v1", 0.3)
    train("runs/3", "--tuned", "--seed", 3)
    assert (launchers_folder("train") == first, pooled("runs", "--tag", "losses/loss")) == (False, [1, 2])
