"""A run imports only what it uses, and keeps its compiled programs where no one else can change them."""

import os
import re
from pathlib import Path

import pytest
import toy
from scripts import finish, same, start
from toy_runs import Run

from cleanrl_utils.harness.system.device import is_private


@pytest.mark.slow
def test_a_repeated_run_imports_little_and_compiles_no_iteration(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    command = ["-X", "importtime", toy.__file__, "--env-id", "gymnax/CartPole-v1", "--run-dir"]
    variables = {"XDG_CACHE_HOME": str(Path.cwd()), "JAX_LOG_COMPILES": "1"}
    first, second = (finish(start(*command, name, cwd=".", **variables)) for name in "ab")
    largest = max(Path("cleanrl-jax").iterdir(), key=os.path.getsize)  # the iteration
    hit = f"with key '{largest.name.removesuffix('-cache')}'"
    assert [bool(re.search(f"cache hit .* {hit}", output)) for output in (first, second)] == [False, True]
    assert same(Run("a").saved_state, Run("b").saved_state)
    assert Path("cleanrl-jax").stat().st_mode & 0o777 == 0o700
    assert set(re.findall(r"\| +(gymnax|envpool|imageio|wandb|seaborn)\b", second)) == {"gymnax"}


@pytest.mark.parametrize(
    "parent, own, is_used", [(0o755, 0o700, True), (0o1777, 0o755, True), (0o755, 0o770, False), (0o777, 0o700, False)]
)
def test_a_cache_that_others_could_change_is_not_used(tmp_path, parent, own, is_used):
    os.mkdir("cache")
    os.chmod("cache", own)
    tmp_path.chmod(parent)
    assert is_private(tmp_path / "cache") == is_used


def test_another_users_cache_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert not is_private(tmp_path)
