"""pqn_atari_envpool_lstm.py, with a task of memory in place of Atari. It pays 1 at best, and 0.5 for a guess.

python -m benchmark.image_cue
"""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl import pqn_atari_envpool_lstm as pqn
from cleanrl_utils.harness.backends import open_simulator
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.envs import VectorEnvs
from cleanrl_utils.harness.flags import TaskArgs

DELAY = 5


class ImageCue(gym.Env):
    """The first frame is bright on the left or on the right. The others are dark. The last step pays for the side."""

    observation_space = gym.spaces.Box(0, 255, (1, 36, 36), np.uint8)  # the least that the Nature CNN takes
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        self.steps = 0
        frame = np.zeros((1, 36, 36), np.uint8)
        frame[..., 18 * self.cue : 18 * (self.cue + 1)] = 255
        return frame, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        is_over = self.steps == DELAY
        self.steps += 1
        return np.zeros((1, 36, 36), np.uint8), float(is_over and action == self.cue), is_over, False, {}


gym.register("ImageCue-v0", ImageCue)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Args(pqn.Args, TaskArgs):
    env_id: str = "ImageCue-v0"


class Envs(VectorEnvs):
    def __init__(self, args: Args, seeds: list[int]) -> None:
        super().__init__(open_simulator(args, seeds))
        self.num_actions = 2


if __name__ == "__main__":
    pqn.Envs = Envs  # type: ignore[assignment, misc]
    main(Args, pqn.train)
