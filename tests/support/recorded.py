"""Small Minari data sets, written by Minari's own call."""

import warnings

import gymnasium as gym
import jax
import minari
import numpy as np
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer

BOX = gym.spaces.Box(-1, 1, (1,))
FEATURES = gym.spaces.Box(-np.inf, np.inf, (2,))


def episode(steps=3, first=0, terminated=False, **fields):
    """Its observations count up from `first`, and each step's action and reward say where it began."""
    count = first + np.arange(steps + 1, dtype=np.float32)
    is_last = np.arange(steps) == steps - 1
    usual = {
        "observations": np.c_[count, -count],
        "actions": count[:-1, None] / 1000,
        "rewards": 10 * count[:-1],
        "terminations": is_last & terminated,
        "truncations": is_last & (not terminated),
    }
    return EpisodeBuffer(**usual | fields)


def write(episodes, name="mine/data-v0", **options):
    """Returns the `--env-id`. Without `env`, the spaces are those of `episode`."""
    spaces = {} if "env" in options else {"observation_space": FEATURES, "action_space": BOX}
    with warnings.catch_warnings(action="ignore"):  # about its author
        minari.create_dataset_from_buffers(name, episodes, **spaces | options)
    return f"minari/{name}"


def random_play(env, count):
    env.action_space.seed(0)
    episodes = []
    for seed in range(count):
        observations = [env.reset(seed=seed)[0]]
        steps = []
        while not (steps and any(steps[-1][2:])):
            action = env.action_space.sample()
            obs, *outcome, _ = env.step(action)
            observations.append(obs)
            steps.append((action, *outcome))
        stacked = jax.tree.map(lambda *rows: np.array(rows), *observations)
        episodes.append(EpisodeBuffer(None, None, None, stacked, *map(np.array, zip(*steps, strict=True))))
    return episodes


def of_probe(entry_point, count=8, name="mine/data-v0", **options):
    """Random play in the environment of this class, which the data set names as its own."""
    spec = EnvSpec("Probe-v0", entry_point, disable_env_checker=True)
    return write(random_play(gym.make(spec), count), name, env=spec, **options)


class Mirror(gym.Env):
    """One step, in which the action should repeat the cue."""

    observation_space = gym.spaces.Dict(cue=BOX, noise=BOX)
    action_space = BOX

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {name: np.float32(self.np_random.uniform(-0.8, 0.8, 1)) for name in ("cue", "noise")}
        return self.obs, {}

    def step(self, action):
        return self.obs, -abs(action - self.obs["cue"]).item(), True, False, {}
