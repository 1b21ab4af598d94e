"""Stand-ins for the emulators, which show a probe as the smallest images that a script's network takes."""

from functools import partial

import flax.linen as nn
import gymnasium as gym
import numpy as np

from cleanrl_utils.harness import atari, procgen
from cleanrl_utils.harness.simulators.python_pool import PythonSimulator
from cleanrl_utils.harness.simulators.simulator import Outcome
from cleanrl_utils.harness.simulators.task import Task


def as_image(env, shape=(4, 4)):
    """A wrapper. The left and right halves of a grey image show the two features. Its colours may be on a last axis."""

    def paint(obs):
        row = np.uint8(255 * obs).repeat(shape[1] // 2)
        return np.broadcast_to(row[:, None] if shape[-1] == 3 else row, shape)

    return gym.wrappers.TransformObservation(env, paint, gym.spaces.Box(0, 255, shape, np.uint8))


class Painted(PythonSimulator):
    """The probe that `kwargs` names, opened as EnvPool's games are."""

    def __init__(self, env_id, seeds, kwargs, on_host=False):
        is_procgen = "num_levels" in kwargs
        shape = (8, 8, 3) if is_procgen else (kwargs.get("stack_num", 4), 36, 36)
        super().__init__(Task(kwargs["probe"], kwargs["kwargs"], last_wrapper=partial(as_image, shape=shape)), seeds)
        self.on_host, self.handle = on_host, np.zeros(1)

    def advance(self, handle, action):
        outcome = Outcome(*self.step_on_host(action)) if self.on_host else super().advance(None, action)[1]
        as_envpool = {"reward": outcome.reward, "terminated": outcome.terminated}
        as_ale = {"raw_reward": outcome.reward, "game_over": outcome.terminated | outcome.truncated}
        return handle, outcome._replace(info=as_envpool | as_ale)


class TwoPlayerProbe:
    """A PettingZoo game in which each player has a copy of the probe, seeded alike. A step of it lasts 4 frames."""

    possible_agents = agents = ("left", "right")

    def __init__(self, args):
        probe, kwargs = args.env_kwargs.values()
        self.copies = {player: as_image(gym.make(probe, **kwargs), (36, 36, 3)) for player in self.agents}

    def action_space(self, player):
        return self.copies[player].action_space

    def reset(self, seed=None):
        self.frames = 0
        return {player: env.reset(seed=seed)[0] for player, env in self.copies.items()}, {}

    def step(self, actions):
        if self.frames % 4 == 0:
            self.outcomes = {player: env.step(actions[player]) for player, env in self.copies.items()}
        self.frames += 1
        obs, *results, infos = ({player: own[i] for player, own in self.outcomes.items()} for i in range(5))
        if self.frames % 4:  # The reward and the ending come with the last frame.
            results = [dict.fromkeys(self.agents, False)] * 3
        return obs, *results, infos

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
    monkeypatch.setattr(procgen, "EnvPoolSimulator", Painted)
    monkeypatch.setattr(atari, "EnvPoolSimulator", Painted)
    monkeypatch.setattr(atari, "PythonSimulator", lambda task, seeds, **_: Painted(task.env_id, seeds, task.kwargs))
    if hasattr(script, "open_game"):
        monkeypatch.setattr(script, "open_game", TwoPlayerProbe)
        monkeypatch.setattr(script.Match, "SIZE", (36, 36))
