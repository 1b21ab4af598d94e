"""Environments as people write them are trained rightly, or refused by name."""

import json
import signal
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
import wild
from scripts import checkpoint, curves, each, finish, play, quick, quick_flags, result, start, wait_for

from cleanrl import dqn, ppo, ppo_atari, ppo_atari_envpool, ppo_cnn, ppo_lstm, ppo_masked
from cleanrl import ppo_continuous_action as continuous
from cleanrl import sac_continuous_action as sac
from cleanrl import td3_continuous_action as td3
from cleanrl_utils import load_policy, plot
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.training.seeds import env_seeds


def train(script, folder, env, kwargs=None, **flags):
    small = {"hidden_sizes": (8,)}
    return script.train(quick(script, folder, env_id=f"wild:{env}-v0", env_kwargs=kwargs or {}, **small | flags))


def test_one_thread_makes_steps_draws_and_closes_an_environment(tmp_path):
    train(sac, tmp_path, "Database", eval_episodes=2, eval_frequency=64, capture_video=True)
    assert len(set(wild.Database.threads) - {"closed"}) == 1
    assert wild.Database.threads.count("closed") == 6


def test_a_mujoco_camera_shows_what_it_does_in_a_plain_loop(tmp_path):
    """In a process of its own, since MuJoCo reads MUJOCO_GL once."""
    (tmp_path / "check.py").write_text("""
import gymnasium as gym, numpy as np, wild
from cleanrl import sac_continuous_action as sac
from cleanrl_utils.harness.training.seeds import env_seeds
kwargs = {"render_mode": "rgb_array", "width": 16, "height": 16, "default_camera_config": {"lookat": [0, 0, 0]}}
flags = dict(total_timesteps=3, num_steps=3, buffer_size=9, batch_size=2, hidden_sizes=(4,), eval_episodes=0)
args = sac.Args(env_id="InvertedPendulum-v5", env_kwargs=kwargs, env_wrappers=("wild:camera",), **flags)
rows = sac.train(args).buffer.rows
env = wild.camera(gym.make("InvertedPendulum-v5", **kwargs))
env.reset(seed=env_seeds(1, "train", 0, 1)[0])
frames = np.array([env.step(3 * np.array(action))[0].ravel() for action in rows.action[:2]])
env.close()
assert frames.any() and np.array_equal(frames, rows.next_obs[:2])
""")
    output = finish(start("check.py", cwd=tmp_path))
    assert "flattens the image of (16, 16, 3), unscaled. ppo_cnn.py" in output


def test_the_global_generators_follow_the_seed_whatever_is_evaluated(tmp_path):
    for run, flags in {"a": {}, "b": {"eval_episodes": 3, "eval_frequency": 64}, "c": {"seed": 2}}.items():
        train(ppo, tmp_path / run, "Global", **flags)
    first, again, other = (result(tmp_path / run)["final_return"] for run in "abc")
    assert first == again != other


def test_a_lone_copy_evaluates_each_episode_on_its_own_seed_once_training_is_closed(tmp_path):
    flags = {"num_envs": 1, "eval_episodes": 10}
    with pytest.raises(UserError, match=r"the licence is in use(.|\n)*--eval-frequency 0"):
        train(ppo, tmp_path, "Exclusive", eval_frequency=64, **flags)
    assert checkpoint(tmp_path)["step"] == 64
    train(ppo, tmp_path, "Exclusive", eval_frequency=0, **flags)
    assert result(tmp_path)["eval_returns"] == [seed % 1000 for seed in env_seeds(1, "eval", 128, 10)]


def test_wide_integers_do_not_wrap():
    obs = continuous.Envs(continuous.Args(env_id="wild:Wide-v0"), list(range(20))).first_obs
    assert set(obs.ravel().tolist()) == {0, 2**32}


@pytest.mark.parametrize(
    ("env_id", "part", "features"), [("wild:Talkative-v0", "hint", 2), ("MiniGrid-Empty-5x5-v0", "mission", 151)]
)
def test_text_is_left_out_and_the_run_says_so(tmp_path, capsys, env_id, part, features):
    state = ppo.train(quick(ppo, tmp_path, env_id=env_id, hidden_sizes=(8,), total_timesteps=32))
    assert state.params["params"]["Dense_0"]["kernel"].shape == (features, 8)
    assert f"obs['{part}'] is left out" in capsys.readouterr().out


def test_a_reward_in_an_array_and_an_uneven_info_do_no_harm(tmp_path):
    train(ppo, tmp_path, "Untidy")
    assert set(curves(tmp_path)["charts/episodic_return"][:, 1]) == {0, 1}


SAME_STEP = {"vector_kwargs": {"autoreset_mode": "SameStep"}}


