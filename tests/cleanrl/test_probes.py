"""Environments with known answers, through the real `train`."""

import jax
import numpy as np
import probes
import pytest
from scripts import QUICK, checkpoint, curves, finish, is_atari, quick, result, start

from cleanrl import ppo

LEARN = {"num_envs": 4, "update_epochs": 2, "total_timesteps": 64 * 150, "learning_rate": 3e-3, "clip_vloss": False}


@pytest.mark.parametrize(("terminate", "expected"), [(False, [9, 10]), (True, [0.9, 1])])
def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(script, probe, terminate, expected):
    flags = LEARN | {"total_timesteps": 64 * 300, "learning_rate": 1e-3 if is_atari(script) else 1e-2}
    args = probe("AB", {"terminate": terminate}, gamma=0.9, gae_lambda=0.0, **flags)
    params, envs = script.train(args).params, script.Envs(args, [0])
    b = jax.jit(envs.step)(envs.handle, np.zeros(1, np.int32))[1].obs
    _, values = script.Agent(2).apply(params, np.concatenate([envs.first_obs, b]))
    assert values.tolist() == pytest.approx(expected, rel=0.02)


def test_every_episode_is_logged_without_its_reset_step(script, probe, tmp_path):
    script.train(probe("Count", num_envs=4, num_steps=2, total_timesteps=64, eval_episodes=5, eval_frequency=24))
    logged = curves(tmp_path)
    steps = [16 * episode + 8 + copy for episode in range(4) for copy in range(1, 5)]
    for tag in ("charts/episodic_return", "charts/episodic_length"):
        assert logged[tag].tolist() == [[step, 3] for step in steps]
    assert logged["eval/episodic_return"].tolist() == [[24, 3], [48, 3], [64, 3]]
    assert (result(tmp_path)["final_return"], result(tmp_path)["eval_returns"]) == (3, [3] * 5)
    if is_atari(script):  # nothing, not a zero, before the first game ends
        assert logged["charts/avg_episodic_return"].tolist() == [[step, 3] for step in range(16, 65, 8)]


def test_actions_start_where_the_space_starts(tmp_path):
    ppo.train(quick(ppo, tmp_path, env_id="probes:Offset-v0", **LEARN))
    assert result(tmp_path)["final_return"] >= 0.98


@pytest.mark.parametrize(("delay", "expected"), [(0, 1.0), (5, 0.5)])
def test_a_cue_helps_only_while_it_shows(script, probe, tmp_path, delay, expected):
    script.train(probe("Cue", {"delay": delay}, **LEARN | {"learning_rate": 5e-4 if is_atari(script) else 3e-3}))
    assert curves(tmp_path)["charts/episodic_return"][-500:, 1].mean() == pytest.approx(expected, abs=0.08)


def test_a_nan_reward_stops_the_run_and_spares_the_checkpoint(script, probe, tmp_path):
    with pytest.raises(script.UserError, match="the reward is not finite at step 1999"):
        script.train(probe("Poison", total_timesteps=4000, checkpoint_interval=0.0))
    assert checkpoint(tmp_path)["step"] == 1984
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(checkpoint(tmp_path)["state"]))
    assert not (tmp_path / "result.json").exists()


def test_an_infinite_loss_is_named(script, probe, tmp_path):
    with pytest.raises(script.UserError, match=r"not finite at step 32: .*losses/value_loss"):
        script.train(probe("Count", {"pay": 1e30}, checkpoint_interval=0.0))
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(("name", "message"), [("Broken", "the probe broke"), ("Poison", "error: the reward is not")])
def test_a_faulty_environment_fails_the_command(tmp_path, name, message):
    flags = [*QUICK.split(), "--total-timesteps", 4000, "--env-id", f"probes:{name}-v0"]
    assert message in finish(start(ppo.__file__, *flags, cwd=tmp_path), status=1)


def test_evaluation_takes_the_first_episode_of_each_copy(script, probe):
    args, expected = probe("Lottery", eval_episodes=12), []
    for seed in script.env_seeds(args.seed, "eval", 128, 12):
        env = probes.Lottery()
        env.reset(seed=seed)
        while not env.step(0)[2]:
            pass
        expected.append(env.t)
    assert script.evaluate(args, script.train(args), 128) == expected


def test_evaluation_of_an_endless_episode_ends(script, probe, tmp_path):
    script.train(probe("Count", {"length": -1}, eval_episodes=2, eval_max_steps=50))
    assert (result(tmp_path)["final_return"], result(tmp_path)["eval_returns"]) == (None, [50, 50])
