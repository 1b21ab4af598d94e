"""Environments with known answers, through the real `train`."""

import jax
import numpy as np
import probes
import pytest
from scripts import (
    SCRIPTS,
    checkpoint,
    curves,
    each,
    each_ppo,
    finish,
    has_replay,
    is_atari,
    is_continuous,
    network,
    quick,
    quick_flags,
    result,
    start,
)

from cleanrl import dqn, ppo
from cleanrl import ppo_atari_envpool_xla_jax as atari

ON_POLICY = {"update_epochs": 2, "total_timesteps": 64 * 150, "learning_rate": 3e-3, "clip_vloss": False}
OFF_POLICY = {"total_timesteps": 64 * 30, "learning_starts": 256, "batch_size": 32, "tau": 0.2, "learning_rate": 1e-3}
OFF_POLICY |= {"train_frequency": 1, "target_network_frequency": 3, "v_min": -1.0, "v_max": 15.0, "n_atoms": 17}
OFF_POLICY |= {"policy_lr": 1e-3, "autotune": False, "alpha": 0.0}


def fast_learning(script, **flags):
    """Those of the settings for a probe that this script has."""
    flags = (OFF_POLICY if has_replay(script) else ON_POLICY) | {"num_envs": 4} | flags
    return {flag: value for flag, value in flags.items() if hasattr(script.Args, flag)}


def state_values(script, args, envs, state, obs):
    if not has_replay(script):
        return script.Agent(envs.num_actions).apply(state.params, obs)[1]
    if is_continuous(script):
        return script.q_values(state.critics.params, obs, script.act(args, envs, state, obs, state.key))[0]
    return network(script, args, envs).apply(state.q.params, obs).max(axis=1)


@pytest.mark.parametrize(("terminate", "expected"), [(False, [9, 10]), (True, [0.9, 1])])
def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(script, probe, terminate, expected):
    flags = {"gamma": 0.9, "gae_lambda": 0.0, "norm_obs": False, "norm_reward": False}
    if not has_replay(script):
        flags |= {"total_timesteps": 64 * 300, "learning_rate": 1e-3 if is_atari(script) else 1e-2}
    args = probe("AB", {"terminate": terminate}, **fast_learning(script, **flags))
    state, envs = script.train(args), script.Envs(args, [0])
    obs = np.concatenate([envs.first_obs, jax.jit(envs.step)(envs.handle, np.zeros(1, np.int32))[1].obs])
    values = jax.jit(lambda state: state_values(script, args, envs, state, obs))(state)
    assert values.tolist() == pytest.approx(expected, rel=0.02)


def test_every_episode_is_logged_and_evaluated_without_its_reset_step(script, probe, tmp_path):
    args = probe("Count", num_envs=4, num_steps=2, total_timesteps=64, eval_episodes=5, eval_frequency=24)
    state, logged = script.train(args), curves(tmp_path)
    steps = [16 * episode + 8 + copy for episode in range(4) for copy in range(1, 5)]
    for tag in ("charts/episodic_return", "charts/episodic_length"):
        assert logged[tag].tolist() == [[step, 3] for step in steps]
    assert logged["eval/episodic_return"].tolist() == [[24, 3], [48, 3], [64, 3]]
    assert (result(tmp_path)["final_return"], result(tmp_path)["eval_returns"]) == (3, [3] * 5)
    if script is atari:  # nothing, not a zero, before the first game ends
        assert logged["charts/avg_episodic_return"].tolist() == [[step, 3] for step in range(16, 65, 8)]

    # An evaluation takes the first episode of each copy, however long.
    expected = [first_lottery(seed) for seed in script.env_seeds(args.seed, "eval", 128, 12)]
    assert script.evaluate(probe("Lottery", eval_episodes=12), state, 128) == expected


def first_lottery(seed):
    env = probes.Lottery()
    env.reset(seed=seed)
    while not env.step(0)[2]:
        pass
    return env.t


@each([ppo, dqn])
def test_actions_start_where_the_space_starts(script, tmp_path):
    script.train(quick(script, tmp_path, env_id="probes:Offset-v0", **fast_learning(script, end_e=0.0)))
    assert result(tmp_path)["final_return"] >= 0.98


def cue_score(script, probe, folder, delay):
    flags = fast_learning(script, end_e=0.0, **{"learning_rate": 5e-4} if is_atari(script) else {})
    script.train(probe("Cue", {"delay": delay}, **flags))
    return curves(folder)["charts/episodic_return"][-400:, 1].mean()


@each(script for script in SCRIPTS if not (has_replay(script) and is_continuous(script)))  # Skew is theirs.
def test_a_cue_is_followed(script, probe, tmp_path):
    assert cue_score(script, probe, tmp_path, delay=0) == pytest.approx(1, abs=0.08)


@each_ppo
def test_a_cue_is_not_remembered(script, probe, tmp_path):
    assert cue_score(script, probe, tmp_path, delay=5) == pytest.approx(0.5, abs=0.08)


@each(script for script in SCRIPTS if has_replay(script) and is_continuous(script))
def test_the_best_action_of_a_skewed_box_is_found(script, tmp_path):
    flags = fast_learning(script, total_timesteps=64 * 60, learning_starts=1500, eval_episodes=8)
    script.train(quick(script, tmp_path, env_id="probes:Skew-v0", **flags))
    assert min(result(tmp_path)["eval_returns"]) > -0.05  # The centre of the box earns -0.45.


def test_a_nan_reward_stops_the_run_and_spares_the_checkpoint(script, probe, tmp_path):
    flags = {"learning_starts": 1900} if has_replay(script) else {}
    with pytest.raises(script.UserError, match="the reward is not finite at step 1999"):
        script.train(probe("Poison", total_timesteps=4000, checkpoint_interval=0.0, **flags))
    assert checkpoint(tmp_path)["step"] == 1984
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(checkpoint(tmp_path)["state"]))
    assert not (tmp_path / "result.json").exists()


@each([ppo, atari, dqn])
def test_an_infinite_loss_is_named(script, probe, tmp_path):
    with pytest.raises(script.UserError, match=r"not finite at step 32: .*losses/(value|td)_loss"):
        script.train(probe("Count", {"pay": 1e30}, checkpoint_interval=0.0))
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(("probe_name", "message"), [("Broken", "the probe broke"), ("Poison", "error: the reward is")])
@each([ppo, dqn])
def test_a_faulty_environment_fails_the_command(script, tmp_path, probe_name, message):
    flags = [*quick_flags(script), "--total-timesteps", 4000, "--env-id", f"probes:{probe_name}-v0"]
    assert message in finish(start(script.__file__, *flags, cwd=tmp_path), status=1)


@each([ppo, atari])
def test_evaluation_of_an_endless_episode_ends(script, probe, tmp_path):
    script.train(probe("Count", {"length": -1}, eval_episodes=2, eval_max_steps=50))
    assert (result(tmp_path)["final_return"], result(tmp_path)["eval_returns"]) == (None, [50, 50])
