"""What a run writes, and how it is stopped, resumed and replayed."""

import dataclasses
import json
import re
import shutil
import signal
from pathlib import Path

import filelock
import imageio.v2 as imageio
import jax
import numpy as np
import optax
import pytest
from scripts import (
    checkpoint,
    contents,
    curves,
    each,
    finish,
    has_replay,
    is_atari,
    is_procgen,
    kill_after_a_checkpoint,
    name,
    quick,
    quick_flags,
    result,
    same,
    start,
)

from cleanrl import dqn, ppo

DDPG, TD3 = "qf1_values qf1_loss qf_loss actor_loss", "qf1_values qf1_loss qf2_values qf2_loss qf_loss actor_loss"
PPO = "loss policy_loss value_loss entropy old_approx_kl approx_kl clipfrac values explained_variance"
LOSSES = {
    "ppo": PPO,
    "ppg": f"{PPO} aux/kl_loss aux/aux_value_loss aux/real_value_loss",
    "ddpg": DDPG,
    "td3": TD3,
    "sac": f"{TD3} alpha alpha_loss",
    "dqn": "td_loss q_values",
    "c51": "loss q_values",
}


def tags(script):
    losses = {f"losses/{tag}" for tag in LOSSES[name(script).split("_")[0]].split()}
    return losses | {"charts/SPS", "charts/SPS_update"} | (set() if has_replay(script) else {"charts/learning_rate"})


@pytest.fixture
def finished(tmp_path):
    args = quick(ppo, tmp_path, env_id="Acrobot-v1", eval_episodes=2, eval_max_steps=20)
    ppo.train(args)
    return args


def test_a_copy_trains_survives_a_kill_films_and_repeats_itself(script, tmp_path, capsys):
    """All in one, because compiling each script again for each of these would double the tests' time."""
    steps = 32 * (6 if is_procgen(script) else 12 if is_atari(script) else 40 if has_replay(script) else 400)
    shutil.copy(script.__file__, tmp_path / "my idea.py")
    folder, flags = tmp_path / "run", [*quick_flags(script), "--total-timesteps", str(steps), "--cuda", "False"]
    evaluation = ["--eval-episodes", "1", "--eval-max-steps", "24"]
    command = ["my idea.py", *flags, *evaluation, "--capture-video", "--run-dir", "run"]
    kill_after_a_checkpoint(start(*command, "--checkpoint-interval", 0, cwd=tmp_path), folder, signal.SIGKILL)
    saved = checkpoint(folder)["step"]
    assert saved < steps
    output = finish(start(*command, cwd=tmp_path, DISPLAY=""))
    assert re.fullmatch(r"backend: \w+, device: cpu, run folder: run", output.splitlines()[0])
    assert "Warning" not in output
    assert (folder / "script.py").read_bytes() == Path(script.__file__).read_bytes()
    config, logged = json.loads((folder / "config.json").read_text()), curves(folder)
    assert (config["format"], config["flags"]["num_steps"], config["versions"]["jax"]) == (1, 16, jax.__version__)
    assert result(folder)["steps"] == checkpoint(folder)["step"] == steps
    assert tags(script) | {"hyperparameters", "eval/episodic_return"} <= set(logged)
    assert logged["charts/SPS"][:, 0].tolist() == list(range(32, steps + 1, 32))
    frames = imageio.mimread(folder / "videos" / f"{steps}.mp4")
    assert 5 < len(frames) <= 24
    assert not np.array_equal(frames[0], frames[-1])

    before = contents(folder)
    state = script.train(script.parse_args(["--eval-only", *evaluation, "--run-dir", str(folder)]))
    assert capsys.readouterr().out.splitlines()[-1] in output.splitlines()
    assert contents(folder) == before
    if not has_replay(script):  # PPG adds 2 auxiliary steps for every 2 iterations.
        assert optax.tree.get(state.opt_state, "count") == (3 if "ppg" in name(script) else 2) * steps // 32
    elif is_atari(script):  # It refills its buffer, and so skips the updates of 14 steps.
        assert state.q.opt_state.count == sum(not saved <= t < saved + 14 for t in range(16, steps, 4))
    else:  # All steps but resets are there, from before the kill too.
        assert 0 <= state.buffer.added - (steps - len(logged.get("charts/episodic_return", []))) <= 4

    script.train(script.parse_args([*flags, "--run-dir", str(tmp_path / "again")]))
    for tag, again in curves(tmp_path / "again").items():
        if tag.startswith("losses/"):
            np.testing.assert_array_equal(*(x[x[:, 0] <= saved] for x in (again, logged[tag])))


def test_a_run_names_its_folder_and_is_tracked(tmp_path):
    shutil.copy(ppo.__file__, tmp_path / "my idea.py")
    flags = "--eval-episodes 1 --eval-max-steps 8 --capture-video --track".split()
    output = finish(start("my idea.py", *quick_flags(ppo), *flags, cwd=tmp_path))
    (folder,) = (tmp_path / "runs").iterdir()
    assert re.fullmatch(rf"backend: envpool, device: .+, run folder: runs/{folder.name}", output.splitlines()[0])
    assert "Warning" not in output
    assert re.fullmatch(r"CartPole-v1__my-idea__1__\d+", folder.name)
    (tracked,) = tmp_path.glob("wandb/offline-run-*")
    journal = next(tracked.glob("*.wandb")).read_bytes()
    assert all(word.encode() in journal for word in [*tags(ppo), "global_step", "num_steps", "cleanRL"])
    assert (tracked / "files/script.py").exists()
    assert any(tracked.glob("files/media/videos/*.mp4"))


