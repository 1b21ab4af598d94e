import shlex

import pytest
from launches import STAND_IN

from cleanrl_utils import benchmark


@pytest.fixture(autouse=True)
def gate(tmp_path, monkeypatch):
    """The file that gated runs wait for, in the folder that the test works in."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "open"
    (tmp_path / "open").touch()


@pytest.fixture
def do(monkeypatch, capsys):
    """Launches in this process, and returns the output."""

    def do(flags="", command=STAND_IN, env_ids=("A",), status=0):
        monkeypatch.setenv("WANDB_TAGS", "mine")
        words = ["--env-ids", *env_ids, "--command", command, "--workers", "2", *shlex.split(flags)]
        assert benchmark.main(words) == status
        return capsys.readouterr().out

    return do
