"""The two-player script, on a probe and on the real games."""

import sys

import numpy as np
import pytest
from images import TwoPlayerProbe
from scripts import Run, each, play, refused, same

from cleanrl import ppo_pettingzoo_ma_atari as zoo


class Sides(TwoPlayerProbe):
    """One step of 4 frames. The first player earns 2 a frame for action 0, and the second 3 a frame for action 1."""

    def step(self, actions):
        obs, _, *others = super().step(actions)
        return obs, {"right": 3 * (actions["right"] == 1), "left": 2 * (actions["left"] == 0)}, *others


@pytest.mark.slow
@each([zoo])
def test_each_player_learns_from_its_own_reward(script, probe, monkeypatch, optimised):
    args = probe("Count", {"length": 1}, True, num_envs=4, total_timesteps=64 * 40, learning_rate=1e-3, eval_episodes=4)
    monkeypatch.setattr(zoo, "open_game", Sides)
    run = Run(zoo, args)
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
    assert same(steps.obs[1:300, :, :3], steps.obs[:299, :, 1:4])
    assert (steps.obs[300, :, :4] == steps.obs[300, 0, 0]).all()
    assert steps.reward.any()
    assert not steps.reward.sum(axis=1).any()  # What one wins, the other loses.


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with refused(r"pip install 'pettingzoo\[atari\]'"):
        zoo.open_game(zoo.Args())
