"""A run stores, and is known by, all of the user's own code."""

import dataclasses
import importlib
import json
import shutil
import sys

import numpy as np
import pytest
from launches import tool
from projects import NETS, TASK, config, forget, replace_in, with_import, write_files
from scripts import contents, finish, import_file, parse, quick, quick_flags, result, start, stop_at

from cleanrl import ppo
from cleanrl_utils import load_policy
from cleanrl_utils.analysis.experiments import read_experiments
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.projects.imports import loaded_modules, reachable_modules
from cleanrl_utils.harness.projects.source import code_hash
from cleanrl_utils.harness.storage.experiment import edited_files
from cleanrl_utils.launch import jobs

SMALL = {"hidden_sizes": (8,), "env_id": "probes:Count-v0"}
FLAGS = [*quick_flags(ppo), "--hidden-sizes", 8, "--eval-episodes", 2]
OURS = ("nets", "task", "proj", "settings", "idea", "helpers")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    write_files(folder, {"idea.py": with_import("import nets"), "nets.py": NETS, "task.py": TASK, "pay.txt": "2"})
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield folder
    forget(*OURS)


def train(project, run_dir, **flags):
    forget(*OURS)
    importlib.invalidate_caches()
    idea = import_file(project / "idea.py")
    return idea.train(quick(idea, run_dir, **SMALL | flags))


def labels(*folders, tag="charts/episodic_return"):
    return [(e.label, e.size()) for e in read_experiments(folders, tag, 1, False, [])]


def test_imports_are_followed_through_packages_and_functions_but_not_into_libraries(project, monkeypatch):
    files = {
        "proj/__init__.py": "",
        "proj/a.py": "from . import b\nfrom .bare.c import thing\nimport numpy, vendored, json",
        "proj/b.py": "def f():\n    import nets",
        "proj/bare/c.py": "from ..d import *",
        "proj/d.py": "import proj.a",
        "proj/unused.py": "",
        "site/vendored.py": "",
        "site/vendored-1.0.dist-info/RECORD": "vendored.py,,\n",
    }
    write_files(project, files)
    monkeypatch.syspath_prepend(project / "site")
    found = [module.stored_as for module in reachable_modules(["proj.a"])]
    assert found == ["nets.py", "proj/__init__.py", "proj/a.py", "proj/b.py", "proj/bare/c.py", "proj/d.py"]


def test_an_edited_module_is_another_experiment_and_a_comment_is_not(project, tmp_path, monkeypatch):
    with stop_at(64, monkeypatch):
        train(project, tmp_path / "a")
    assert (tmp_path / "a/nets.py").read_text() == NETS
    replace_in(project / "nets.py", "tanh", "relu")
    before = contents(tmp_path / "a")
    with pytest.raises(UserError, match=r"nets\.py differs from"):
        train(project, tmp_path / "a")
    assert contents(tmp_path / "a") == before
    train(project, tmp_path / "b", seed=2)
    (project / "nets.py").write_text(NETS + "# a comment\n")
    train(project, tmp_path / "a")
    train(project, tmp_path / "c", seed=3)
    found = labels(tmp_path)
    assert sorted(size for _, size in found) == [1, 2]
    assert all("nets.py=" in label for label, _ in found)


def test_an_environments_module_does_not_split_an_experiment_until_it_is_edited(project, tmp_path):
    train(project, tmp_path / "a")
    train(project, tmp_path / "b", env_id="task:Paid-v0")
    assert labels(tmp_path) == [("idea", 2)]
    replace_in(project / "task.py", "1.0 *", "5.0 *")
    train(project, tmp_path / "c", env_id="task:Paid-v0", seed=2)
    assert len(labels(tmp_path / "b", tmp_path / "c")) == 2