@pytest.mark.parametrize(
    ("script", "env", "kwargs", "message"),
    [
        (ppo, "Coin", SAME_STEP, "its own way of resetting"),
        (ppo, "SameStep", {}, "its own way of resetting"),
        (ppo, "TwoPlayers", {}, "is a PettingZoo environment.*use mappo.py"),
        (ppo_masked, "Additive", {}, "must hold 1 for allowed and 0 for forbidden"),
        (ppo_masked, "Additive", {"in_obs": True}, "must hold 1 for allowed and 0 for forbidden"),
        (td3, "Vast", {}, "needs finite bounds"),
        (ppo, "Seedless", {}, "takes no seed, which is the old API.*Shimmy"),
        (ppo, "FourValues", {}, "gives four values, which is the old API.*Shimmy"),
        (ppo, "Faulty", {"shown": 5, "space": "Discrete"}, r"holds 5, outside its Discrete\(4\), at step 5$"),
        (ppo, "Faulty", {"shown": [np.nan]}, r"the observation is not finite \(nan\), at step 5$"),
        (ppo, "Faulty", {"shown": [1, 2]}, r"has shape \(2,\), where its space has \(1,\), at step 5$"),
        (ppo, "Faulty", {"shown": [0.5], "space": "bytes"}, r"holds 0.5, outside its Box.*uint8"),
    ],
)
def test_what_would_train_wrongly_is_named(tmp_path, script, env, kwargs, message):
    with pytest.raises(UserError, match=message):
        train(script, tmp_path, env, kwargs)
    assert not (tmp_path / "result.json").exists()


def test_a_nan_that_follows_a_termination_is_never_used(tmp_path):
    train(dqn, tmp_path, "Faulty", {"shown": [np.nan], "at": 5})
    assert checkpoint(tmp_path)["step"] == 128


@pytest.mark.parametrize(("script", "interval"), [(ppo, 60), (dqn, 0)], ids=["ppo", "dqn"])
def test_an_environment_that_raises_leaves_its_exception_and_a_checkpoint(tmp_path, script, interval):
    with pytest.raises(RuntimeError, match=r"^the simulator broke$"):
        train(script, tmp_path, "Mortal", {"fate": "raises"}, total_timesteps=1000, checkpoint_interval=interval)
    assert checkpoint(tmp_path)["step"] == 128
    assert curves(tmp_path)["charts/SPS"][-1, 0] == 128


def test_wrappers_apply_in_order_and_info_gives_curves_to_compare_by(tmp_path, capsys):
    flags = {"env_wrappers": ("wild:doubled", "wild:PlusOne"), "log_info": ("is_success", "absent"), "eval_episodes": 9}
    train(ppo, tmp_path / "runs", "Coin", num_seeds=2, **flags)
    assert capsys.readouterr().out.count("no number in info['absent']") == 2  # once for each seed
    for folder in (tmp_path / "runs").iterdir():
        logged = curves(folder)
        np.testing.assert_array_equal(logged["info/is_success"] * [1, 2] + [0, 1], logged["charts/episodic_return"])
        assert 2 * logged["eval/is_success"][0, 1] + 1 == pytest.approx(np.mean(result(folder)["eval_returns"]))
    plot.main([str(tmp_path / "runs"), "--out", str(tmp_path / "out"), "--tag", "info/is_success", "--formats"])
    assert f"{logged['info/is_success'][:, 1].mean():.6g}" in (tmp_path / "out/runs.csv").read_text()


@pytest.mark.parametrize(
    ("script", "flags", "key", "value"),
    [
        (ppo, {"env_kwargs": {"max_episode_steps": 5}, "env_backend": "envpool"}, "elapsed_step", 5),
        (dqn, {"env_id": "gymnax/CartPole-v1"}, "discount", 0),
        (ppo_atari_envpool, {"env_kwargs": {"max_episode_steps": 5}}, "lives", 5),
        (ppo_atari, {"env_kwargs": {"max_num_frames_per_episode": 80}}, "lives", 5),
    ],
    ids=["envpool", "jax", "host", "ale"],
)
def test_every_backend_gives_its_info(tmp_path, monkeypatch, script, flags, key, value):
    monkeypatch.setattr(script, "nature_cnn", lambda _: lambda x: x[:, 0, 0], raising=False)
    script.train(quick(script, tmp_path, log_info=(key,), eval_episodes=2, **flags))
    assert set(curves(tmp_path)[f"info/{key}"][:, 1]) == {result(tmp_path)["eval_info"][key]} == {value}


def test_a_process_for_each_copy_gives_the_same_run(tmp_path):
    gym.register("Unimportable-v0", lambda: wild.Coin(), disable_env_checker=True)  # as if in the user's script
    for backend in ("gymnasium", "subprocess"):
        flags = {"env_backend": backend, "env_wrappers": ("wild:doubled",), "log_info": ("is_success",)}
        ppo.train(quick(ppo, tmp_path / backend, env_id="Unimportable-v0", eval_episodes=3, **flags))
    ours, theirs = (
        {tag: x.tolist() for tag, x in curves(run).items() if "SPS" not in tag} for run in tmp_path.iterdir()
    )
    assert ours == theirs


