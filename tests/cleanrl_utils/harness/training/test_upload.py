"""Publishing a run and fetching it, against a stand-in for the Hub."""

import os
import shlex
import shutil

import hub
import pytest
from flax import serialization
from scripts import checkpoint, finish, parse, quick, result, same, start

from cleanrl import dqn
from cleanrl_utils import enjoy
from cleanrl_utils.harness.errors import UserError

NAME = "team/CartPole-v1-my-idea-b-seed1"
FLAGS = {"exp_name": "my idea <b>", "hf_entity": "team", "hidden_sizes": (8, 4), "env_kwargs": {"max_episode_steps": 9}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The library reads these variables when it is imported, which no other test does."""
    with hub.serving() as server, pytest.MonkeyPatch.context() as patch:
        variables = {"HF_ENDPOINT": server.address, "HF_HOME": tmp_path_factory.mktemp("hf"), "HF_TOKEN": hub.TOKEN}
        for name, value in (variables | {"HF_HUB_DISABLE_TELEMETRY": 1, "NO_PROXY": "127.0.0.1"}).items():
            patch.setenv(name, str(value))
        from huggingface_hub import constants

        assert constants.ENDPOINT == server.address
        yield server


@pytest.fixture(scope="module")
def uploaded(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uploaded")
    server.repositories[NAME] = {"events.out.tfevents.1": b"of an earlier upload", "notes.txt": b"the user's own"}
    dqn.train(quick(dqn, folder, upload_model=True, eval_episodes=2, **FLAGS))
    return folder


def test_the_folder_goes_up_without_its_buffer_and_with_a_card(server, uploaded):
    files = server.repositories[NAME]
    state = serialization.msgpack_restore(files["checkpoints/latest.msgpack"])["state"]
    assert state["buffer"] is None
    assert same(state["q"], checkpoint(uploaded)["state"]["q"])
    assert {"script.py", "cleanrl_utils/harness/run.py", "spaces.json", "replay.mp4", "notes.txt"} <= set(files)
    assert [name for name in files if name.startswith("events")] == [path.name for path in uploaded.glob("events*")]
    card = files["README.md"].decode()
    assert f"{sum(result(uploaded)['eval_returns']) / 2:.2f} ±" in card
    assert f"{NAME}/resolve/main/replay.mp4" in card
    (command,) = (shlex.split(line) for line in card.splitlines() if line.startswith("    python script.py"))
    as_typed = {"run_dir": str(uploaded), "eval_episodes": 0, "exp_name": FLAGS["exp_name"], "hf_entity": "team"}
    assert dqn.Args(**vars(parse(dqn, command[2:])) | as_typed) == quick(dqn, uploaded, **FLAGS)


def test_enjoy_runs_code_from_the_hub_only_when_told_to(uploaded, tmp_path):
    with pytest.raises(UserError, match="--trust-remote-code"):
        enjoy.main([f"hf://{NAME}"])
    process = start("-m", "cleanrl_utils.enjoy", f"hf://{NAME}", "--trust-remote-code", "--episodes", 2, cwd=tmp_path)
    assert f"of {result(uploaded)['eval_returns']}" in finish(process)


def test_a_run_on_the_hub_is_a_parent(uploaded, tmp_path):
    flags = FLAGS | {"init_from": f"hf://{NAME}", "learning_starts": 99, "total_timesteps": 32}
    assert same(dqn.train(quick(dqn, tmp_path, **flags)).q.params, checkpoint(uploaded)["state"]["q"]["params"])
    with pytest.raises(UserError, match="cannot fetch hf://no/such"):
        dqn.train(quick(dqn, tmp_path / "other", init_from="hf://no/such"))


@pytest.mark.parametrize(("token", "message"), [("", "needs a token"), ("hf_wrong", "Invalid user token")])
def test_a_missing_or_wrong_token_is_reported_before_training(server, tmp_path, monkeypatch, token, message):
    monkeypatch.setitem(os.environ, "HF_TOKEN", token)
    with pytest.raises(UserError, match=message):
        dqn.train(quick(dqn, tmp_path, upload_model=True))
    assert not any(tmp_path.iterdir())


def test_a_finished_run_without_its_checkpoint_is_not_uploaded(uploaded, tmp_path):
    shutil.copytree(uploaded, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="no checkpoint of its final agent"):
        dqn.train(quick(dqn, tmp_path / "run", upload_model=True, **FLAGS))
