"""Making one copy of a Python environment, and resetting it when an episode ends."""

import copy
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.simulators.python.masks import MaskInObservation

OLD_API = "which is the old API of Gym: port it, or wrap it with Shimmy (https://shimmy.farama.org)"
OWN_RESETS = "asks for its own way of resetting: drop `vector_kwargs`, since every copy resets on the next step"


class Description(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    left_out: list[str]  # the parts of the observation that are text
    mask_source: str


class ResettingEnv:
    """It resets on the step after an episode ends. Of each `info`, it keeps the numbers under `info_keys`."""

    def __init__(self, make: Callable[[], gym.Env], info_keys: Sequence[str]) -> None:
        self.env = make()
        self.info_keys = info_keys
        self.ended = False

    def describe(self) -> Description:
        layers = [self.env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        left_out = [part for layer in layers if isinstance(layer, WithoutText) for part in layer.left_out]
        mask_source = "".join(layer.source or "" for layer in layers if isinstance(layer, MaskInObservation))
        return Description(self.env.observation_space, self.env.action_space, left_out, mask_source)

    def get_attr(self, name: str) -> Any:
        require(self.env.has_wrapper_attr(name), f"neither the environment nor a wrapper has the attribute {name!r}")
        return self.env.get_wrapper_attr(name)

    def set_attr(self, name: str, value: Any) -> None:
        self.get_attr(name)  # or a misspelt name would be set on the outermost wrapper, and change nothing
        self.env.set_wrapper_attr(name, copy.deepcopy(value))  # Copies in threads share no more than in processes.

    def call(self, name: str, arguments: tuple, named: dict[str, Any]) -> Any:
        return self.get_attr(name)(*arguments, **named)

    def reset(self, seed: int) -> Any:
        self.ended = False
        obs, _ = self.env.reset(seed=seed)
        return obs

    def step(self, action: Any) -> tuple[Any, float, bool, bool, list[float]]:
        if self.ended:
            self.ended = False
            obs, info = self.env.reset()
            return obs, 0.0, False, False, self.pick(info)
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:  # Gymnasium's own wrappers may be the first to stumble over the answer.
            require("(expected 5, got 4)" not in str(error), f"the environment's `step` gives four values, {OLD_API}")
            raise
        except SystemExit as error:
            raise UserError(f"the environment asked to exit, with status {error.code}") from error
        self.ended = bool(terminated or truncated)
        return obs, one_number("the reward", reward), bool(terminated), bool(truncated), self.pick(info)

    def pick(self, info: dict[str, Any]) -> list[float]:
        return [one_number(f"info[{key!r}]", info.get(key, np.nan)) for key in self.info_keys]

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def one_number(name: str, x: Any) -> float:
    try:
        return x if isinstance(x, float) else float(np.asarray(x).item())
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must be one number, and not {x!r}") from error


def make_python_env(
    env: Any, kwargs: dict[str, Any], wrappers: Sequence[str], last_wrapper: Callable | None
) -> gym.Env:
    """`env` is an id, or what Gymnasium has registered under it. A wrapper is named as my_module:wrap."""
    name = getattr(env, "id", env)
    sys.path.insert(0, "")  # for my_module in the current folder
    functions = [find_wrapper(wrapper) for wrapper in wrappers]
    try:
        made = gym.make(env, **kwargs)
    except (gym.error.Error, ImportError, TypeError) as error:
        require("vector_kwargs" not in kwargs and "'vector_kwargs'" not in str(error), f"{name} {OWN_RESETS}")
        require("gymnasium.Env" not in str(error), f"{name} is no gymnasium.Env, {OLD_API}")
        if isinstance(error, TypeError) and "argument" not in str(error):  # a fault in the environment's own code
            raise
        raise UserError(f"Gymnasium cannot make {name}: {error}") from error
    require("vector_kwargs" not in getattr(made.spec, "kwargs", {}), f"{name} {OWN_RESETS}")
    refuse_old_api(name, made.unwrapped)
    for wrapper, function in zip(wrappers, functions, strict=True):
        made = function(made)
        require(isinstance(made, gym.Env), f"the wrapper {wrapper} returns {made!r}, and not an environment")
    made = WithoutText(made) if text_parts(made.observation_space) else made
    return last_wrapper(made) if last_wrapper else made


def find_wrapper(name: str) -> Callable:
    try:
        wrapper = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"--env-wrappers takes names like my_module:wrap, and cannot find {name}: {error}") from error
    try:
        inspect.signature(wrapper).bind(None)
    except TypeError as error:
        raise UserError(f"the wrapper {name} must take an environment and no more: {error}") from error
    return wrapper


def refuse_old_api(name: str, env: Any) -> None:
    try:
        inspect.signature(env.reset).bind(seed=0)
    except TypeError as error:
        raise UserError(f"the `reset` of {name} takes no seed, {OLD_API}") from error


def is_text(space: gym.Space) -> bool:
    return space.dtype is not None and space.dtype.kind in "US"


def drop_text(space: Any, tree: Any) -> Any:
    """`tree`, an observation or the space itself, less the parts that `space` says are text."""
    if isinstance(space, gym.spaces.Dict):
        named = {name: drop_text(part, tree[name]) for name, part in space.items() if not is_text(part)}
        return gym.spaces.Dict(list(named.items())) if tree is space else named
    if isinstance(space, gym.spaces.Tuple):
        parts = tuple(drop_text(part, x) for part, x in zip(space, tree, strict=True) if not is_text(part))
        return gym.spaces.Tuple(parts) if tree is space else parts
    return tree


def text_parts(space: gym.Space, name: str = "obs") -> list[str]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return [found for key, part in parts for found in text_parts(part, f"{name}[{key!r}]")]
    return [name] if is_text(space) else []


class WithoutText(gym.wrappers.TransformObservation):
    def __init__(self, env: gym.Env) -> None:
        space = env.observation_space
        kept = drop_text(space, space)
        has_numbers = not is_text(space) and len(kept)
        require(has_numbers, "the observation is nothing but text: add a wrapper that gives numbers")
        super().__init__(env, partial(drop_text, space), kept)
        self.left_out = text_parts(space)
