"""A run imports only what it uses, and keeps its compiled programs where no one else can change them."""

import os
import sys

import pytest
from scripts import checkpoint, finish, quick_flags, same, start

from cleanrl import ppo
from cleanrl_utils.harness.system.compile_cache import is_private
from cleanrl_utils.harness.system.late_imports import importing_late


def test_a_repeated_run_imports_little_and_compiles_no_iteration(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    command = ["-X", "importtime", ppo.__file__, *quick_flags(ppo), "--env-id", "gymnax/CartPole-v1", "--run-dir"]
    variables = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_LOG_COMPILES": "1"}
    first, second = (finish(start(*command, name, cwd=tmp_path, **variables)) for name in "ab")
    hit = "Persistent compilation cache hit for 'jit_changed'"  # JAX's name for `initialise` and for `iterate`
    assert (first.count(hit), second.count(hit)) == (0, 2)
    assert same(checkpoint(tmp_path / "a")["state"], checkpoint(tmp_path / "b")["state"])
    assert (tmp_path / "cache/cleanrl-jax").stat().st_mode & 0o777 == 0o700
    imported = {line.rpartition("|")[2].strip() for line in second.splitlines() if line.startswith("import time:")}
    packages = {module.partition(".")[0] for module in imported}
    assert packages & {"gymnax", "envpool", "imageio", "wandb", "seaborn"} == {"gymnax"}


@pytest.mark.parametrize(
    ("parent", "own", "is_used"),
    [(0o755, 0o700, True), (0o1777, 0o755, True), (0o755, 0o770, False), (0o777, 0o700, False)],
)
def test_a_cache_that_others_could_change_is_not_used(tmp_path, parent, own, is_used):
    folder = tmp_path / "parent/cache"
    folder.mkdir(parents=True)
    folder.chmod(own)
    folder.parent.chmod(parent)
    assert is_private(folder) == is_used


def test_another_users_cache_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert not is_private(tmp_path)


def test_a_late_module_is_imported_when_it_is_used(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("ANSWER = 3")
    monkeypatch.syspath_prepend(tmp_path)
    with importing_late("slow_to_import"):
        import slow_to_import
    assert "slow_to_import" not in sys.modules
    assert slow_to_import.ANSWER == sys.modules.pop("slow_to_import").ANSWER == 3
