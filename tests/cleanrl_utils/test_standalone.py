"""One file that needs nothing of this package."""

import ast

import pytest
from scripts import checkpoint, edited_copy, finish, quick, quick_flags, result, same, without_the_package

from cleanrl import ppo
from cleanrl_utils import standalone
from cleanrl_utils.harness.errors import UserError

# It changes the loss, takes a name that the harness has too, and imports from the harness inside a function.
EDITS = {
    "loss = policy_loss +": "loss = read() * policy_loss +",
    "def masked_mean(": "def read():\n    from cleanrl_utils.harness.errors import flag as f\n\n"
    "    return len(f('a'))\n\n\ndef masked_mean(",
}


def test_an_edited_copy_gives_the_same_results_alone(tmp_path):
    idea = edited_copy(ppo, tmp_path, EDITS)
    idea.train(quick(idea, tmp_path / "a", eval_episodes=2, env_backend="gymnasium"))
    standalone.main([idea.__file__, "--out", str(tmp_path / "alone.py")])
    flags = [*quick_flags(ppo), "--eval-episodes", 2, "--env-backend", "subprocess"]  # whose processes lack it too
    finish(without_the_package("alone.py", *flags, "--run-dir", "b", cwd=tmp_path))
    assert same(checkpoint(tmp_path / "a")["state"], checkpoint(tmp_path / "b")["state"])
    assert result(tmp_path / "a")["eval_returns"] == result(tmp_path / "b")["eval_returns"]
    assert (tmp_path / "b/script.py").read_bytes() == (tmp_path / "alone.py").read_bytes()


def test_the_package_is_really_gone_in_that_test(tmp_path):
    assert "No module named 'cleanrl_utils'" in finish(without_the_package(ppo.__file__, cwd=tmp_path), 1)


def test_every_script_is_whole_after_the_harness(script, tmp_path):
    out = tmp_path / "alone.py"
    standalone.main([script.__file__, "--out", str(out)])
    assert ast.get_docstring(ast.parse(out.read_text())) == script.__doc__.strip()
    names = {"__file__": str(out), "__name__": __name__, "__package__": None}
    exec(compile(out.read_text(), out, "exec"), names)
    assert vars(names["Args"](exp_name="x")) == vars(script.Args(exp_name="x"))


def test_a_file_saved_on_windows_gives_the_same_script(tmp_path):
    with open(ppo.__file__, "rb") as file:
        (tmp_path / "windows.py").write_bytes(b"\xef\xbb\xbf" + file.read().replace(b"\n", b"\r\n"))
    standalone.main([ppo.__file__, "--out", str(tmp_path / "a.py")])
    standalone.main([str(tmp_path / "windows.py"), "--out", str(tmp_path / "b.py")])
    assert (tmp_path / "a.py").read_bytes() == (tmp_path / "b.py").read_bytes()


@pytest.mark.parametrize(
    ("text", "out", "message"),
    [
        ("x = 1", "idea.py", "exists already"),
        ("x = (", "alone.py", "not valid Python"),
        ("\nfrom cleanrl import ppo", "alone.py", "line 2 has `from cleanrl import ppo`"),
        ("from cleanrl_utils.harness.nothing import x", "alone.py", "does not exist"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, text, out, message):
    (tmp_path / "idea.py").write_text(text)
    with pytest.raises(UserError, match=message):
        standalone.main([str(tmp_path / "idea.py"), "--out", str(tmp_path / out)])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"idea.py": text}
