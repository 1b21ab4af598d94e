"""The ways in which a Python environment tells which actions it allows."""

import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.errors import UserError, require

MASK = "action_mask"
MASK_NAMES = re.compile("(z+_)?(legal_|valid_)?(actions?_)?masks?")  # Some begin with z, to be sorted last.
MISSING_AFTER_STEP = f"`reset` gives info[{MASK!r}], and each `step` must too"
NOT_FLAGS = "an action mask must hold 1 for allowed and 0 for forbidden, but this one has other values"


def count_choices(space: gym.Space) -> list[int]:
    """For each discrete part of an action."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space
        return [count for part in parts for count in count_choices(part)]
    if isinstance(space, gym.spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, gym.spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    require(isinstance(space, gym.spaces.Box), f"actions of {space} are not supported: add a wrapper that takes arrays")
    return []


def mask_names(space: gym.Space) -> list[str]:
    names = space.keys() if isinstance(space, gym.spaces.Dict) else []
    return [name for name in names if MASK_NAMES.fullmatch(str(name))]


def mask_key(space: gym.Space) -> str | None:
    """The part of an observation that is its action mask."""
    names = mask_names(space)
    if MASK in names:
        return MASK
    require(len(names) < 2, f"the observation has {' and '.join(names)}: name the action mask {MASK!r}")
    return names[0] if names else None


def offered_mask(env: gym.Env, first_info: dict[str, Any]) -> str:
    """Where the environment has a mask outside its observation, if anywhere."""
    if isinstance(first_info, dict) and MASK in first_info:
        return f"info[{MASK!r}]"
    return "action_masks()" if env.has_wrapper_attr("action_masks") else ""


def mask_parts(actions: Any, mask: Any) -> list[Any]:
    """The pieces of a mask, or of its space, in the order of the action's parts. A continuous part needs none."""
    if isinstance(actions, gym.spaces.Dict) and isinstance(mask, Mapping):
        discrete = [name for name, part in actions.items() if count_choices(part)]
        require(set(discrete) <= set(mask), f"the action mask has the parts {list(mask)}, and needs {discrete}")
        return [piece for name in discrete for piece in mask_parts(actions[name], mask[name])]
    are_tuples = isinstance(actions, gym.spaces.Tuple) and isinstance(mask, tuple | gym.spaces.Tuple)
    if are_tuples and len(mask) == len(actions):
        pairs = [(part, own) for part, own in zip(actions, mask, strict=True) if count_choices(part)]
        return [piece for part, own in pairs for piece in mask_parts(part, own)]
    require_clear_order(actions)
    return [mask]


def require_clear_order(actions: gym.Space) -> None:
    """For a mask without names. Gymnasium sorts a Dict's keys, so their order may not be the one that was written."""
    if isinstance(actions, gym.spaces.Dict):
        names = list(actions.keys())
        discrete = [name for name in names if count_choices(actions[name])]
        message = f"the action has the parts {discrete}, and its mask does not say which flags are whose"
        fix = "give the mask as a dictionary with those keys"
        require(len(discrete) < 2 or names != sorted(names, key=str), f"{message}: {fix}")
    if isinstance(actions, gym.spaces.Dict | gym.spaces.Tuple):
        for part in actions.values() if isinstance(actions, gym.spaces.Dict) else actions:
            require_clear_order(part)


def mask_flags(actions: gym.Space, mask: Any) -> np.ndarray:
    """One mask as a row. It may come whole or part by part."""

    def flat(x: Any) -> np.ndarray:
        is_nested = isinstance(x, tuple | list) and not all(map(np.isscalar, x))
        return np.hstack([flat(part) for part in x]) if is_nested else np.ravel(x)

    is_plain = isinstance(mask, np.ndarray) and actions.shape is not None  # A Dict or a Tuple has no shape.
    flags = mask.ravel() if is_plain else flat(mask_parts(actions, mask))
    require(flags.dtype == bool or np.count_nonzero(flags) == np.count_nonzero(flags == 1), NOT_FLAGS)
    return flags


def check_mask_size(size: int, choices: list[int]) -> None:
    if size != sum(choices):
        raise UserError(f"the action mask has {size} flags, and needs one for each choice of each part: {sum(choices)}")


def with_mask(space: gym.Space, choices: list[int]) -> gym.spaces.Dict:
    return gym.spaces.Dict({"observation": space, MASK: gym.spaces.MultiBinary(sum(choices))})


class MaskInObservation(gym.Wrapper):
    """Moves a mask from `info` or `action_masks()` into the observation. The first reset shows which there is."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.choices = count_choices(env.action_space)
        self.mask_source: str | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        if self.mask_source is None:
            self.find_source(info)
        return self.observe(obs, info, ended=False), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self.observe(obs, info, terminated or truncated), reward, terminated, truncated, info

    def find_source(self, info: dict[str, Any]) -> None:
        self.mask_source = ""
        if isinstance(self.env.observation_space, gym.spaces.Dict) and MASK in self.env.observation_space.keys():
            return
        self.mask_source = offered_mask(self.env, info) if self.choices else ""
        if self.mask_source:
            self.observation_space = with_mask(self.env.observation_space, self.choices)

    def observe(self, obs: Any, info: dict[str, Any], ended: bool) -> Any:
        if not self.mask_source:
            is_overlooked = self.choices and MASK in info and not mask_key(self.env.observation_space)
            require(not is_overlooked, f"`step` gives info[{MASK!r}], and `reset` must too")
            return obs
        if ended:  # Nothing is chosen in a final observation, and many environments give no mask for it.
            mask = np.ones(sum(self.choices))
        elif self.mask_source == "action_masks()":
            mask = self.env.get_wrapper_attr("action_masks")()
        else:
            require(MASK in info, MISSING_AFTER_STEP)
            mask = info[MASK]
        flags = mask_flags(self.action_space, mask)
        check_mask_size(flags.size, self.choices)
        return {"observation": obs, MASK: flags.astype(np.int8)}
