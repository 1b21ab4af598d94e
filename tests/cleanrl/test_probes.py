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
    finish,
    has_replay,
    is_atari,
    is_continuous,
    name,
    offered,
    quick,
    quick_flags,
    result,
    sees_images,
    start,
    wrappers_for,
)
from selection import distinct, each_slow_except

from cleanrl import crossq_continuous_action as crossq
from cleanrl import dqn, ppo
from cleanrl import ppo_atari_envpool as host
from cleanrl import ppo_atari_envpool_xla_jax as atari
from cleanrl import ppo_continuous_action as continuous
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.training.seeds import env_seeds

NO_KNOWN_VALUES = {
    "ppo_lstm": "An LSTM tells the final B from the B that it trains on. test_lstm.py has an exact test.",
    "ppo_atari_lstm": "An LSTM tells the final B from the B that it trains on. test_lstm.py has an exact test.",
}
VALUE_TAGS = {"losses/values", "losses/q_values", "losses/qf1_values"}
WITH_VALUES = [script for script in SCRIPTS if name(script) not in NO_KNOWN_VALUES]
RECURRENT = [script for script in SCRIPTS if hasattr(script, "LSTMState")]
DISCRETE = [script for script in SCRIPTS if not sees_images(script) and not is_continuous(script)]
OFF_POLICY_CONTROL = [script for script in SCRIPTS if has_replay(script) and is_continuous(script)]
# In a short run these go on exploring, so only their greedy policy shows what they have learned.
ATARI_EXPLORERS = [
    script for script in SCRIPTS if is_atari(script) and offered(script, {"buffer_size": 0, "end_e": 0, "int_coef": 0})
]
OTHERS = [script for script in SCRIPTS if script not in RECURRENT + OFF_POLICY_CONTROL + ATARI_EXPLORERS]
ON_POLICY = {"update_epochs": 2, "total_timesteps": 64 * 150, "learning_rate": 3e-3, "clip_vloss": False}
ON_POLICY |= {"anneal_lr": True, "e_policy": 2, "n_iteration": 10, "num_aux_rollouts": 10}
OFF_POLICY = {"total_timesteps": 64 * 30, "learning_starts": 256, "batch_size": 32, "tau": 0.2, "learning_rate": 1e-3}
OFF_POLICY |= {"train_frequency": 1, "target_network_frequency": 3, "v_min": -1.0, "v_max": 15.0, "n_atoms": 17}
OFF_POLICY |= {"hidden_sizes": (64, 64), "policy_lr": 1e-3, "autotune": False, "alpha": 0.0}
OFF_POLICY |= {"initial_alpha": 1e-9}


def fast_learning(script, **flags):
    return offered(script, (OFF_POLICY if has_replay(script) else ON_POLICY) | {"num_envs": 4} | flags)


def mean_value_of_a_and_b(script, probe, folder, terminate):
    """As the script logs it at the end. Half of the samples are A, and half are B."""
    flags = {"gamma": 0.9, "gae_lambda": 0.0, "norm_obs": False, "norm_reward": False}
    flags |= {"prioritized_replay_alpha": 0.0, "update_frequency": 1}
    flags |= {"dual_network": True}  # or PPG's auxiliary head would keep rescaling the features that its critic reads
    if not has_replay(script):
        flags |= {"total_timesteps": 64 * 300, "learning_rate": 3e-3 if sees_images(script) else 1e-2}
    if script is crossq:  # Its alpha cannot be turned off, and takes longer to fall.
        flags |= {"learning_rate": 1e-2, "hidden_sizes": (32,), "policy_frequency": 1}
    script.train(probe("AB", {"terminate": terminate}, **fast_learning(script, **flags)))
    logged = curves(folder)
    (tag,) = VALUE_TAGS & set(logged)
    return logged[tag][-3:, 1].mean()


@each_slow_except(WITH_VALUES, quick=[ppo, dqn])
def test_a_time_limit_is_bootstrapped(script, probe, tmp_path, optimised):
    # A is worth 9 and B 10. Bootstrapping from the next episode's first observation would make their mean 5.
    assert mean_value_of_a_and_b(script, probe, tmp_path, terminate=False) == pytest.approx(9.5, rel=0.02)


@each_slow_except(distinct(WITH_VALUES, r"where\(.*terminated|class UnitEnvs|def scale_frames"), quick=[ppo])
def test_a_termination_is_not_bootstrapped(script, probe, tmp_path, optimised):
    assert mean_value_of_a_and_b(script, probe, tmp_path, terminate=True) == pytest.approx(0.95, rel=0.02)


@each_slow_except(distinct(SCRIPTS, r"advance\(|tally\(|def step\("), quick=[ppo, dqn, atari])
def test_every_episode_is_logged_and_evaluated_without_its_reset_step(script, probe, tmp_path):
    flags = offered(script, {"num_iterations_obs_norm_init": 0, "eval_episodes": 5, "eval_frequency": 40})
    script.train(probe("Count", num_envs=4, num_steps=2, total_timesteps=64, **flags))
    logged = curves(tmp_path)
    steps = [16 * episode + 8 + copy for episode in range(4) for copy in range(1, 5)]
    for tag in ("charts/episodic_return", "charts/episodic_length"):
        assert logged[tag].tolist() == [[step, 3] for step in steps]
    assert logged["eval/episodic_return"].tolist() == [[40, 3], [64, 3]]
    assert (result(tmp_path)["final_return"], result(tmp_path)["eval_returns"]) == (3, [3] * 5)
    if script is atari:  # nothing, not a zero, before the first game ends
        assert logged["charts/avg_episodic_return"].tolist() == [[step, 3] for step in range(16, 65, 8)]


