"""A run stores, and is known by, all of the user's own code."""

import importlib
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import toy
from launches import tool
from scripts import finish, import_file, parse, refused, start
from toy_runs import Run, experiments, launchers_folder, pooled

from cleanrl_utils import benchmark, load_policy
from cleanrl_utils.harness.storage.source import code_hash

NETS = "def activation(x):\n    return 1 * x\n"
TASK = """from pathlib import Path

import gymnasium as gym
from probes import Count


class Paid(Count):
    def __init__(self):
        super().__init__(pay=1.0 * int((Path(__file__).parent / "pay.txt").read_text()))


gym.register("Paid-v0", Paid)
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def replace_in(name, old, new):
    text = Path(name).read_text()
    assert old in text
    write({name: text.replace(old, new)})


def toy_with(line):
    """The toy, with its activation from a module that this line imports as `nets`."""
    text = Path(toy.__file__).read_text().replace('"jax_walk:make"', '"probes:Count-v0"').replace('"jax"', '"auto"')
    return text.replace("import jax\n", f"import jax\n{line}\n").replace("= obs @", "= nets.activation(obs) @")


def forget_modules():
    """So that the next import reads the files again, as a new process would."""
    importlib.invalidate_caches()
    for name in list(sys.modules):
        if name.partition(".")[0] in ("nets", "task", "proj", "settings", "idea", "helpers"):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write({"idea.py": toy_with("import nets"), "nets.py": NETS, "task.py": TASK, "pay.txt": "2"})
    yield
    forget_modules()


def idea(folder="runs/a", **flags):
    forget_modules()
    return Run(folder, import_file(Path("idea.py").absolute()), **flags)


def edit_nets():
    replace_in("nets.py", "1 *", "2 *")


@pytest.mark.parametrize(
    "edited, alike",
    [
        (b'"""Other."""\r\ndef f(x):\r\n\t# why\r\n\treturn (x\r\n+ 1, \'a\')\r\n', True),
        (b'\xef\xbb\xbfdef f(x):\n    "Doc."\n    return x + 1, "a"', True),
        (b'def f(x):\n    return x + 1.0, "a"', False),
        (b'def f(x):\n    return x + True, "a"', False),
        (b'def f(x):\n    return x - 1, "a"', False),
        (b'def f(x):\n    return x + 1, "a "', False),
    ],
)
def test_code_is_named_by_what_it_does(edited, alike):
    assert (code_hash(edited) == code_hash(b'def f(x):\n    return x + 1, "a"\n')) == alike


def test_the_name_of_code_stays_as_released():
    assert code_hash(b'async def f(x, *, y=None):\n    return f"{x!r:>{y}}", [0, b"", ...]\n') == "db0376c6"


def test_imports_are_followed_through_packages_and_functions_but_not_into_libraries(monkeypatch):
    own = {
        "proj/__init__.py": "",
        "proj/a.py": "from . import b\nfrom .bare.c import thing\nimport numpy, vendored, json",
        "proj/b.py": "def f():\n    import nets",
        "proj/bare/c.py": "from ..d import *",
        "proj/d.py": "import proj.a\nthing = 1",
    }
    write(own | {"proj/unused.py": "", "idea.py": toy_with("import proj.a")})
    write({"site/vendored.py": "", "site/vendored-1.0.dist-info/RECORD": "vendored.py,,\n"})
    monkeypatch.syspath_prepend(Path("site").absolute())
    assert set(idea().train().config["modules"]) == {"nets.py", "probes.py", *own}


def test_an_edited_module_is_another_experiment_and_a_comment_is_not():
    assert (idea().stop_at(64) / "nets.py").read_text() == NETS
    edit_nets()
    idea().refuses(r"nets\.py differs from")
    idea("runs/b", seed=2).train()
    write({"nets.py": NETS + "# a comment\n"})
    idea().train()
    idea("runs/c", seed=3).train()
    found = experiments("runs")
    assert sorted(size for label, size in found.items() if "nets.py=" in label) == [1, 2]


def test_an_environments_module_does_not_split_an_experiment_until_it_is_edited():
    idea().train()
    idea("runs/b", env_id="task:Paid-v0").train()
    assert experiments("runs") == {"idea": 2}
    replace_in("task.py", "1.0 *", "5.0 *")
    idea("runs/c", env_id="task:Paid-v0", seed=2).train()
    assert pooled("runs/b", "runs/c") == [1, 1]


def test_a_module_that_appears_later_is_another_experiment():
    write({"idea.py": toy_with("try:\n    import settings\nexcept ImportError:\n    pass")})
    idea().train()
    write({"settings.py": "SCALE = 2"})
    idea().refuses(r"settings\.py .* --config .* --run-dir ", total_timesteps=160)


def test_a_module_is_stored_as_it_was_imported_even_if_it_is_edited_meanwhile():
    run = idea()
    edit_nets()
    assert (run.train() / "nets.py").read_text() == NETS


def test_two_versions_load_side_by_side_and_leave_the_programs_module_alone():
    lazy = "def activation(x):\n    import helpers\n\n    return helpers.SIGN * x\n"
    write({"nets.py": lazy, "helpers.py": "SIGN = 1"})
    shutil.copytree(idea().train(), "runs/b")
    write({"runs/b/helpers.py": "SIGN = -1", "helpers.py": "SIGN = 0"})
    forget_modules()
    helpers = importlib.import_module("helpers")
    first, second = (load_policy(f"runs/{run}", greedy=True) for run in "ab")
    assert (first(np.eye(2)) != second(np.eye(2))).all()
    assert (sys.modules["helpers"], sys.modules.get("nets")) == (helpers, None)


def test_a_module_cannot_replace_a_file_in_the_run_folder():
    write({"runs/a/nets.py": "mine"})
    idea().refuses(r"has a nets\.py of its own")


@pytest.mark.parametrize("file", ["nets.py", "task.py"])
def test_a_launch_follows_the_code_of_modules_and_not_their_comments(file):
    first = launchers_folder("python idea.py", "task:Paid-v0")
    replace_in(file, " * ", "*")
    assert launchers_folder("python idea.py", "task:Paid-v0") == first
    replace_in(file, "*", "+")
    assert launchers_folder("python idea.py", "task:Paid-v0") != first


@pytest.mark.parametrize("file, text", [("nets.py", "x = 1"), ("task.py", "x = 1"), ("a.yaml", "gamma: 1")])
def test_a_launch_fails_the_runs_that_are_queued_when_a_module_or_a_file_of_flags_is_edited(file, text, capsys):
    write({"editor.py": f"import nets\nopen({file!r}, 'w').write({text!r})", "a.yaml": "gamma: 0"})
    command = shlex.join([sys.executable, "editor.py", "--config", "a.yaml"])
    assert benchmark.main(["--command", command, "--env-ids", "task:Paid-v0", "--workers", "1"]) == 1
    assert "1 of 3 runs have finished" in capsys.readouterr().out


def test_a_launch_notices_an_edit_to_a_module_that_only_the_run_recorded_after_the_project_has_moved():
    """The command names no script, so the launcher knows the module only from the run."""
    script = idea().script
    os.mkdir("scripts")
    os.chdir("scripts")
    first = launchers_folder("train")
    Run(first, script).train()
    os.rename("../../project", "../../moved")
    assert launchers_folder("train") == first
    replace_in("../nets.py", "1 *", "2 *")
    assert launchers_folder("train") != first


def test_a_parent_that_has_trained_on_makes_another_experiment():
    command = "python idea.py --init-from parent"
    parent = idea("parent").train()
    first = launchers_folder(command)
    child = idea(first, init_from="parent").train()
    assert launchers_folder(command) == first
    parent.train(total_timesteps=160)
    assert launchers_folder(command) != first
    child.refuses("--init-from leads to another agent")
    idea(launchers_folder(command), init_from="parent", seed=2).train()
    assert pooled("runs") == [1, 1]


def test_seeds_that_each_have_their_own_parent_are_one_experiment():
    for seed in (1, 2):
        idea("parent-{seed}", seed=seed).train()
        idea("runs/{seed}", seed=seed, init_from="parent-{seed}").train()
    assert experiments("runs") == {"idea": 2}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gymnasium", "subprocess"])
def test_a_package_replays_and_resumes_with_its_stored_code_from_any_folder(backend):
    """Its network is imported by a name that is worked out, and its environment reads a file beside it."""
    line = "import importlib\nfrom . import helpers\nnets = importlib.import_module(helpers.NAME)"
    line += "\nimport pathlib\npathlib.Path(__file__).with_name('pay.txt').exists() or print('no data')"
    write({"proj/train.py": toy_with(line), "proj/helpers.py": "NAME = 'ne' + 'ts'", "proj/paid.py": TASK})
    write({"proj/task.py": "import gymnasium\ngymnasium.register('Named-v0', 'proj.paid:Paid')"})
    write({"proj/__init__.py": "", "proj/pay.txt": "2"})
    launch, task = ("python -m proj.train", "proj.task:Named-v0"), ["--env-id", "proj.task:Named-v0"]
    first = launchers_folder(*launch)
    run = Run(first)
    finish(start("-Bm", "proj.train", *task, "--eval-episodes", 2, "--env-backend", backend, "--run-dir", run, cwd="."))
    assert {"nets.py", "proj/paid.py", "proj/helpers.py"} <= set(run.config["modules"])
    assert launchers_folder(*launch) == first
    write({"nets.py": "raise SystemExit('edited')"})
    assert launchers_folder(*launch) != first
    replace_in("proj/paid.py", "1.0 *", "5.0 *")
    for cwd in (".", ".."):
        output = finish(tool("enjoy", run, "--episodes", 1, cwd=cwd))
        assert ("mean 6.00" in output, "no data" in output) == (True, False)
    assert "mean 30.00" in finish(tool("enjoy", run, "--episodes", 1, *task, cwd="."))
    finish(start(run, "--config", run / "config.json", "--run-dir", run, "--total-timesteps", 160, cwd=".."))
    assert (run.result["steps"], run.result["eval_returns"]) == (160, [6, 6])
    shutil.rmtree("proj")
    assert load_policy(run)([0, 0]) in (0, 1)


@pytest.mark.slow
def test_scripts_that_share_their_args_are_each_their_own_experiment_with_what_they_load_by_its_path():
    script = "from idea import Args, main, train\n{}\nmain(Args, train)\n"
    by_path = "import importlib.util as util\nspec = util.spec_from_file_location('held', 'held.py')\n"
    by_path += "held = util.module_from_spec(spec)\nspec.loader.exec_module(held)"
    write({"one.py": script.format(""), "two.py": script.format(by_path), "held.py": "x = 1"})
    for name in ("one", "two"):
        finish(start(f"{name}.py", "--run-dir", f"runs/{name}", cwd="."))
        assert Path(f"runs/{name}/script.py").read_text() == Path(f"{name}.py").read_text()
    assert experiments("runs") == {"one": 1, "two": 1}
    assert "held.py" in Run("runs/two").config["modules"]
    assert "script's code differs" in finish(start("two.py", "--run-dir", "runs/one", cwd="."), 1)
    assert load_policy("runs/two")([0, 0]) in (0, 1)


# ---- A folder's flags run no code ----

REPLAY = ["--eval-only", "--eval-episodes", 1, "--run-dir", "../run"]


def tamper(**changes):
    flags = {"env_id": "CartPole-v1", "env_wrappers": [], "env_backend": "auto"} | changes
    write({"../run/config.json": json.dumps({"format": 3, "flags": flags, "training_flags": list(flags)})})
    write({"../run/theirs.py": "def make(): ...", "helpers.py": "import os\nfrom os import getcwd\ndef wrap(env): ..."})


@pytest.mark.parametrize(
    "changes",
    [
        *({"env_id": name, "env_backend": "jax"} for name in ("os:getcwd", "helpers:getcwd", "helpers:os.getcwd")),
        {"env_id": "theirs:make", "env_backend": "jax"},
        {"env_id": "colorsys:Any-v0"},
        {"env_wrappers": ["builtins:print"]},
        {"env_wrappers": ["helpers:wrap", "builtins.print"]},
    ],
)
def test_a_folders_flags_call_nothing_outside_the_users_files(monkeypatch, changes):
    tamper(**changes)
    monkeypatch.syspath_prepend(Path("../run").resolve())
    for flags in (REPLAY, ["--config", "../run/config.json"]):
        with refused("not in your own files"):
            parse(toy, flags)


def test_the_users_own_files_and_what_the_command_line_names_are_trusted():
    tamper(env_id="task:Paid-v0", env_wrappers=["helpers:wrap"], eval_out="elsewhere.csv")
    args = parse(toy, REPLAY)
    assert (args.env_id, args.env_wrappers, args.eval_out) == ("task:Paid-v0", ("helpers:wrap",), None)
    wrapper = "gymnasium.wrappers:FlattenObservation"
    tamper(env_wrappers=[wrapper])
    assert parse(toy, [*REPLAY, "--env-wrappers", wrapper]).env_wrappers == (wrapper,)
