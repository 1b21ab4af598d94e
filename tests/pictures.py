"""Stand-ins for the emulators, which show a probe as the smallest pictures that a script's network takes."""

from functools import partial
from types import SimpleNamespace

import envpool
import gymnasium as gym
import numpy as np
from scripts import is_procgen, name

from cleanrl import ppo


def paint(script, obs):
    """The left and right halves show the two features."""
    side = 8 if is_procgen(script) else 36
    picture = (255 * obs).astype(np.uint8).repeat(side // 2, axis=1)[:, None].repeat(side, axis=1)
    if is_procgen(script):
        return picture[..., None].repeat(3, axis=3)
    return picture[:, None].repeat(1 if "lstm" in name(script) else 4, axis=1)


def as_game(script, obs, reward, terminated, truncated, _):
    return paint(script, obs), reward, terminated, truncated, {"reward": reward, "terminated": terminated}


def open_envpool(script, env_id, seeds, kwargs):
    pool, obs, _, probe_step = ppo.open_gymnasium(kwargs["probe"], seeds, kwargs["kwargs"])

    def step(handle, action):
        return handle, as_game(script, *probe_step(None, action)[1])

    return pool, paint(script, obs), np.zeros(1), step


def make(script, *_, seed, probe, kwargs, **options):
    pool = gym.make_vec(probe, len(seed), "sync", **kwargs)
    return SimpleNamespace(
        reset=lambda: (paint(script, pool.reset(seed=seed)[0]), {}),
        step=lambda action: as_game(script, *pool.step(action)),
        single_action_space=pool.single_action_space,
        close=pool.close,
    )


def show_as_pictures(script, monkeypatch):
    if hasattr(script, "open_envpool"):
        monkeypatch.setattr(script, "open_envpool", partial(open_envpool, script))
    else:
        monkeypatch.setattr(envpool, "make", partial(make, script))
