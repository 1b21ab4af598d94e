"""Episode boundaries, through each script's real rollout on each library of environments."""

from functools import partial

import gymnasium as gym
import jax
import numpy as np
import pytest
from probes import Nested
from scripts import assert_close, quick

from cleanrl import ppo, ppo_atari
from cleanrl import ppo_atari_envpool as host
from cleanrl import ppo_atari_envpool_xla_jax as atari


def roll_out(script, seeds=(1, 2), **flags):
    args = script.Args(num_envs=len(seeds), **flags)
    envs = script.Envs(args, list(seeds))
    agent = script.Agent(envs.num_actions)
    state, start = jax.jit(partial(script.initialise, args, agent, envs))()
    return jax.device_get(jax.jit(partial(script.collect, args, agent, envs))(state.params, start, state.key)[1])


def assert_resets_follow_endings(rollout):
    np.testing.assert_array_equal(rollout.valid[1:], ~(rollout.terminated | rollout.truncated)[:-1])
    assert rollout.valid[0].all()
    assert not rollout.reward[~rollout.valid].any()


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_cartpole(backend):
    rollout, episodes = roll_out(ppo, env_backend=backend, env_kwargs={"max_episode_steps": 20}, num_steps=256)
    assert_resets_follow_endings(rollout)
    assert (rollout.terminated & ~rollout.truncated).any()
    assert set(episodes.lengths[rollout.truncated]) == {20}
    np.testing.assert_array_equal(episodes.over, rollout.terminated | rollout.truncated)
    np.testing.assert_array_equal(episodes.returns, episodes.lengths)
    # The row after an ending shows the final observation: one more tick of the same motion. Then comes a fresh start.
    t, env = np.nonzero(episodes.over[:-2])
    before, final, fresh = (rollout.obs[t + offset, env] for offset in range(3))
    np.testing.assert_allclose(final[:, 2], before[:, 2] + 0.02 * before[:, 3], atol=1e-5)
    assert (np.abs(fresh) <= 0.05).all()


@pytest.mark.parametrize(("script", "env_id"), [(atari, "SpaceInvaders-v5"), (ppo_atari, "ALE/SpaceInvaders-v5")])
def test_on_atari_the_learner_sees_lives_and_the_logs_whole_games(script, env_id):
    rollout, episodes = roll_out(script, env_id=env_id, num_steps=1200)
    assert_resets_follow_endings(rollout)
    assert set(np.unique(rollout.reward)) == {0, 1}
    for env in range(2):
        game = slice(np.flatnonzero(episodes.over[:, env])[0] + 1), env
        assert rollout.terminated[game].sum() == 3  # lives
        assert episodes.lengths[game][-1] == rollout.valid[game].sum()
        assert episodes.returns[game][-1] >= 5 * rollout.reward[game].sum() > 0  # an invader is worth 5 or more


def test_an_atari_game_cut_by_the_step_cap_is_an_episode_of_its_own():
    rollout, episodes = roll_out(atari, env_id="Pong-v5", env_kwargs={"max_episode_steps": 100}, num_steps=310)
    assert_resets_follow_endings(rollout)
    assert not rollout.terminated.any()
    assert episodes.lengths[episodes.over].tolist() == [100] * 6
    assert episodes.returns[episodes.over].sum() == rollout.reward[:303].sum() != 0


@pytest.mark.parametrize("env_id", ["BreakoutNoFrameskip-v4", "ALE/Breakout-v5"])
def test_in_gymnasium_a_step_is_4_frames_and_a_lost_life_does_not_restart_the_game(env_id):
    game = ppo_atari.make_game(env_id, {})
    game.reset(seed=1)
    ale = game.unwrapped.ale
    for lives in (4, 3, 2):
        frames, steps = ale.getEpisodeFrameNumber(), 1
        while not game.step(0)[2]:  # The ball is in play only if the reset has pressed FIRE.
            steps += 1
            assert steps < 200
        obs, info = game.reset()
        assert (ale.getEpisodeFrameNumber(), ale.lives()) == (frames + 4 * (steps + 3), lives)
        assert (obs == obs[0]).all()
        assert not info["game_over"]


def test_a_gymnasium_game_cut_by_the_frame_cap_is_an_episode_of_its_own():
    flags = {"env_id": "PongNoFrameskip-v4", "env_kwargs": {"max_num_frames_per_episode": 400}}
    rollout, episodes = roll_out(ppo_atari, num_steps=250, **flags)
    assert_resets_follow_endings(rollout)
    assert (rollout.truncated.sum(), rollout.terminated.any()) == (4, False)
    assert all(90 <= length <= 98 for length in episodes.lengths[episodes.over])  # less the no-ops and FIRE


def test_the_host_script_plays_and_learns_as_the_xla_script_does(tmp_path):
    flags = {"num_steps": 64, "total_timesteps": 128, "clip_vloss": True}
    args = quick(host, tmp_path / "host", **flags)
    envs, agent = host.Envs(args, [1, 2]), host.Agent(4)
    state, start = jax.jit(partial(host.initialise, args, agent, envs))()
    played = host.collect_on_host(args, jax.jit(partial(host.explore, agent)), envs, state.params, start, state.key)[1]
    assert played[0].terminated.any()
    assert_close(jax.tree.leaves(played), jax.tree.leaves(roll_out(atari, num_steps=64)))
    assert_close(host.train(args).params, atari.train(quick(atari, tmp_path / "xla", **flags)).params)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (ppo, {"env_backend": "envpool"}),
        (ppo, {"env_backend": "gymnasium"}),
        (atari, {"env_id": "SpaceInvaders-v5"}),
        (host, {"env_id": "SpaceInvaders-v5"}),
        (ppo_atari, {"env_id": "ALE/Enduro-v5"}),
    ],
    ids=["envpool", "gymnasium", "atari", "host", "ale"],
)
def test_each_copy_gets_its_own_seed(script, flags):
    obs = script.Envs(script.Args(**flags), [7, 8, 9, 7]).first_obs
    assert np.array_equal(obs[0], obs[3])
    assert not np.array_equal(obs[0], obs[1]) or not np.array_equal(obs[0], obs[2])


def test_nested_observations_flatten_as_gymnasium_flattens_them():
    rollout, _ = roll_out(ppo, env_id="probes:Nested-v0", num_steps=4)
    env = Nested()
    for t, obs in enumerate([env.reset()[0], env.step(0)[0], env.step(0)[0]]):
        np.testing.assert_array_equal(rollout.obs[t, 0], gym.spaces.flatten(env.observation_space, obs))


@pytest.mark.parametrize(
    ("env_id", "backend"),
    [
        ("FrozenLake-v1", "envpool"),
        ("FrozenLake-v1", "gymnasium"),
        ("Blackjack-v1", "envpool"),
        ("Blackjack-v1", "gymnasium"),
        ("LunarLander-v3", "envpool"),
        ("MiniGrid-Empty-5x5-v0", "envpool"),
    ],
)
def test_other_real_observations(env_id, backend):
    rollout, episodes = roll_out(ppo, env_id=env_id, env_backend=backend, num_steps=256)
    assert_resets_follow_endings(rollout)
    assert episodes.over.any()
    assert np.isfinite(rollout.obs).all()
    assert rollout.obs.std(axis=0).any()
    if env_id == "FrozenLake-v1":
        assert rollout.obs.shape[-1] == 16
        assert (rollout.obs.sum(axis=-1) == 1).all()