def test_a_module_that_appears_later_is_another_experiment(project, tmp_path):
    (project / "idea.py").write_text(
        with_import("import nets\ntry:\n    import settings\nexcept ImportError:\n    pass")
    )
    train(project, tmp_path / "a")
    write_files(project, {"settings.py": "SCALE = 2"})
    with pytest.raises(UserError, match=r"settings\.py is no part of the code in .* --config .* --run-dir "):
        train(project, tmp_path / "a", total_timesteps=160)


def test_a_module_that_is_loaded_by_its_path_is_found(project, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "held", import_file(project / "nets.py"), raising=False)
    assert "nets.py" in [module.stored_as for module in loaded_modules()]


def test_an_edit_is_noticed_after_the_project_has_moved(project, tmp_path, monkeypatch):
    record = {"hash": code_hash(NETS.encode()), "origin": str(tmp_path / "gone/nets.py")}
    stored = {"origin": str(tmp_path / "gone/scripts"), "modules": {"nets.py": record}}
    (project / "scripts").mkdir()
    monkeypatch.chdir(project / "scripts")
    assert not edited_files(stored)
    replace_in(project / "nets.py", "tanh", "relu")
    assert edited_files(stored)


def test_a_module_is_stored_as_it_was_imported_even_if_it_is_edited_meanwhile(project, tmp_path):
    idea = import_file(project / "idea.py")
    replace_in(project / "nets.py", "tanh", "relu")
    idea.train(quick(idea, tmp_path / "a", **SMALL))
    assert (tmp_path / "a/nets.py").read_text() == NETS


def test_two_versions_load_side_by_side_and_leave_the_programs_module_alone(project, tmp_path):
    lazy = "def activation(x):\n    import helpers\n\n    return helpers.SIGN * x\n"
    write_files(project, {"nets.py": lazy, "helpers.py": "SIGN = 1"})
    train(project, tmp_path / "a", env_id="probes:AB-v0")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/helpers.py").write_text("SIGN = -1")
    write_files(project, {"helpers.py": "SIGN = 0"})
    forget(*OURS)
    helpers = importlib.import_module("helpers")
    policies = [load_policy(tmp_path / run, greedy=True) for run in "ab"]
    obs = np.random.default_rng(0).random((50, 2))
    assert (policies[0](obs) != policies[1](obs)).mean() > 0.9
    assert sys.modules["helpers"] is helpers
    assert "nets" not in sys.modules


def test_a_module_cannot_replace_a_file_in_the_run_folder(project, tmp_path):
    write_files(tmp_path, {"a/nets.py": "mine"})
    with pytest.raises(UserError, match=r"has a nets\.py of its own"):
        train(project, tmp_path / "a")
    assert (tmp_path / "a/nets.py").read_text() == "mine"


def folder_for(command, env_id="probes:Count-v0"):
    (job,) = jobs.plan([command.split()], [env_id], range(1, 2), jobs.Path("runs"), [{}])
    return job.folder


@pytest.mark.parametrize(("file", "old", "new"), [("nets.py", "tanh", "relu"), ("task.py", "1.0 *", "5.0 *")])
def test_a_launch_follows_the_code_of_modules_and_not_their_comments(project, file, old, new):
    (job,) = jobs.plan([["python", "idea.py"]], ["task:Paid-v0"], range(1, 2), jobs.Path("runs"), [{}])
    replace_in(project / file, "import", "import ")
    assert (folder_for("python idea.py", "task:Paid-v0"), job.edited_scripts()) == (job.folder, [])
    replace_in(project / file, old, new)
    assert folder_for("python idea.py", "task:Paid-v0") != job.folder
    assert job.edited_scripts() == [project / file]