@each([ppo, host])
def test_an_evaluation_takes_the_first_episode_of_each_copy_however_long(script, probe, tmp_path):
    script.train(probe("Lottery", eval_episodes=12))
    assert result(tmp_path)["eval_returns"] == [first_lottery(seed) for seed in env_seeds(1, "eval", 128, 12)]


def first_lottery(seed):
    env = probes.Lottery()
    env.reset(seed=seed)
    while not env.step(0)[2]:
        pass
    return env.t


@each_slow_except(distinct(DISCRETE, r"advance\(|def step\("), quick=[ppo])
def test_actions_start_where_the_space_starts(script, probe, tmp_path):
    script.train(probe("Offset", **fast_learning(script, end_e=0.0)))
    assert result(tmp_path)["final_return"] >= 0.98


def cue_score(script, probe, folder, delay, **flags):
    script.train(probe("Cue", {"delay": delay}, real_network=True, **fast_learning(script, end_e=0.0, **flags)))
    return curves(folder)["charts/episodic_return"][-400:, 1].mean()


@each(distinct(OTHERS, r"nn\.Module\)|grad"))
@pytest.mark.slow
def test_a_cue_is_followed(script, probe, tmp_path, optimised):
    flags = {"learning_rate": 5e-4} if sees_images(script) else {}
    flags |= {"total_timesteps": 64 * 60} if sees_images(script) and not has_replay(script) else {}
    assert cue_score(script, probe, tmp_path, 0, **flags) == pytest.approx(1, abs=0.08)


@each(ATARI_EXPLORERS)
@pytest.mark.slow
def test_a_cue_in_an_image_is_followed(script, probe, tmp_path, optimised):
    flags = {"learning_rate": 5e-4, "total_timesteps": 64 * (12 if has_replay(script) else 40), "learning_starts": 64}
    flags |= {
        "train_frequency": 4,
        "update_frequency": 4,
        "alpha": 0.2,
        "policy_lr": 3e-4,
        "int_coef": 0.1,
        "batch_size": 16,
    }
    script.train(probe("Cue", {"delay": 0}, True, **fast_learning(script, eval_episodes=20, eval_greedy=True, **flags)))
    assert result(tmp_path)["eval_returns"] == [1] * 20


@each([ppo, *RECURRENT])
@pytest.mark.slow
def test_a_cue_is_remembered_only_with_a_recurrent_state(script, probe, tmp_path, optimised):
    expected = 1 if script in RECURRENT else 0.5
    flags = {"learning_rate": 2e-3, "num_envs": 16, "num_steps": 14, "total_timesteps": 16_000, "clip_coef": 0.2}
    flags |= {"lstm_size": 32} if name(script) == "ppo_general" else {}
    assert cue_score(script, probe, tmp_path, delay=5, **flags) == pytest.approx(expected, abs=0.08)


@each(OFF_POLICY_CONTROL)
@pytest.mark.slow
def test_the_best_action_of_a_skewed_box_is_found(script, tmp_path, optimised):
    flags = fast_learning(script, total_timesteps=64 * 60, learning_starts=1500, eval_episodes=8)
    if script is crossq:  # Its alpha cannot be turned off, and takes longer to fall.
        flags |= {"eval_greedy": True, "learning_rate": 1e-2, "hidden_sizes": (32,), "policy_frequency": 1}
    script.train(quick(script, tmp_path, env_id="probes:Skew-v0", **flags, **wrappers_for(script)))
    assert min(result(tmp_path)["eval_returns"]) > -0.05  # The centre of the box earns -0.45.


@each([continuous, dqn])
def test_a_nan_reward_stops_the_run_and_spares_the_checkpoint(script, probe, tmp_path):
    flags = {"learning_starts": 1900} if has_replay(script) else {}
    with pytest.raises(UserError, match="the reward is not finite at step 1999"):
        script.train(probe("Poison", total_timesteps=4000, checkpoint_interval=0.0, **flags))
    assert checkpoint(tmp_path)["step"] == 1984
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(checkpoint(tmp_path)["state"]))
    assert not (tmp_path / "result.json").exists()


@each([ppo, dqn])
def test_an_infinite_loss_is_named(script, probe, tmp_path):
    with pytest.raises(UserError, match=r"not finite at step 32: .*losses/(value|td)_loss"):
        script.train(probe("Count", {"pay": 1e30}, checkpoint_interval=0.0))
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    ("script", "probe_name", "message"), [(dqn, "Broken", "the probe broke"), (ppo, "Poison", "error: the reward is")]
)
def test_a_faulty_environment_fails_the_command(script, tmp_path, probe_name, message):
    flags = [*quick_flags(script), "--total-timesteps", 4000, "--env-id", f"probes:{probe_name}-v0"]
    assert message in finish(start(script.__file__, *flags, cwd=tmp_path), status=1)


@each([ppo, atari])
def test_evaluation_of_an_endless_episode_ends(script, probe, tmp_path):
    script.train(probe("Count", {"length": -1}, eval_episodes=2, eval_max_steps=50))
    assert (result(tmp_path)["final_return"], result(tmp_path)["eval_returns"]) == (None, [50, 50])
