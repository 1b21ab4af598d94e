"""A game that needs memory: benchmark.speaker_listener:SpeakerListener. It pays 1 at best, and 0.5 without memory."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class SpeakerListener(ParallelEnv):
    """The speaker sees one of two cues, and shows a sign. Both are paid if the listener names the cue `delay` steps
    after it saw that sign. They see nothing in between, and must agree on what the signs mean.
    """

    def __init__(self, delay: int = 5) -> None:
        self.delay = delay
        self.possible_agents = ["speaker", "listener"]

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Box(0, 1, (2,))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2)

    def blank(self) -> dict[str, np.ndarray]:
        return {agent: np.zeros(2, np.float32) for agent in self.possible_agents}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.agents = list(self.possible_agents)
        self.cue = np.random.default_rng(seed).integers(2)
        self.steps = 0
        obs = self.blank()
        obs["speaker"][self.cue] = 1
        return obs, {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        obs = self.blank()
        if self.steps == 0:
            obs["listener"][actions["speaker"]] = 1
        is_over = self.steps == 1 + self.delay
        self.steps += 1
        self.agents = [] if is_over else self.agents
        rewards = dict.fromkeys(actions, float(is_over and actions["listener"] == self.cue))
        infos: dict[str, Any] = {agent: {} for agent in actions}
        return obs, rewards, dict.fromkeys(actions, is_over), dict.fromkeys(actions, False), infos