def test_a_script_imports_nothing_from_this_repository(script):
    assert not re.search(r"^\s*(from|import) (cleanrl|benchmark|tools|\.)", Path(script.__file__).read_text(), re.M)


def test_a_users_environment_is_found_in_the_current_folder(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "probes.py", tmp_path / "mine.py")
    flags = [*quick_flags(ppo), "--env-id", "mine:Count-v0", "--env-kwargs", '{"length": 7}']
    assert finish(start(ppo.__file__, *flags, cwd=tmp_path, CLEANRL_RUN_DIR="a b")).startswith("backend: gymnasium")
    assert result(tmp_path / "a b")["final_return"] == 7


@each([ppo, dqn])
def test_the_seed_decides_the_result_and_evaluations_do_not(script, tmp_path):
    first = script.train(quick(script, tmp_path / "a", seed=5))
    assert not same(first[0], script.train(quick(script, tmp_path / "b"))[0])
    assert same(first, script.train(quick(script, tmp_path / "c", seed=5, eval_frequency=96, eval_episodes=3)))


@each([ppo, dqn])
def test_a_signal_leaves_a_checkpoint_of_the_last_step(script, tmp_path):
    command, saved = [script.__file__, *quick_flags(script), "--total-timesteps", 10**8, "--run-dir", tmp_path], 0
    for number, interval in [(signal.SIGTERM, 0.1), (signal.SIGINT, 0)]:
        process = start(*command, "--checkpoint-interval", interval, cwd=tmp_path)
        output, saved = kill_after_a_checkpoint(process, tmp_path, number, saved), checkpoint(tmp_path)["step"]
        assert f"Stopped at step {saved}." in output
        assert curves(tmp_path)["charts/SPS"][:, 0].tolist() == list(range(32, saved + 1, 32))


def test_steps_logged_after_the_last_checkpoint_are_logged_once(tmp_path, monkeypatch):
    args, save = quick(ppo, tmp_path, checkpoint_interval=0.0), ppo.Run.save
    with monkeypatch.context() as patch:
        patch.setattr(ppo.Run, "save", lambda run: save(run) if run.step <= 32 else 1 / (128 - run.step))
        with pytest.raises(ZeroDivisionError):
            ppo.train(args)
    assert (checkpoint(tmp_path)["step"], len(curves(tmp_path)["charts/SPS"])) == (32, 4)
    ppo.train(args)
    rates = curves(tmp_path)["charts/learning_rate"]
    np.testing.assert_allclose(rates, [[32 * (i + 1), args.learning_rate * (1 - i / 4)] for i in range(4)], rtol=1e-6)


def test_a_finished_run_is_left_alone_and_returns_its_state(finished, tmp_path):
    before = contents(tmp_path)
    assert same(ppo.train(finished).params, checkpoint(tmp_path)["state"]["params"])
    assert contents(tmp_path) == before


def test_other_settings_are_refused_by_name(finished, tmp_path, monkeypatch):
    before = contents(tmp_path)
    with pytest.raises(ppo.UserError, match=r"trained with --seed 1, --gamma 0\.99"):
        ppo.train(dataclasses.replace(finished, gamma=0.9, seed=2))
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ppo.UserError, match="in use by another process"):
        ppo.train(finished)
    monkeypatch.setattr(ppo.Run, "SOURCE", ppo.Run.SOURCE.replace(b"0.5 * mean", b"mean"))
    with pytest.raises(ppo.UserError, match="script's text differs"):
        ppo.train(finished)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("file", ["checkpoints/latest.msgpack", "config.json"])
def test_a_damaged_file_is_named(finished, tmp_path, file):
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:200])
    with pytest.raises(ppo.UserError, match=f"{file} is missing or damaged"):
        ppo.train(finished)


def test_one_wrong_bit_in_the_weights_is_noticed(finished, tmp_path):
    data = bytearray((tmp_path / "checkpoints/latest.msgpack").read_bytes())
    data[data.index(checkpoint(tmp_path)["state"]["params"]["params"]["Dense_1"]["kernel"].tobytes())] ^= 1
    (tmp_path / "checkpoints/latest.msgpack").write_bytes(data)
    with pytest.raises(ppo.UserError, match=r"latest\.msgpack is damaged"):
        ppo.train(finished)


def test_another_programs_folder_is_refused(tmp_path):
    (tmp_path / "events.out.tfevents.1.host").write_text("theirs")
    with pytest.raises(ppo.UserError, match="another program's files"):
        ppo.train(quick(ppo, tmp_path))
    assert list(contents(tmp_path).values()) == [b"theirs"]


def test_without_save_model_there_is_no_checkpoint(tmp_path):
    ppo.train(quick(ppo, tmp_path, save_model=False, checkpoint_interval=0.0))
    assert result(tmp_path)["steps"] == 128
    assert not (tmp_path / "checkpoints").exists()
