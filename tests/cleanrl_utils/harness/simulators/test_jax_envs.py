"""Environments written in JAX keep our rules for episode boundaries, whatever their library's own are."""

import sys

import jax
import numpy as np
import pytest
from scripts import curves, play, quick, result

from cleanrl import ppo, ppo_continuous_action
from cleanrl_utils.harness.errors import UserError

CONVENTIONS = ["gymnax", "wrapped_gymnax", "craftax", "brax", "limited_brax"]
A, B = [1, 0], [0, 1]


def on_probe(convention, folder, rules, **flags):
    script = ppo_continuous_action if "brax" in convention else ppo
    flags |= {"norm_obs": False, "norm_reward": False} if "brax" in convention else {}
    return script, quick(
        script, folder, env_backend="jax", env_id=f"jax_probes:{convention}", env_kwargs=rules, **flags
    )


@pytest.mark.parametrize("terminate", [False, True])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_an_ending_shows_its_final_observation_and_its_kind_and_the_next_step_resets(convention, terminate, tmp_path):
    script, args = on_probe(convention, tmp_path, {"terminate": terminate})
    envs = script.Envs(args, [1])
    _, steps = play(envs, envs.handle, np.zeros((6, 1), int))
    assert steps.obs[:, 0].tolist() == [B, B, A] * 2
    assert steps.reward[:, 0].tolist() == pytest.approx([0, 1, 0] * 2)
    assert steps.terminated[:, 0].tolist() == [False, terminate, False] * 2
    assert steps.truncated[:, 0].tolist() == [False, not terminate, False] * 2


@pytest.mark.parametrize("convention", ["gymnax", "brax"])
def test_a_time_limit_is_bootstrapped(convention, tmp_path, optimised):
    flags = {"gamma": 0.9, "gae_lambda": 0.0, "learning_rate": 0.01, "clip_vloss": False, "update_epochs": 2}
    script, args = on_probe(convention, tmp_path, {}, num_envs=4, total_timesteps=64 * 300, **flags)
    agent = script.Agent(1 if convention == "brax" else 2, args.hidden_sizes)
    _, values = jax.jit(agent.apply)(script.train(args).params, np.eye(2))
    assert values.tolist() == pytest.approx([9, 10], rel=0.02)


@pytest.mark.parametrize("convention", ["craftax", "brax"])
def test_every_episode_of_every_seed_is_logged_and_evaluated(convention, tmp_path):
    rules = {"length": 3, "terminate": True, "first_pay": 1.0}
    script, args = on_probe(convention, tmp_path, rules, num_envs=4, num_seeds=2, eval_episodes=3)
    script.train(args)
    for folder in (tmp_path / "seed-1", tmp_path / "seed-2"):
        expected = [[16 * episode + 8 + copy, 3] for episode in range(8) for copy in range(1, 5)]
        assert curves(folder)["charts/episodic_return"].tolist() == expected
        assert curves(folder)["charts/episodic_length"].tolist() == expected
        assert result(folder)["eval_returns"] == [3] * 3


def test_gymnax_by_id_takes_options_and_draws_each_start_afresh():
    envs = ppo.Envs(ppo.Args(env_id="gymnax/CartPole-v1", env_kwargs={"max_steps_in_episode": 4}), [7, 8, 7])
    _, steps = play(envs, envs.handle, np.zeros((10, 3), int))
    assert np.flatnonzero(steps.truncated[:, 0]).tolist() == [3, 8]
    assert len(np.unique([envs.first_obs, steps.obs[4], steps.obs[9]], axis=1)[0]) == 2
    assert len({obs.tobytes() for obs in (np.array(envs.first_obs[0]), steps.obs[4, 0], steps.obs[9, 0])}) == 3


def test_minatar_plays():
    envs = ppo.Envs(ppo.Args(env_id="gymnax/Breakout-MinAtar"), [1, 2])
    _, steps = play(envs, envs.handle, np.random.default_rng(0).integers(3, size=(200, 2)))
    assert (steps.obs.shape[-1], envs.num_actions) == (400, 3)
    assert steps.terminated.any()
    assert steps.reward.any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env_id": "gymnax/Nothing-v0"}, "gymnax cannot make Nothing-v0"),
        ({"env_id": "gymnax/CartPole-v1", "env_kwargs": {"colour": 1}}, "colour"),
        ({"env_id": "jax_probes:gymnax", "capture_video": True, "eval_episodes": 1}, "cannot be recorded on video"),
        ({"env_id": "brax/ant"}, "pip install brax"),
        ({"env_id": "CartPole-v1"}, "takes gymnax/ID"),
        ({"env_id": "jax_probes:nothing"}, "has no function nothing"),
        ({"env_id": "builtins:object"}, "must return gymnax's"),
        ({"env_id": "jax_probes:wrapped_gymnax", "env_kwargs": {"values": 5}}, "may lose an episode's end"),
    ],
)
def test_what_cannot_work_is_named_and_leaves_no_folder(flags, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "brax.envs", None)
    with pytest.raises(UserError, match=message):
        ppo.train(quick(ppo, tmp_path / "run", env_backend="jax", **flags))
    assert not any(tmp_path.iterdir())
