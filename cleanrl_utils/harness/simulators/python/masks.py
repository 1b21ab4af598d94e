"""The ways in which a Python environment tells which actions it allows."""

import re
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.errors import UserError, require

MASK = "action_mask"
MASK_NAMES = re.compile("(z+_)?(legal_|valid_)?(actions?_)?masks?")  # Some begin with z, to be sorted last.


def count_choices(space: gym.Space) -> list[int]:
    """For each part of an action."""
    if isinstance(space, gym.spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, gym.spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    fix = "use ppo_continuous_action.py" if isinstance(space, gym.spaces.Box) else "wrap them as MultiDiscrete"
    raise UserError(f"the actions are {space}, and not Discrete, MultiDiscrete or MultiBinary: {fix}")


def mask_key(space: gym.Space) -> str | None:
    """The part of an observation that is its action mask."""
    names = (
        [name for name in space.keys() if MASK_NAMES.fullmatch(str(name))] if isinstance(space, gym.spaces.Dict) else []
    )
    if MASK in names:
        return MASK
    require(len(names) < 2, f"the observation has {' and '.join(names)}: name the action mask {MASK!r}")
    return names[0] if names else None


def check_mask_size(size: int, choices: list[int]) -> None:
    message = f"the action mask has {size} flags, and needs one for each choice of each part: {sum(choices)}"
    require(size == sum(choices), message)


class MaskInObservation(gym.Wrapper):
    """Moves a mask from `info` or `action_masks()` into the observation. The first reset shows which there is."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.choices = count_choices(env.action_space)
        self.source: str | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        if self.source is None:
            self.find_source(info)
        return self.observe(obs, info, ended=False), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self.observe(obs, info, terminated or truncated), reward, terminated, truncated, info

    def find_source(self, info: dict[str, Any]) -> None:
        self.source = ""
        if isinstance(self.env.observation_space, gym.spaces.Dict) and MASK in self.env.observation_space.keys():
            return
        if MASK in info:
            self.source = f"info[{MASK!r}]"
        elif self.env.has_wrapper_attr("action_masks"):
            self.source = "action_masks()"
        if self.source:
            parts = {"observation": self.env.observation_space, MASK: gym.spaces.MultiBinary(sum(self.choices))}
            self.observation_space = gym.spaces.Dict(parts)

    def observe(self, obs: Any, info: dict[str, Any], ended: bool) -> Any:
        if not self.source:
            is_overlooked = MASK in info and not mask_key(self.env.observation_space)
            require(not is_overlooked, f"`step` gives info[{MASK!r}], and `reset` must too")
            return obs
        if ended:  # Nothing is chosen in a final observation, and many environments give no mask for it.
            mask = np.ones(sum(self.choices))
        elif self.source == "action_masks()":
            mask = self.env.get_wrapper_attr("action_masks")()
        else:
            require(MASK in info, f"`reset` gives info[{MASK!r}], and each `step` must too")
            mask = info[MASK]
        flags = mask.ravel() if isinstance(mask, np.ndarray) else np.hstack(mask)  # It may come part by part.
        check_mask_size(flags.size, self.choices)
        return {"observation": obs, MASK: (flags != 0).astype(np.int8)}
