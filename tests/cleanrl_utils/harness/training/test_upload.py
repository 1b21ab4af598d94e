"""Publishing a run and fetching it, against a stand-in for the Hub."""

import json
import os
import shlex
import shutil
import sys

import hub
import pytest
from flax import serialization
from launches import launch
from scripts import (
    assert_close,
    checkpoint,
    curves,
    edited_copy,
    finish,
    parse,
    quick,
    quick_flags,
    result,
    same,
    start,
)

from cleanrl import dqn, ppo
from cleanrl_utils import enjoy, load_policy
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.sharing.repositories import check_write_access
from cleanrl_utils.harness.storage.events import read_file
from cleanrl_utils.harness.training.upload import upload_run

NAME = "team/CartPole-v1-my-idea-b-seed1"
FLAGS = {"exp_name": "my idea <b>", "hf_entity": "team", "hidden_sizes": (8, 4), "env_kwargs": {"max_episode_steps": 9}}


@pytest.fixture(scope="session")
def one_server():
    """A process keeps the address that it first read, and a worker may come back to this module after others."""
    with hub.serving() as server:
        yield server


@pytest.fixture(scope="module")
def server(one_server, tmp_path_factory):
    """The library reads these variables when it is imported, which no other test does."""
    server = one_server
    server.repositories, server.private = {}, set()
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.getbasetemp() / "hf"
        variables = {"HF_ENDPOINT": server.address, "HF_HOME": home, "HF_TOKEN": hub.TOKEN}
        for name, value in (variables | {"HF_HUB_DISABLE_TELEMETRY": 1, "NO_PROXY": "127.0.0.1"}).items():
            patch.setenv(name, str(value))
        from huggingface_hub import constants

        assert constants.ENDPOINT == server.address
        yield server


@pytest.fixture(scope="module")
def uploaded(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uploaded")
    args = quick(dqn, folder, upload_model=True, eval_episodes=2, **FLAGS)
    dqn.train(args)
    server.repositories[NAME] |= {"events.out.tfevents.1": b"of an earlier upload", "notes.txt": b"the user's own"}
    dqn.train(args)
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


@pytest.fixture
def empty_hub(server, monkeypatch):
    for name, empty in {"repositories": {}, "private": set(), "before_commit": []}.items():
        monkeypatch.setattr(server, name, empty)
    return server


@pytest.fixture
def upload(uploaded, empty_hub, tmp_path):
    """Uploads a copy of the finished run, as if it had been trained with these flags, and returns its folder."""

    def call(**flags):
        folder = shutil.copytree(uploaded, tmp_path / str(len(list(tmp_path.iterdir()))))
        config = json.loads((folder / "config.json").read_text())
        config["flags"] |= flags
        (folder / "config.json").write_text(json.dumps(config))
        saved = checkpoint(folder) | {"id": repr(flags)}
        args = quick(dqn, folder, upload_model=True, **FLAGS | flags)
        upload_run(args, folder, saved, saved.pop("state"), folder / "no video")
        return folder

    return call


def uploaded_flags(server, flag):
    """The value of this flag in each repository that has a run."""
    configs = {name: files["config.json"] for name, files in server.repositories.items() if "config.json" in files}
    return {name: json.loads(config)["flags"][flag] for name, config in configs.items()}


@pytest.mark.parametrize("public", [False, True])
def test_an_upload_is_private_unless_asked(empty_hub, upload, public):
    upload(hf_public=public)
    assert list(empty_hub.repositories) == [NAME]
    assert empty_hub.private == (set() if public else {NAME})


@pytest.mark.parametrize("public", [False, True])
def test_a_repository_with_the_other_visibility_is_left_alone(empty_hub, upload, public):
    upload(hf_public=not public)
    before = dict(empty_hub.repositories[NAME])
    upload(hf_public=public)
    assert empty_hub.repositories[NAME] == before
    (other,) = set(empty_hub.repositories) - {NAME}
    assert empty_hub.private == {NAME if public else other}
    empty_hub.private ^= {other}
    with pytest.raises(UserError, match=f"{other} is not"):
        upload(hf_public=public)


@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("learning_rate", [0.1, 0.2]),
        ("exp_name", ["基线", "微调"]),
        ("env_kwargs", [{"map": "/home/ann/a.txt"}, {"map": "/home/ann/b.txt"}]),
    ],
)
def test_two_experiments_are_both_kept_and_a_repeat_finds_its_own(empty_hub, upload, flag, values):
    for value in values + values:
        upload(**{flag: value})
    first, second = empty_hub.repositories
    assert second.startswith(f"{first}-")
    assert list(uploaded_flags(empty_hub, flag).values()) == (
        values if flag != "env_kwargs" else [{"map": "REDACTED"}] * 2
    )


def test_an_upload_of_release_0_2_0_is_replaced_only_by_its_own_run(empty_hub, upload):
    flags = {"hf_public": True, "env_kwargs": {"api_key": "sesame"}}
    folder = upload(**flags)
    empty_hub.repositories[NAME] = {name: (folder / name).read_bytes() for name in ("config.json", "script.py")}
    upload(**flags, learning_rate=0.5)
    assert set(empty_hub.repositories[NAME]) == {"config.json", "script.py"}
    upload(**flags)
    assert "result.json" in empty_hub.repositories[NAME]


