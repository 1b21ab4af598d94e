"""The two-player script, on a probe and on the real games."""

import sys

import numpy as np
import pytest
from gymnasium import spaces
from scripts import play, refused, train

from cleanrl import ppo_pettingzoo_ma_atari as zoo


class Sides:
    """One step of 4 frames. The first player earns 2 a frame for action 0, and the second 3 a frame for action 1."""

    possible_agents = agents = ("left", "right")

    def action_space(self, player):
        return spaces.Discrete(2)

    def reset(self, seed=None):
        self.frames = 0
        return dict.fromkeys(self.agents, np.zeros((40, 40, 3), np.uint8)), {}

    def step(self, actions):
        self.frames += 1
        obs, ended = dict.fromkeys(self.agents, np.zeros((40, 40, 3), np.uint8)), self.frames == 4
        rewards = {"right": 3 * (actions["right"] == 1), "left": 2 * (actions["left"] == 0)}
        return obs, rewards, dict.fromkeys(self.agents, ended), dict.fromkeys(self.agents, False), {}

    def close(self):
        pass


@pytest.mark.slow
def test_each_player_learns_from_its_own_reward(monkeypatch, optimised):
    monkeypatch.setattr(zoo, "open_game", lambda args: Sides())
    monkeypatch.setattr(zoo.Match, "SIZE", (36, 36))
    run = train(zoo, num_envs=4, total_timesteps=64 * 40, learning_rate=1e-3, eval_episodes=4)
    for player, best in enumerate([8, 12]):
        returns = run.values(f"charts/episodic_return-player{player}")
        assert (len(returns), set(returns)) == (640, {0, best})
        assert returns[-100:].mean() > 0.95 * best
        assert set(run.values(f"charts/episodic_length-player{player}")) == {1}
    assert run.result["eval_returns"] == [8, 12, 8, 12]


@pytest.mark.parametrize("env_id", ["pong_v3", "surround_v2", "tennis_v3"])
def test_the_real_games(env_id, rng):
    envs = zoo.Envs(zoo.Args(env_id=env_id, env_kwargs={"max_cycles": 1200}), [123])
    assert envs.matches[0].env.unwrapped.ale.getInt(b"random_seed") == 123
    steps = play(envs, None, rng.integers(envs.num_actions, size=(302, 2)))[1]
    assert (steps.obs.shape, steps.obs.dtype) == ((302, 2, 6, 84, 84), np.uint8)
    assert (steps.obs[:, :, 4:] == 255 * np.eye(2)[:, :, None, None]).all()
    assert (np.nonzero(steps.truncated)[0].tolist(), steps.terminated.any()) == ([299, 299], False)
    assert np.array_equal(steps.obs[1:300, :, :3], steps.obs[:299, :, 1:4])
    assert (steps.obs[300, :, :4] == steps.obs[300, 0, 0]).all()
    assert steps.reward.any()
    assert not steps.reward.sum(axis=1).any()  # What one wins, the other loses.


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with refused(r"pip install 'pettingzoo\[atari\]'"):
        zoo.open_game(zoo.Args())
