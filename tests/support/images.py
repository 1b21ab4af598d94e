"""Stand-ins for the emulators, which show a probe as the smallest pictures that a script's network takes."""

from functools import partial

import flax.linen as nn
import numpy as np
from scripts import is_procgen, name

from cleanrl_utils.harness import atari, procgen
from cleanrl_utils.harness.envs import Outcome
from cleanrl_utils.harness.python_envs import gymnasium_simulator


def paint(script, obs):
    """The left and right halves show the two features."""
    side = 8 if is_procgen(script) else 36
    picture = (255 * obs).astype(np.uint8).repeat(side // 2, axis=1)[:, None].repeat(side, axis=1)
    if is_procgen(script):
        return picture[..., None].repeat(3, axis=3)
    return picture[:, None].repeat(1 if "lstm" in name(script) else 4, axis=1)


def painted_simulator(script, env_id, seeds, kwargs, on_host=False):
    probe = gymnasium_simulator(kwargs["probe"], seeds, kwargs["kwargs"])

    def step(handle, action):
        outcome = Outcome(*probe.pool.step(action)) if on_host else probe.step(None, action)[1]
        info = {"reward": outcome.reward, "terminated": outcome.terminated}
        return handle, outcome._replace(obs=paint(script, outcome.obs), info=info)

    return probe._replace(first_obs=paint(script, probe.first_obs), handle=None if on_host else np.zeros(1), step=step)


class SmallTrunk(nn.Module):
    """In place of the IMPALA network, which takes long to compile."""

    initial: object

    @nn.compact
    def __call__(self, obs):
        return nn.tanh(nn.Dense(256)(obs[:, 0, [0, -1], 0] / 255))


def small_cnn(obs):
    return nn.tanh(nn.Dense(32)(obs[:, -1, 0, [0, -1]] / 255))


def shrink_the_network(script, monkeypatch):
    """For a test of what happens around the network. This one reads a pixel of each half."""
    monkeypatch.setattr(script, "Impala", SmallTrunk, raising=False)
    monkeypatch.setattr(script, "nature_cnn", small_cnn, raising=False)
    monkeypatch.setattr(script, "three_convolutions", lambda x, _: x[:, 0, [0, -1], -1], raising=False)
    monkeypatch.setattr(script, "nature_convolutions", small_cnn, raising=False)


def show_as_pictures(script, monkeypatch):
    monkeypatch.setattr(
        procgen if is_procgen(script) else atari, "envpool_simulator", partial(painted_simulator, script)
    )