def test_a_launch_of_an_earlier_release_is_found_until_a_module_is_edited(project):
    hashes = [jobs.script_hash(project / "idea.py")]
    released = jobs.Path(f"runs/A__idea__1__{jobs.folders.digest(['python', 'idea.py'], 'A', hashes)}")
    stored = json.dumps({"format": 2, "flags": {}, "training_flags": []})
    write_files(released, {"config.json": stored, "result.json": "{}"})
    planned = jobs.plan([["python", "idea.py"]], ["A"], range(1, 2), jobs.Path("runs"), [{}])
    jobs.adopt_earlier_runs(planned)
    assert planned[0].folder == folder_for("python idea.py", "A") == released
    replace_in(project / "nets.py", "tanh", "relu")
    assert folder_for("python idea.py", "A") != released


def test_the_plotter_keeps_an_adopted_run_apart_from_those_of_an_edited_module(project, tmp_path):
    old = tmp_path / "old"
    train(project, old)
    earlier = {name: value for name, value in config(old).items() if name not in ("modules", "script", "origin")}
    (old / "config.json").write_text(json.dumps(earlier | {"format": 2}))
    (job,) = jobs.plan([["python", "idea.py"]], ["probes:Count-v0"], range(1, 2), jobs.Path("runs"), [{}])
    jobs.adopt_earlier_runs([dataclasses.replace(job, folder=old)])
    train(project, tmp_path / "same", seed=2)
    assert labels(old, tmp_path / "same") == [("idea", 2)]
    replace_in(project / "nets.py", "tanh", "relu")
    train(project, tmp_path / "edited", seed=2)
    assert len(labels(old, tmp_path / "edited")) == 2


def test_a_parent_that_has_trained_on_makes_another_experiment(project, tmp_path, monkeypatch):
    command = f"python idea.py --init-from {tmp_path / 'parent'}"
    train(project, tmp_path / "parent")
    first = folder_for(command)
    train(project, first, init_from=str(tmp_path / "parent"))
    assert folder_for(command) == first
    train(project, tmp_path / "parent", total_timesteps=160)
    assert folder_for(command) != first
    with pytest.raises(UserError, match="--init-from leads to another agent"):
        train(project, first, init_from=str(tmp_path / "parent"))
    train(project, folder_for(command), init_from=str(tmp_path / "parent"), seed=2)
    assert [size for _, size in labels(project / "runs")] == [1, 1]


def test_seeds_that_each_have_their_own_parent_are_one_experiment(project, tmp_path):
    for seed in (1, 2):
        train(project, tmp_path / "parent-{seed}", seed=seed)
        train(project, tmp_path / "children/{seed}", seed=seed, init_from=str(tmp_path / "parent-{seed}"))
    assert labels(tmp_path / "children") == [("idea", 2)]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gymnasium", "subprocess"])
def test_a_package_replays_and_resumes_with_its_stored_code_from_any_folder(project, tmp_path, backend):
    """Its network is imported by a name that is worked out, and its environment reads a file beside it."""
    line = "import importlib\nfrom . import helpers\nnets = importlib.import_module(helpers.NAME)"
    line += "\nimport pathlib\npathlib.Path(__file__).with_name('pay.txt').exists() or print('no data')"
    files = {"proj/train.py": with_import(line), "proj/helpers.py": "NAME = 'ne' + 'ts'", "proj/paid.py": TASK}
    files["proj/task.py"] = "import gymnasium\ngymnasium.register('Named-v0', 'proj.paid:Paid')"
    write_files(project, files | {"proj/__init__.py": "", "proj/pay.txt": "2"})
    run = project / folder_for("python -m proj.train", "proj.task:Named-v0")
    flags = [*FLAGS, "--env-id", "proj.task:Named-v0", "--env-backend", backend, "--run-dir", run]
    finish(start("-B", "-m", "proj.train", *flags, cwd=project))
    assert {"nets.py", "proj/paid.py", "proj/helpers.py"} <= set(config(run)["modules"])
    assert folder_for("python -m proj.train", "proj.task:Named-v0").name == run.name
    (project / "nets.py").write_text("raise SystemExit('edited')")
    assert folder_for("python -m proj.train", "proj.task:Named-v0").name != run.name
    replace_in(project / "proj/paid.py", "1.0 *", "5.0 *")
    for cwd in (project, tmp_path):
        output = finish(tool("enjoy", run, "--episodes", 1, cwd=cwd))
        assert "mean 6.00" in output
        assert "no data" not in output
    assert "mean 30.00" in finish(tool("enjoy", run, "--episodes", 1, "--env-id", "proj.task:Named-v0", cwd=project))
    finish(start(run, "--config", run / "config.json", "--run-dir", run, "--total-timesteps", 160, cwd=tmp_path))
    assert (result(run)["steps"], result(run)["eval_returns"]) == (160, [6, 6])
    shutil.rmtree(project / "proj")
    assert load_policy(run)(np.zeros(2)) in (0, 1)