def living(folder):
    pids = [int(path.stem) for path in folder.glob("*.pid")]
    assert pids
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(("fate", "message"), [("raises", "the simulator broke"), ("dies", "was killed by SIGKILL")])
def test_a_copys_process_that_fails_ends_the_run_and_all_the_others(tmp_path, fate, message):
    kwargs = {"fate": fate, "marks": str(tmp_path)}
    with pytest.raises(UserError, match=message):
        train(ppo, tmp_path / "run", "Mortal", kwargs, env_backend="subprocess", total_timesteps=1000)
    assert checkpoint(tmp_path / "run")["step"] == 128
    assert not living(tmp_path)


@pytest.mark.slow
def test_a_second_interrupt_ends_a_run_whose_environment_hangs_and_leaves_no_process(tmp_path):
    kwargs = json.dumps({"fate": "hangs", "at": 5, "marks": str(tmp_path)})
    flags = [*quick_flags(dqn), "--env-id", "wild:Mortal-v0", "--env-kwargs", kwargs, "--env-backend", "subprocess"]
    process = start(dqn.__file__, *flags, cwd=tmp_path)
    wait_for((tmp_path / "hanging").exists, process)
    process.send_signal(signal.SIGINT)
    threading.Timer(0.5, process.send_signal, [signal.SIGINT]).start()
    assert "Traceback" not in finish(process, 130)  # The copies hold the pipe open until they end.
    wait_for(lambda: not living(tmp_path))


@each([ppo, ppo_cnn])
def test_only_a_script_that_flattens_an_image_warns_of_it(script, tmp_path, capsys):
    train(script, tmp_path, "Square", {"side": 16}, total_timesteps=32)
    assert ("ppo_cnn.py learns from images" in capsys.readouterr().out) == (script is ppo)


def test_draws_from_an_environments_spaces_follow_the_seed_whatever_is_evaluated(tmp_path):
    for run, flags in {"a": {}, "b": {"eval_episodes": 3, "eval_frequency": 64}, "c": {"seed": 2}}.items():
        train(ppo, tmp_path / run, "Rival", **flags)
    first, again, other = (result(tmp_path / run)["final_return"] for run in "abc")
    assert first == again != other


def test_text_and_a_mask_in_info_go_together(tmp_path):
    train(ppo_masked, tmp_path, "TalkativeAndMasked")
    assert result(tmp_path)["final_return"] == 1
    assert load_policy(tmp_path)({"coin": 1, "hint": "name it"}, mask=[0, 1]) == 1


@pytest.mark.parametrize(("script", "warns"), [(ppo, True), (ppo_masked, False)])
def test_a_script_that_does_not_heed_a_mask_names_one_that_does(script, warns, tmp_path, capsys):
    train(script, tmp_path, "TalkativeAndMasked", total_timesteps=32)
    assert ("mask in info['action_mask']. ppo_general.py" in capsys.readouterr().out) == warns


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_with_running_statistics_is_refused_for_a_script_that_keeps_them(wrapper, tmp_path):
    with pytest.raises(UserError, match=f"{wrapper} keeps running statistics.*ppo_general.py"):
        train(ppo, tmp_path, "Coin", env_wrappers=(f"gymnasium.wrappers:{wrapper}",))


@each([continuous, ppo_lstm])
def test_ppo_explores_a_box_that_is_far_from_zero_and_its_policy_acts_on_the_bare_task(script, tmp_path):
    train(script, tmp_path, "Valve", learning_rate=0.0)
    paid = curves(tmp_path)["charts/episodic_return"][:, 1]
    assert (paid.min(), paid.max()) == (100, 300)
    assert load_policy(tmp_path, greedy=True)([0]) == pytest.approx([200, 0], abs=3)


def test_helpers_of_a_copys_process_neither_take_its_requests_nor_hide_its_death(tmp_path):
    try:
        with pytest.raises(UserError, match="was killed by SIGKILL"):
            kwargs = {"marks": str(tmp_path)}
            train(ppo, tmp_path / "run", "Sociable", kwargs, env_backend="subprocess", total_timesteps=1000)
        assert living(tmp_path)  # The run has not waited for them.
    finally:
        for pid in living(tmp_path):
            psutil.Process(pid).kill()
    assert checkpoint(tmp_path / "run")["step"] == 128


@pytest.mark.parametrize("env_id", ["Humanoid-v4", "HumanoidStandup-v4"])
def test_a_humanoid_feels_contact_forces_in_envpool_as_in_gymnasium(env_id):
    for backend in ("envpool", "gymnasium"):
        envs = continuous.Envs(continuous.Args(env_id=env_id, env_backend=backend), [1])
        _, steps = play(envs, envs.handle, np.zeros((30, 1, 17), np.float32))
        assert steps.obs[..., -84:].any()
