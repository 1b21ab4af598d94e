"""Environments as people write them. Unless one says otherwise, it shows a coin, and naming that pays 1 and ends."""

import multiprocessing
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Coin(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)
    length = 1
    lifetime = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.toss(), self.info()

    def step(self, action):
        self.t, self.lifetime = self.t + 1, self.lifetime + 1
        self.won = self.wins(action)
        return self.toss(), self.pay(), self.t == self.length, False, self.info()

    def toss(self):
        self.coin = int(self.np_random.integers(2))
        return self.show()

    def show(self):
        return np.float32([self.coin])

    def wins(self, action):
        return bool((np.ravel(action)[0] > 0) == self.coin)

    def pay(self):
        return float(self.won)

    def info(self):
        return {"is_success": self.won} if self.t else {}


class Database(Coin):
    """It works only in the thread that made it."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 30}
    threads: ClassVar = []

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.connection = sqlite3.connect(":memory:")

    def ask(self, number):
        self.threads.append(threading.get_ident())
        return self.connection.execute("select ?", [number]).fetchone()[0]

    def show(self):
        return np.float32([self.ask(self.coin)])

    def render(self):
        return np.full((16, 16, 3), self.ask(9), np.uint8)

    def close(self):
        self.connection.close()
        self.threads.append("closed")


class Global(Coin):
    def pay(self):
        return np.random.random() + random.random()


class Exclusive(Coin):
    """Only one copy may be open at a time."""

    taken: ClassVar = []

    def __init__(self):
        if self.taken:
            raise BlockingIOError("the licence is in use")
        self.taken.append(self)

    def pay(self):
        return float(self.np_random_seed % 1000)

    def close(self):
        self.taken.clear()


class Wide(Coin):
    observation_space = spaces.Box(0, 2**32, (1,), np.int64)

    def show(self):
        return np.int64([self.coin * 2**32])


class Talkative(Coin):
    observation_space = spaces.Dict(coin=spaces.Discrete(2), hint=spaces.Text(9))

    def show(self):
        return {"coin": self.coin, "hint": "name it"}


class TalkativeAndMasked(Talkative):
    def info(self):
        return {"action_mask": np.eye(2)[self.coin]}


class Privileged(Coin):
    observation_space = spaces.Dict(state=spaces.Box(0, 1, (1,)), privileged_state=spaces.Discrete(2))

    def show(self):
        return {"state": np.float32([0]), "privileged_state": self.coin}


class Modest(Coin):
    """It says so only when it is won."""

    def info(self):
        return {"is_success": True, "won": True} if self.t and self.won else {}


class Split(Coin):
    """It pays what its options say, or with None a number that its seed decides."""

    def __init__(self, pay=0, bonus=0, size=1, note=None):
        self.amount, self.bonus = pay, bonus
        self.observation_space = spaces.Box(0, 1, (size,))

    def show(self):
        return np.zeros(self.observation_space.shape, np.float32)

    def pay(self):
        return self.bonus + (self.np_random.random() if self.amount is None else self.amount)


class Rival(Coin):
    """It draws from the spaces of its class, and from one of its own."""

    def __init__(self):
        self.dice = spaces.Box(0, 1)

    def pay(self):
        return float(self.action_space.sample() + self.observation_space.sample()[0] + self.dice.sample()[0])


class Additive(Coin):
    """Its mask is to be added to the logits."""

    def __init__(self, in_obs=False):
        self.in_obs = in_obs
        if in_obs:
            self.observation_space = spaces.Dict(action_mask=spaces.Box(-1e9, 0, (2,)))

    def show(self):
        return {"action_mask": np.float32([0, -1e9])} if self.in_obs else super().show()

    def info(self):
        return {} if self.in_obs else {"action_mask": np.array([0, -np.inf])}


class Valve(Coin):
    """It pays its action."""

    action_space = spaces.Box(np.float32([100, -2]), np.float32([300, 2]))

    def wins(self, action):
        return float(action[0])


class Sociable(Coin):
    """It starts a program that reads all its standard input, and forks a helper. Its 40th step kills it."""

    def __init__(self):
        subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"]).wait(60)
        helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[300], daemon=True)
        helper.start()
        open(f"{helper.pid}.pid", "w").close()

    def pay(self):
        if self.lifetime == 40:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().pay()


class Untidy(Coin):
    def pay(self):
        return np.array([self.won])

    def info(self):
        return {"legal_moves": np.arange(self.np_random.integers(1, 9))}


class Vast(Coin):
    action_space = spaces.Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,))


class Seedless(Coin):
    def reset(self):
        return np.float32([0])


class FourValues(Coin):
    def step(self, action):
        return self.toss(), 0.0, True, {}


class Faulty(Coin):
    """Its episodes take 5 steps, and on its `at`-th step it shows something else."""

    length = 5

    def __init__(self, shown, at=3, space="Box"):
        self.shown, self.at = shown, at
        kinds = {"Box": self.observation_space, "Discrete": spaces.Discrete(4), "bytes": spaces.Box(0, 9, (1,), "u1")}
        self.observation_space = kinds[space]

    def show(self):
        good = np.full(self.observation_space.shape, self.coin, self.observation_space.dtype)
        return np.array(self.shown) if self.lifetime == self.at and self.t else good


class Mortal(Coin):
    """It leaves its process id in the current folder. On its 40th step it raises, dies or hangs."""

    def __init__(self, fate):
        self.fate = fate
        print("The simulator is starting.")
        open(f"{os.getpid()}.pid", "w").close()

    def pay(self):
        if self.lifetime == 40:
            if self.fate == "raises":
                raise RuntimeError("the simulator broke")
            if self.fate == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            open("hanging", "w").close()
            time.sleep(600)
        return super().pay()


class Square(Coin):
    """A bright square on the left or on the right, for 20 steps."""

    length = 20

    def __init__(self, layout="HWC", side=64, dtype="uint8", continuous=False):
        self.layout, self.side, self.dtype = layout, side, dtype
        self.coin = 0
        self.observation_space = spaces.Box(0, 255 if dtype == "uint8" else 1, self.show().shape, dtype)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else self.action_space

    def show(self):
        quarter = self.side // 4
        image = np.zeros((self.side, self.side, 3), self.dtype)
        image[quarter : 2 * quarter, (2 * self.coin + 1) * quarter :][:, :quarter] = 255 if self.dtype == "uint8" else 1
        return image.transpose(["HWC".index(axis) for axis in self.layout])


class Signed(Square):
    """The square lies if a number beside the image says so."""

    def __init__(self):
        super().__init__("CHW", 8, "float32", continuous=True)
        self.observation_space = spaces.Dict(image=self.observation_space, lies=spaces.Discrete(2))

    def toss(self):
        image, lies = super().toss(), int(self.np_random.integers(2))
        self.coin ^= lies
        return {"image": image, "lies": lies}


class Doors(gym.Env):
    """Each part of an action has a locked choice, and raises on it. The higher the choices, the more they pay."""

    SPACES: ClassVar = {
        "Discrete": (spaces.Discrete(3, start=1), [3]),
        "MultiDiscrete": (spaces.MultiDiscrete([2, 4]), [2, 4]),
        "MultiBinary": (spaces.MultiBinary(2), [2, 2]),
    }

    def __init__(self, actions="Discrete", source="info", stuck_at=None):
        self.action_space, self.choices = self.SPACES[actions]
        self.source, self.stuck_at, self.lifetime = source, stuck_at, 0
        self.observation_space = spaces.Box(0, 1, (1,))
        if source.endswith("mask"):
            parts = {source: spaces.MultiBinary(sum(self.choices)), "board": self.observation_space}
            self.observation_space = spaces.Dict(**parts)
        if source == "method":
            self.action_masks = lambda: np.hstack(self.masks).astype(bool).tolist()

    def look(self):
        self.masks = [np.int8(self.np_random.permutation(n) > 0) for n in self.choices]
        if self.t == 3 or self.lifetime == self.stuck_at:
            self.masks[-1][:] = 0
        board = np.float32([self.t / 3])
        obs = {self.source: np.hstack(self.masks), "board": board} if self.source.endswith("mask") else board
        return obs, {"action_mask": tuple(self.masks)} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action)
        chosen = np.ravel(action - getattr(self.action_space, "start", 0))
        allowed = all(mask[i] or not mask.any() for mask, i in zip(self.masks, chosen, strict=True))
        assert allowed or self.source == "none", "a locked door"
        self.t, self.lifetime = self.t + 1, self.lifetime + 1
        obs, info = self.look()
        return obs, float(chosen.sum()), self.t == 3, False, info


class TwoPlayers:
    """As far as one can tell from outside, it is PettingZoo's."""

    possible_agents = ("left", "right")


def doubled(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


class PlusOne(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 1


def camera(env):
    return gym.wrappers.AddRenderObservation(env)


for wild in [kind for kind in globals().values() if isinstance(kind, type) and issubclass(kind, gym.Env)]:
    gym.register(f"{wild.__name__}-v0", wild, disable_env_checker=wild not in (Seedless, FourValues))
gym.register("SameStep-v0", Coin, kwargs={"vector_kwargs": {"autoreset_mode": "SameStep"}})
gym.register("TwoPlayers-v0", TwoPlayers)