def test_a_repository_of_another_program_is_left_alone(empty_hub, upload):
    empty_hub.repositories[NAME] = {"README.md": b"another agent"}
    upload(hf_public=True)
    assert empty_hub.repositories[NAME] == {"README.md": b"another agent"}
    assert len(uploaded_flags(empty_hub, "seed")) == 1


def test_an_upload_that_is_overtaken_takes_another_name(empty_hub, upload):
    empty_hub.before_commit.append(lambda name: empty_hub.repositories[name].update({"README.md": b"the quicker"}))
    upload()
    assert empty_hub.repositories[NAME]["README.md"] == b"the quicker"
    assert len(uploaded_flags(empty_hub, "seed")) == 1


def test_a_token_that_only_reads_is_reported_before_training(server, tmp_path, monkeypatch):
    monkeypatch.setitem(server.account, "auth", {"accessToken": {"role": "read"}})
    with pytest.raises(UserError, match="cannot write to the repositories of owner"):
        dqn.train(quick(dqn, tmp_path, upload_model=True))
    assert not any(tmp_path.iterdir())


def scoped(name, permission):
    return {"role": "fineGrained", "fineGrained": {"scoped": [{"entity": {"name": name}, "permissions": [permission]}]}}


@pytest.mark.parametrize(
    ("token", "allowed", "refused"),
    [
        ({"role": "write"}, ["", "Team"], ["readers", "strangers"]),
        (scoped("team", "repo.write"), ["team"], [""]),
        (scoped("owner", "repo.content.read"), [], ["", "team"]),
    ],
)
def test_write_access_is_that_of_the_token_for_the_entity(token, allowed, refused):
    teams = [{"name": "team", "roleInOrg": "contributor"}, {"name": "readers", "roleInOrg": "read"}]
    account = {"name": "owner", "orgs": teams, "auth": {"accessToken": token}}
    for entity in allowed:
        check_write_access(account, entity)
    for entity in refused:
        with pytest.raises(UserError, match="cannot write"):
            check_write_access(account, entity)


def test_a_refused_upload_fails_the_launch_and_a_repeat_retries(empty_hub, tmp_path):
    command = shlex.join([sys.executable, ppo.__file__, *quick_flags(ppo), "--upload-model"])
    empty_hub.before_commit.append(lambda _: 403)
    assert "is refused" in finish(launch(tmp_path, "--num-seeds", 1, command=command, env_ids=["CartPole-v1"]), 1)
    finish(launch(tmp_path, "--num-seeds", 1, command=command, env_ids=["CartPole-v1"]))
    assert uploaded_flags(empty_hub, "seed") == {"owner/CartPole-v1-ppo-seed1": 1}


REMOTE_ENV = """
import gymnasium as gym

PASSWORD = "sesame"

def make(api_key, url, map_file, key_size, render_mode=None):
    assert key_size == 3
    return gym.make("CartPole-v1").unwrapped

gym.register("Remote-v0", make, max_episode_steps=9)
"""


def test_an_upload_holds_no_credential_or_local_path_and_still_serves(empty_hub, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "remote.py").write_text(REMOTE_ENV)
    script = edited_copy(ppo, tmp_path, {"    num_envs: int": '    sim_token: str = "sesame"\n    num_envs: int'})
    options = {"api_key": "sesame", "url": "ws://me:sesame@sim.invalid", "map_file": f"{tmp_path}/map", "key_size": 3}
    flags = {"env_id": "remote:Remote-v0", "env_kwargs": options, "sim_token": "open sesame"}
    script.train(quick(script, "parent-folder", **flags))
    folder = tmp_path / "child"
    state = script.train(quick(script, folder, **flags, init_from="parent-folder", upload_model=True, eval_episodes=2))

    ((name, files),) = empty_hub.repositories.items()
    private = [b"sesame", b"parent-folder", os.fsencode(tmp_path)]
    assert not [(file, word) for file, content in files.items() for word in private if word in content]
    assert {"remote.py", "__main__.py"} <= set(files)
    assert b'"origin"' not in files["config.json"]
    for said in (capsys.readouterr().out, files["README.md"].decode()):
        assert all(place in said for place in ["flags.env_kwargs.url", "parent.flags.sim_token", "script.py, line"])

    (tmp_path / "remote.py").unlink()
    replay = [f"hf://{name}", "--trust-remote-code", "--episodes", 2, "--sim-token", "the reader's own"]
    output = finish(start("-m", "cleanrl_utils.enjoy", *replay, cwd=tmp_path))
    assert f"of {result(folder)['eval_returns']}" in output
    assert "differs" not in output
    (download,) = tmp_path.glob("runs/hf__*")
    assert same(curves(download), curves(folder))
    (events,) = download.glob("events*")
    assert "'key_size': 3" in read_file(events).hyperparameters
    assert read_file(events).damaged_after is None
    cut = events.read_bytes()[checkpoint(download)["logs"][events.name] :]
    assert cut == (folder / events.name).read_bytes()[checkpoint(folder)["logs"][events.name] :]
    assert load_policy(download)([0.0] * 4) in (0, 1)
    (tmp_path / "remote.py").write_text(REMOTE_ENV)
    child = script.train(quick(script, tmp_path / "tuned", **flags, init_from=f"hf://{name}", learning_rate=1e-30))
    assert_close(child.params, state.params)
