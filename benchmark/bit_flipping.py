"""The task with which Andrychowicz et al. 2017 motivate hindsight replay: benchmark.bit_flipping:BitFlipping-v0."""

from typing import Any

import gymnasium as gym
import numpy as np


class BitFlipping(gym.Env):
    """Each positive action flips its bit. A step pays -1 until the bits match the goal, which ends the episode."""

    def __init__(self, bits: int = 15) -> None:
        self.action_space = gym.spaces.Box(-1, 1, (bits,))
        self.observation_space = gym.spaces.Dict(
            achieved_goal=gym.spaces.MultiBinary(bits), desired_goal=gym.spaces.MultiBinary(bits)
        )
        self.size = bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.size), dtype=np.int8)
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.bits = self.bits ^ (action > 0)
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        obs = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return obs, reward, reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return np.all(achieved_goal == desired_goal, axis=-1) - 1.0


gym.register("BitFlipping-v0", f"{__name__}:BitFlipping", max_episode_steps=15)
