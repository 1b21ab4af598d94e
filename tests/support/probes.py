"""Tiny environments whose right answers are known. Their ids read like probes:AB-v0."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Probe(gym.Env):
    """Counts its steps. A subclass says what it shows, and what an action earns."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)
    lifetime = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), f"{action} is outside {self.action_space}"
        self.t, self.lifetime = self.t + 1, self.lifetime + 1
        outcome = self.act(action)
        return self.observe(), *outcome, self.info()

    def observe(self):
        return np.eye(2, dtype=np.float32)[min(self.t, 1)]

    def info(self):
        return {}


class AB(Probe):
    """A to B pays 0 and B to B pays 1. It is cut off, or terminates, after these two steps."""

    def __init__(self, terminate=False):
        self.terminate = terminate

    def act(self, action):
        return float(self.t == 2), self.t == 2 and self.terminate, self.t == 2 and not self.terminate


class Endings(AB):
    """By turns an episode of AB that is cut off, and one step from C to B that pays 1 and terminates.

    At a discount of 0.9, A is worth 9, B 10 and C 1.
    """

    def observe(self):
        is_c = self.t == 0 and self.lifetime % 3 == 2
        return super().observe() * (not is_c)

    def act(self, action):
        return super().act(action) if self.lifetime % 3 else (1.0, True, False)


class Count(Probe):
    """Pays the same on every step."""

    def __init__(self, length=3, pay=1.0):
        self.length, self.pay = length, pay

    def act(self, action):
        return self.pay, self.t == self.length, False


class Lottery(Probe):
    """Pays 1 a step, for a number of steps that the seed decides."""

    def act(self, action):
        return 1.0, self.np_random.random() < 0.1, False


class Offset(Probe):
    action_space = spaces.Discrete(3, start=-1)

    def act(self, action):
        return float(action == -1), True, False


class Cue(Probe):
    """Shows a cue at first, and pays for repeating it `delay` steps later."""

    def __init__(self, delay=5, start=0):
        self.delay, self.action_space = delay, spaces.Discrete(2, start=start)

    def observe(self):
        if self.t == 0:
            self.cue = self.np_random.integers(2)
        return np.eye(2, dtype=np.float32)[self.cue] * (self.t == 0)

    def act(self, action):
        return float(self.t > self.delay and action - self.action_space.start == self.cue), self.t > self.delay, False


class Poison(Probe):
    def act(self, action):
        return np.nan if self.lifetime == 1000 else 1.0, False, False


class Broken(Probe):
    def act(self, action):
        if self.lifetime == 1000:
            raise RuntimeError("the probe broke")
        return 1.0, False, False


class Nested(Count):
    observation_space = spaces.Dict(
        cell=spaces.Discrete(3, start=5),
        pair=spaces.Tuple([spaces.Box(-9, 9, (2, 2), np.float64), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    )

    def observe(self):
        return {"cell": 5 + self.t % 3, "pair": (np.arange(4.0).reshape(2, 2), np.array([1, 2]), np.int8([0, 1]))}


class Skew(Probe):
    """One step in a box that is neither symmetric nor alike in its dimensions."""

    action_space = spaces.Box(np.array([2, -100]), np.array([4.1, 100]), dtype=np.float64)

    def act(self, action):
        return -float((((action - [3.5, -50]) / [1, 100]) ** 2).sum()), True, False


class Unbounded(Count):
    action_space = spaces.Box(0, np.inf, (1,))


def continuous(probe):
    """The probe with one real action, whose sign chooses between its two."""
    return lambda **kwargs: gym.wrappers.TransformAction(
        probe(**kwargs), lambda a: int(a[0] > 0), spaces.Box(-1, 1, (1,))
    )


for probe in (AB, Endings, Count, Lottery, Offset, Cue, Poison, Broken, Nested, Skew, Unbounded):
    gym.register(f"{probe.__name__}-v0", probe, disable_env_checker=True)
    gym.register(f"Continuous{probe.__name__}-v0", continuous(probe), disable_env_checker=True)
