"""One file that needs nothing of this package."""

import ast
import os
from pathlib import Path

import pytest
import toy
from scripts import finish, refused, same, without_the_package
from toy_runs import Run, in_tmp_path  # noqa: F401

from cleanrl_utils import standalone

# It changes the update, takes a name that the harness has too, and imports from the harness inside a function.
READ = "def read():\n    from cleanrl_utils.harness.errors import require as r\n\n    return r(1, '') or 3\n\n\n"
EDITS = {"remaining * pushes": "read() * pushes", "def iterate(": f"{READ}def iterate("}


def alone(script, out="alone.py"):
    standalone.main([script, "--out", out])
    return Path(out).read_text()


def test_an_edited_copy_gives_the_same_results_alone():
    run = Run().edit(EDITS).train(env_id="CartPole-v1", env_backend="gymnasium", eval_episodes=2)
    text = alone(run.script.__file__)
    flags = "--env-id CartPole-v1 --eval-episodes 2 --env-backend subprocess".split()  # whose processes lack it too
    finish(without_the_package("alone.py", *flags, "--run-dir", "b", cwd=Path.cwd()))
    assert same([run.saved_state, run.curves], [Run("b").saved_state, Run("b").curves])
    assert Path("b/script.py").read_text() == text


def test_the_package_is_really_gone_in_that_test():
    output = finish(without_the_package("-c", "import cleanrl_utils", cwd=Path.cwd()), 1)
    assert "No module named 'cleanrl_utils'" in output


@pytest.mark.slow
def test_every_script_is_whole_after_the_harness(script):
    text = alone(script.__file__)
    assert ast.get_docstring(ast.parse(text)) == script.__doc__.strip()
    names = {"__file__": "alone.py", "__name__": __name__, "__package__": None}
    exec(compile(text, "alone.py", "exec"), names)
    assert vars(names["Args"](exp_name="x")) == vars(script.Args(exp_name="x"))


def test_a_file_saved_on_windows_gives_the_same_script():
    Path("windows.py").write_text(Path(toy.__file__).read_text(), "utf-8-sig", newline="\r\n")
    assert alone("windows.py", "a.py") == alone(toy.__file__)


def test_the_modules_that_must_go_with_it_are_named(capsys):
    Path("idea.py").write_text("import json, nets\nfrom cleanrl import ppo")
    Path("nets.py").touch()
    alone("idea.py")
    assert capsys.readouterr().out.endswith("cleanrl/ppo.py, nets.py\n")


@pytest.mark.parametrize(
    "text, out, message",
    [
        ("x = 1", "idea.py", "exists already"),
        ("x = (", "alone.py", "not valid Python"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(text, out, message):
    Path("idea.py").write_text(text)
    with refused(message):
        alone("idea.py", out)
    assert (os.listdir(), Path("idea.py").read_text()) == (["idea.py"], text)
