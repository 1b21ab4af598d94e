"""Tasks for a script that takes any spaces."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st
from probes import Probe

INF = np.inf
DISCRETE = [
    spaces.Discrete(3),
    spaces.Discrete(2, start=-4),
    spaces.MultiDiscrete([2, 4]),
    spaces.MultiDiscrete([[2], [3]], start=[[1], [5]]),
    spaces.MultiBinary(2),
]
BOXES = [
    spaces.Box(-1, 1, (2,)),
    spaces.Box(np.float32([5, -INF, 7, -INF, 3]), np.float32([35, INF, INF, -20, 3])),
    spaces.Box(0.1, 0.3, (2, 2), np.float64),
    spaces.Box(-2, 9, ()),
    spaces.Box(3, 6, (2,), np.int64),
]
IMAGES = [spaces.Box(0, 255, (17, 18, 3), np.uint8), spaces.Box(0, 1, (2, 5, 5)), spaces.MultiBinary([8, 8])]


def nested(leaves):
    def containers(parts):
        lists = st.lists(parts, min_size=1, max_size=3)
        return lists.map(spaces.Tuple) | lists.map(lambda own: spaces.Dict(list(zip("zab", own, strict=False))))

    return st.recursive(st.sampled_from(leaves), containers, max_leaves=4)


OBSERVATIONS = nested(DISCRETE + BOXES + IMAGES)
ACTIONS = nested(DISCRETE + BOXES)


def choices_of(space, action):
    """For each discrete part: its number of choices, and the one that `action` makes."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [pair for key in keys for pair in choices_of(space[key], action[key])]
    if isinstance(space, spaces.Box):
        return []
    counts = 2 if isinstance(space, spaces.MultiBinary) else space.nvec if space.shape else space.n
    counts = np.broadcast_to(counts, space.shape).ravel()
    chosen = np.ravel(action - getattr(space, "start", 0))
    return list(zip(counts, chosen, strict=True))


class Strict(Probe):
    """It shows noise, and raises on an action that is outside its space or that its mask forbids."""

    seen = action_space = source = None  # A test sets these.

    def __init__(self):
        self.observation_space = self.seen
        self.counts = [count for count, _ in choices_of(self.action_space, self.action_space.sample())]
        self.source = self.source if self.counts else None
        if self.source == "obs":
            self.observation_space = spaces.Dict(seen=self.seen, action_mask=spaces.MultiBinary([sum(self.counts)]))
        if self.source == "method":
            self.action_masks = lambda: self.mask

    def observe(self):
        self.masks = [np.int8(self.np_random.permutation(count) > 0) for count in self.counts]
        self.mask = np.hstack(self.masks) if self.source else None
        obs = self.seen.sample()
        return {"seen": obs, "action_mask": self.mask} if self.source == "obs" else obs

    def info(self):
        return {"action_mask": self.mask} if self.source == "info" else {}

    def act(self, action):
        for mask, (_, choice) in zip(self.masks, choices_of(self.action_space, action), strict=True):
            assert mask[choice] or not self.source, "forbidden"
        return self.np_random.random(), self.t == 5, False


class Vault(Probe):
    """A lamp lights one of two corners of an image, and goes out. Three steps later, one door of that side is open.

    A closed door raises. The open one on the lamp's side pays 1, and the open one on the other side 0.
    """

    observation_space = spaces.Box(0, 255, (16, 16, 1), np.uint8)
    action_space = spaces.Discrete(4)

    def observe(self):
        image = np.zeros((16, 16, 1), np.uint8)
        if self.t == 0:
            self.side = self.np_random.integers(2)
            image[:4, 12 * self.side :][:, :4] = 255
        return image

    def info(self):
        self.open = np.hstack([self.np_random.permutation(2), self.np_random.permutation(2)])
        return {"action_mask": self.open}

    def act(self, action):
        assert self.open[action], "a closed door"
        return float(self.t == 4 and action // 2 == self.side), self.t == 4, False


class Mixer(Probe):
    """Name the tank that is shown, and set its flow to the pressure less 970. The best return is 1."""

    observation_space = spaces.Dict(tank=spaces.Discrete(3), pressure=spaces.Box(980, 1000, (1,)))
    action_space = spaces.Dict(tank=spaces.Discrete(3, start=1), flow=spaces.Box(5, 35, (1,)))

    def observe(self):
        self.shown = self.observation_space.sample()
        return self.shown

    def act(self, action):
        error = abs(action["flow"][0] - (self.shown["pressure"][0] - 970)) / 10
        return (action["tank"] - 1 == self.shown["tank"]) - error, True, False


class Tiles(Probe):
    """An image whose declared bound is `top`, and a reading that is `last` when the episode terminates."""

    def __init__(self, top=3, last=0.0):
        self.observation_space = spaces.Tuple([spaces.Box(0, top, (3, 3, 1)), spaces.Box(-INF, INF, (1,))])
        self.last = last

    def observe(self):
        return np.ones((3, 3, 1), np.float32), np.float32([self.t * self.last])

    def act(self, action):
        return float(action), True, False


for task in (Strict, Vault, Mixer, Tiles):
    gym.register(f"{task.__name__}-v0", task, disable_env_checker=True)
