"""What a run writes, and how it is stopped, resumed and replayed."""

import dataclasses
import re
import shutil
import signal
from pathlib import Path

import filelock
import numpy as np
import pytest
from scripts import (
    ROOT,
    checkpoint,
    contents,
    curves,
    each,
    edited_copy,
    finish,
    kill_after_a_checkpoint,
    quick,
    quick_flags,
    result,
    same,
    start,
    stop_at,
    tags,
    without_the_package,
)

from cleanrl import dqn, ppo
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.storage import description
from cleanrl_utils.harness.storage.events import read_file


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch, stop_at(64, patch):
        ppo.train(quick(ppo, folder))
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """The flags of a run in `tmp_path` that was stopped halfway."""
    shutil.copytree(stopped_once, tmp_path, dirs_exist_ok=True)
    return quick(ppo, tmp_path)


def test_a_copy_in_another_folder_names_its_run_and_is_tracked(tmp_path):
    shutil.copy(ppo.__file__, tmp_path / "my idea.py")
    flags = "--eval-episodes 1 --eval-max-steps 8 --capture-video --track --cuda False".split()
    output = finish(start("my idea.py", *quick_flags(ppo), *flags, cwd=tmp_path, DISPLAY=""))
    (folder,) = (tmp_path / "runs").iterdir()
    assert output.splitlines()[0] == f"backend: envpool, device: cpu, run folder: runs/{folder.name}"
    assert "Warning" not in output
    assert re.fullmatch(r"CartPole-v1__my-idea__1__\d+", folder.name)
    (tracked,) = tmp_path.glob("wandb/offline-run-*")
    journal = next(tracked.glob("*.wandb")).read_bytes()
    assert all(word.encode() in journal for word in [*tags(ppo), "global_step", "num_steps", "cleanRL"])
    assert (tracked / "files/script.py").exists()
    assert any(tracked.glob("files/media/videos/*.mp4"))


def test_a_users_environment_is_found_in_the_current_folder(tmp_path):
    shutil.copy(ROOT / "tests/support/probes.py", tmp_path / "mine.py")
    flags = [*quick_flags(ppo), "--env-id", "mine:Count-v0", "--env-kwargs", '{"length": 7}']
    assert finish(start(ppo.__file__, *flags, cwd=tmp_path, CLEANRL_RUN_DIR="a b")).startswith("backend: gymnasium")
    assert result(tmp_path / "a b")["final_return"] == 7


def test_the_flags_are_logged_as_text(stopped, tmp_path):
    assert "num_steps = 16" in read_file(next(tmp_path.glob("events.*"))).hyperparameters


@each([ppo, dqn])
def test_the_seed_decides_the_result_and_evaluations_do_not(script, tmp_path):
    first = script.train(quick(script, tmp_path / "a", seed=5))
    assert not same(first[0], script.train(quick(script, tmp_path / "b"))[0])
    assert same(first, script.train(quick(script, tmp_path / "c", seed=5, eval_frequency=96, eval_episodes=3)))


@pytest.mark.slow
def test_a_signal_leaves_a_checkpoint_of_the_last_step_and_a_kill_loses_only_what_followed_one(tmp_path):
    command = [dqn.__file__, *quick_flags(dqn), "--total-timesteps", 10**8, "--run-dir", tmp_path]
    saved = 0
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        process = start(*command, "--checkpoint-interval", 0.1, cwd=tmp_path)
        output = kill_after_a_checkpoint(process, tmp_path, number, saved)
        assert (f"Resuming at step {saved}." in output) == (saved > 0)
        saved = checkpoint(tmp_path)["step"]
        if number != signal.SIGKILL:
            assert f"Stopped at step {saved}." in output
            assert curves(tmp_path)["charts/SPS"][:, 0].tolist() == list(range(32, saved + 1, 32))


def test_steps_logged_after_the_last_checkpoint_are_logged_once(stopped, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainingRun, "save", lambda run: 1 / 0)
        ppo.train(stopped)
    assert (checkpoint(tmp_path)["step"], len(curves(tmp_path)["charts/SPS"])) == (64, 4)
    ppo.train(stopped)
    expected = [[32 * (i + 1), stopped.learning_rate * (1 - i / 4)] for i in range(4)]
    np.testing.assert_allclose(curves(tmp_path)["charts/learning_rate"], expected, rtol=1e-6)