@pytest.mark.slow
def test_scripts_that_share_their_args_are_each_their_own_experiment(project, tmp_path):
    script = "from cleanrl_utils.harness.command import main\nfrom idea import Args, train\n{}\nmain(Args, train)\n"
    write_files(project, {"one.py": script.format(""), "two.py": script.format("print(2)")})
    for name in ("one", "two"):
        finish(start(f"{name}.py", *FLAGS, "--env-id", "probes:Count-v0", "--run-dir", tmp_path / name, cwd=project))
        assert (tmp_path / name / "script.py").read_text() == (project / f"{name}.py").read_text()
    assert labels(tmp_path) == [("one", 1), ("two", 1)]
    flags = [*FLAGS, "--env-id", "probes:Count-v0", "--run-dir", tmp_path / "one"]
    assert "script's code differs" in finish(start("two.py", *flags, cwd=project), 1)
    assert load_policy(tmp_path / "two")(np.zeros(2)) in (0, 1)


# ---- A folder's flags run no code ----


@pytest.fixture
def tampered(tmp_path):
    def write(**changes):
        flags = {"env_id": "CartPole-v1", "env_wrappers": [], "env_backend": "auto"} | changes
        stored = {"format": 3, "flags": flags, "training_flags": list(flags)}
        write_files(tmp_path, {"run/config.json": json.dumps(stored), "run/theirs.py": "def make(): ..."})
        return tmp_path / "run"

    return write


@pytest.mark.parametrize(
    "changes",
    [
        {"env_id": "os:getcwd", "env_backend": "jax"},
        {"env_id": "colorsys:Any-v0"},
        {"env_id": "helpers:getcwd", "env_backend": "jax"},
        {"env_id": "helpers:os.getcwd", "env_backend": "jax"},
        {"env_id": "theirs:make", "env_backend": "jax"},
        {"env_wrappers": ["builtins:print"]},
        {"env_wrappers": ["helpers:wrap", "builtins.print"]},
    ],
)
def test_a_folders_flags_call_nothing_outside_the_users_files(project, tampered, monkeypatch, changes):
    write_files(project, {"helpers.py": "import os\nfrom os import getcwd\ndef wrap(env): ..."})
    run = tampered(**changes)
    monkeypatch.syspath_prepend(run)
    for flags in (["--eval-only", "--run-dir", run], ["--config", run / "config.json"]):
        with pytest.raises(UserError, match="not in your own files"):
            parse(ppo, flags)


def test_the_users_own_files_and_what_the_command_line_names_are_trusted(project, tampered):
    write_files(project, {"helpers.py": "def wrap(env): ..."})
    run = tampered(env_id="task:Paid-v0", env_wrappers=["helpers:wrap"], eval_out="elsewhere.csv")
    args = parse(ppo, ["--eval-only", "--run-dir", run])
    assert (args.env_id, args.env_wrappers, args.eval_out) == ("task:Paid-v0", ("helpers:wrap",), None)
    wrapper = "gymnasium.wrappers:FlattenObservation"
    run = tampered(env_wrappers=[wrapper])
    assert parse(ppo, ["--eval-only", "--run-dir", run, "--env-wrappers", wrapper]).env_wrappers == (wrapper,)
