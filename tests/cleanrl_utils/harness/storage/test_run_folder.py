"""What a run writes, and which folders it takes."""

import shutil
from pathlib import Path

import filelock
import pytest
import toy
from scripts import ROOT, finish, same, start, without_the_package
from toy_runs import Run, train


@pytest.mark.slow
def test_a_users_environment_is_found_in_the_current_folder():
    shutil.copy(ROOT / "tests/support/probes.py", "mine.py")
    flags = ["--env-id", "mine:Count-v0", "--env-backend", "auto", "--env-kwargs", '{"length": 7}']
    assert finish(start(toy.__file__, *flags, cwd=".", CLEANRL_RUN_DIR="a b")).startswith("backend: gymnasium")
    assert Run("a b").result["final_return"] == 7


def test_the_flags_are_logged_as_text(stopped):
    assert b"num_steps = 16" in next(stopped.path.glob("events.*")).read_bytes()


def test_the_config_records_the_experiment_and_a_checkpoint_the_environments_that_can_be_saved():
    first, second = train("a", eval_episodes=1), train("b", env_id="wild:Coin-v0")
    assert first.config["experiment"] != second.config["experiment"]
    assert (bool(first.checkpoint()["envs"]), second.checkpoint()["envs"]) == (True, None)
    assert set(first.checkpoint("best")) - {"crc", "envs_crc"} == {"step", "score", "id", "state"}


def test_a_finished_run_is_left_alone_and_returns_its_state():
    run = train()
    with run.untouched():
        assert same(run.train().state.params, run.saved_state["params"])


def test_other_flags_are_refused_by_name(stopped):
    stopped.refuses(r"trained with --seed 1, --learning-rate 0\.01", learning_rate=0.9, seed=2)


def test_a_folder_in_use_is_refused(stopped):
    with filelock.FileLock(stopped / ".lock"):
        stopped.refuses("in use by another process")


def test_other_code_is_refused(stopped):
    stopped.edit({"-rewards": "rewards"}).refuses("script's code differs")


def test_other_comments_docstrings_and_layout_resume(stopped):
    assert stopped.edit({"# With any": "# If so", "It takes": "Takes", "(axis=0)": "(\naxis=0,\n)"}).train().is_finished


def test_the_folders_script_resumes_with_the_package_gone(stopped):
    output = finish(without_the_package("run/script.py", "--run-dir", "run", cwd=Path.cwd()))
    assert ("Resuming at step 64" in output, stopped.is_finished) == (True, True)


def test_the_folders_script_prefers_its_own_harness_and_a_resume_with_another_keeps_that(stopped):
    stored, text = stopped / "cleanrl_utils/harness/__init__.py", "raise SystemExit('the stored one')"
    stored.write_text(text)
    assert "the stored one" in finish(start(stopped / "script.py", cwd=ROOT), 1)
    (earlier,) = stopped.train().path.glob("cleanrl_utils/until-step-64-*/harness/__init__.py")
    assert (earlier.read_text(), stored.read_text()) == (text, (ROOT / stored.relative_to(stopped)).read_text())


@pytest.mark.parametrize("file", ["checkpoints/latest.msgpack", "config.json"])
def test_a_damaged_file_is_named(stopped, file):
    (stopped / file).write_bytes((stopped / file).read_bytes()[:200])
    stopped.refuses(f"{file} is missing or damaged")


def test_one_wrong_bit_in_the_weights_is_noticed(stopped):
    path = stopped / "checkpoints/latest.msgpack"
    data = bytearray(path.read_bytes())
    data[data.index(stopped.saved_state["params"].tobytes())] ^= 1
    path.write_bytes(data)
    stopped.refuses(r"latest\.msgpack is damaged")


@pytest.mark.parametrize("file", ["events.out.tfevents.1.host", "cleanrl_utils", "result.json"])
def test_another_programs_folder_is_refused(file):
    Path(file).write_text("theirs")
    Run(".").refuses("another program's files")


def test_without_save_model_there_is_no_checkpoint():
    assert train(save_model=False, checkpoint_interval=0.0).is_finished
    assert not Path("run/checkpoints").exists()