def test_a_finished_run_is_left_alone_and_returns_its_state(stopped, tmp_path):
    ppo.train(stopped)
    before = contents(tmp_path)
    assert same(ppo.train(stopped).params, checkpoint(tmp_path)["state"]["params"])
    assert contents(tmp_path) == before


def assert_refused(script, args, message):
    before = contents(Path(args.run_dir))
    with pytest.raises(UserError, match=message):
        script.train(args)
    assert contents(Path(args.run_dir)) == before


def test_other_flags_are_refused_by_name(stopped):
    assert_refused(ppo, dataclasses.replace(stopped, gamma=0.9, seed=2), r"trained with --seed 1, --gamma 0\.99")


def test_a_folder_in_use_is_refused(stopped, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        assert_refused(ppo, stopped, "in use by another process")


def test_other_code_is_refused(stopped, tmp_path, tmp_path_factory):
    idea = edited_copy(ppo, tmp_path_factory.mktemp("idea"), {"0.5 * mean": "mean"})
    assert_refused(idea, quick(idea, tmp_path), "script's code differs")


def test_other_comments_docstrings_and_layout_resume(stopped, tmp_path, tmp_path_factory):
    edits = {"# the discount": "# gamma", "Play a rollout": "Play", "jnp.exp(log_ratio)": "jnp.exp(\n log_ratio,\n)"}
    idea = edited_copy(ppo, tmp_path_factory.mktemp("idea"), edits)
    idea.train(quick(idea, tmp_path))
    assert result(tmp_path)["steps"] == 128


def test_the_folders_script_resumes_with_the_package_gone(stopped, tmp_path):
    output = finish(without_the_package(tmp_path / "script.py", *quick_flags(ppo), "--run-dir", tmp_path, cwd=tmp_path))
    assert "Resuming at step 64" in output
    assert result(tmp_path)["steps"] == 128


def test_the_folders_script_prefers_its_own_harness_to_the_installed_one(stopped, tmp_path):
    (tmp_path / "cleanrl_utils/harness/__init__.py").write_text("raise SystemExit('the stored one')")
    assert "the stored one" in finish(start(tmp_path / "script.py", cwd=ROOT), 1)


def test_a_resume_with_another_harness_stores_it_and_keeps_the_earlier_one(stopped, tmp_path, monkeypatch):
    monkeypatch.setitem(description.HARNESS_FILES, "run.py", b"# upgraded")
    ppo.train(stopped)
    assert (tmp_path / "cleanrl_utils/harness/run.py").read_bytes() == b"# upgraded"
    (earlier,) = tmp_path.glob("cleanrl_utils/until-step-64-*/harness/run.py")
    assert earlier.read_bytes() == (ROOT / "cleanrl_utils/harness/run.py").read_bytes()


@pytest.mark.parametrize("file", ["checkpoints/latest.msgpack", "config.json"])
def test_a_damaged_file_is_named(stopped, tmp_path, file):
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:200])
    assert_refused(ppo, stopped, f"{file} is missing or damaged")


def test_one_wrong_bit_in_the_weights_is_noticed(stopped, tmp_path):
    data = bytearray((tmp_path / "checkpoints/latest.msgpack").read_bytes())
    data[data.index(checkpoint(tmp_path)["state"]["params"]["params"]["Dense_1"]["kernel"].tobytes())] ^= 1
    (tmp_path / "checkpoints/latest.msgpack").write_bytes(data)
    assert_refused(ppo, stopped, r"latest\.msgpack is damaged")


@pytest.mark.parametrize("file", ["events.out.tfevents.1.host", "cleanrl_utils", "result.json"])
def test_another_programs_folder_is_refused(tmp_path, file):
    (tmp_path / file).write_text("theirs")
    assert_refused(ppo, quick(ppo, tmp_path), "another program's files")


def test_without_save_model_there_is_no_checkpoint(tmp_path):
    ppo.train(quick(ppo, tmp_path, save_model=False, checkpoint_interval=0.0))
    assert result(tmp_path)["steps"] == 128
    assert not (tmp_path / "checkpoints").exists()
