"""Environments for the speed benchmark, which ours and the peers both import."""

import time
from typing import Any

import gymnasium as gym
import numpy as np


class Square(gym.Env):
    """A bright square on the left or the right. Naming its side pays 1, for 20 steps."""

    observation_space = gym.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = float(action == self.side)
        return self.show(), reward, False, False, {}

    def show(self) -> np.ndarray:
        self.side = self.np_random.integers(2)
        image = np.zeros((84, 84, 3), np.uint8)
        image[30:50, 10 + 44 * self.side :][:, :20] = 255
        return image


class Slow(gym.Wrapper):
    """Each step waits 5 ms, as for a simulator in another process."""

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return self.env.step(action)


gym.register("Square-v0", f"{__name__}:Square", max_episode_steps=20)
