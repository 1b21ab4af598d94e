"""Stand-ins for the emulators, which show a probe as the smallest images that a script's network takes."""

from functools import partial

import flax.linen as nn
import gymnasium as gym
import numpy as np
from scripts import is_procgen

from cleanrl_utils.harness import atari, procgen
from cleanrl_utils.harness.envs import Outcome
from cleanrl_utils.harness.python_envs import gymnasium_simulator


def halves(obs, side):
    """Features [batch, 2] -> grey images [batch, side, side], whose left and right halves show them."""
    return (255 * obs).astype(np.uint8).repeat(side // 2, axis=1)[:, None].repeat(side, axis=1)


def as_image(env):
    """A wrapper for --env-wrappers."""
    space = gym.spaces.Box(0, 255, (4, 4), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda obs: halves(obs[None], 4)[0], space)


def painted_simulator(script, env_id, seeds, kwargs, on_host=False):
    probe = gymnasium_simulator(kwargs["probe"], seeds, kwargs["kwargs"])

    def paint(obs):
        if is_procgen(script):
            return halves(obs, 8)[..., None].repeat(3, axis=3)
        return halves(obs, 36)[:, None].repeat(kwargs.get("stack_num", 4), axis=1)

    def step(handle, action):
        outcome = Outcome(*probe.pool.step(action)) if on_host else probe.step(None, action)[1]
        as_envpool = {"reward": outcome.reward, "terminated": outcome.terminated}
        as_ale = {"raw_reward": outcome.reward, "game_over": outcome.terminated | outcome.truncated}
        return handle, outcome._replace(obs=paint(outcome.obs), info=as_envpool | as_ale)

    return probe._replace(first_obs=paint(probe.first_obs), handle=None if on_host else np.zeros(1), step=step)


class TwoPlayerProbe:
    """A PettingZoo game in which each player has a copy of the probe, seeded alike. A step of it lasts 4 frames."""

    possible_agents = agents = ("left", "right")

    def __init__(self, args):
        self.copies = {
            player: gym.make(args.env_kwargs["probe"], **args.env_kwargs["kwargs"]) for player in self.agents
        }

    def action_space(self, player):
        return self.copies[player].action_space

    def screens(self, observations):
        return {player: halves(obs[None], 36)[0, ..., None].repeat(3, axis=2) for player, obs in observations.items()}

    def reset(self, seed=None):
        self.frames = 0
        return self.screens({player: env.reset(seed=seed)[0] for player, env in self.copies.items()}), {}

    def step(self, actions):
        if self.frames % 4 == 0:
            self.outcomes = [env.step(actions[player]) for player, env in self.copies.items()]
        self.frames += 1
        obs, *results, infos = (dict(zip(self.agents, x, strict=True)) for x in zip(*self.outcomes, strict=True))
        if self.frames % 4:  # The reward and the ending come with the last frame.
            results = [dict.fromkeys(self.agents, False)] * 3
        return self.screens(obs), *results, infos

    def close(self):
        pass


class SmallTrunk(nn.Module):
    """In place of the IMPALA network, which takes long to compile."""

    @nn.compact
    def __call__(self, obs):
        return nn.tanh(nn.Dense(256)(obs[:, 0, [0, -1], 0] / 255))


def small_cnn(conv_layer, activation=None):
    """In place of the Nature CNN. It reads the newest frame, which is the fourth channel or the only one."""
    return lambda x: x[:, 0, [0, -1], min(3, x.shape[-1] - 1)]


def shrink_the_network(script, monkeypatch):
    """For a test of what happens around the network. This one reads a pixel of each half."""
    monkeypatch.setattr(script, "Impala", SmallTrunk, raising=False)
    monkeypatch.setattr(script, "nature_cnn", small_cnn, raising=False)


def show_as_images(script, monkeypatch):
    """Puts the probe that `env_kwargs` names in place of whichever emulator the script opens."""
    simulator = partial(painted_simulator, script)
    monkeypatch.setattr(procgen if is_procgen(script) else atari, "envpool_simulator", simulator)
    monkeypatch.setattr(atari, "ale_simulator", lambda args, seeds, _: simulator(args.env_id, seeds, args.env_kwargs))
    if hasattr(script, "open_game"):
        monkeypatch.setattr(script, "open_game", TwoPlayerProbe)
        monkeypatch.setattr(script.Match, "SIZE", (36, 36))
