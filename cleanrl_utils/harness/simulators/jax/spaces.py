"""Gymnasium's spaces for a task written in JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.errors import require


def plain_observation(obs: Any) -> Any:
    """With dictionaries in the place of dataclasses, and tuples in the place of lists."""
    if dataclasses.is_dataclass(obs):
        fields = [field for field in dataclasses.fields(obs) if field.metadata.get("pytree_node", True)]
        obs = {field.name: getattr(obs, field.name) for field in fields}
    if isinstance(obs, Mapping):
        return {name: plain_observation(part) for name, part in obs.items() if part is not None}
    if isinstance(obs, tuple | list):
        return tuple(plain_observation(part) for part in obs if part is not None)
    return obs


def action_space(space: Any) -> gym.Space:
    """For one of gymnax's, Craftax's or JaxMARL's."""
    if isinstance(space, gym.Space):
        return space
    if isinstance(parts := getattr(space, "spaces", None), Mapping):
        return gym.spaces.Dict({name: action_space(part) for name, part in parts.items()})
    if parts is not None:
        return gym.spaces.Tuple(map(action_space, parts))
    if hasattr(space, "n"):
        return gym.spaces.Discrete(int(space.n))
    if hasattr(space, "num_categories"):
        return gym.spaces.MultiDiscrete(np.asarray(space.num_categories))
    require(hasattr(space, "low"), f"actions of {type(space).__name__} are not supported: use Discrete or Box")
    dtype: Any = np.int32 if np.issubdtype(getattr(space, "dtype", float), np.integer) else np.float32
    low, high = (np.broadcast_to(bound, space.shape).astype(dtype) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=dtype)


def observation_space(rows: Any, declared: Any) -> gym.Space:
    """Of one row of these observations. What the task has `declared` counts wherever it fits them."""
    parts = getattr(declared, "spaces", None)
    if isinstance(rows, dict):
        named = parts if isinstance(parts, Mapping) else {}
        return gym.spaces.Dict({name: observation_space(part, named.get(name)) for name, part in rows.items()})
    if isinstance(rows, tuple):
        fits = isinstance(parts, tuple | list) and len(parts) == len(rows)
        return gym.spaces.Tuple(map(observation_space, rows, parts if parts and fits else [None] * len(rows)))
    shape = rows.shape[1:]
    if hasattr(declared, "n") and np.ndim(declared.n) == 0 and shape in [(), (1,)]:
        return gym.spaces.Discrete(int(declared.n), start=int(getattr(declared, "start", 0)))
    if isinstance(declared, gym.spaces.MultiDiscrete) and declared.shape == shape:
        return declared
    dtype: Any = np.uint8 if rows.dtype == np.uint8 else np.float32
    widest = (0, 255) if dtype is np.uint8 else (-np.inf, np.inf)
    bounds = (declared.low, declared.high) if hasattr(declared, "low") else widest
    bounds = bounds if all(np.shape(bound) in [(), (1,), shape] for bound in bounds) else widest
    low, high = (np.full(shape, np.clip(np.squeeze(x) if np.size(x) == 1 else x, *widest), dtype) for x in bounds)
    return gym.spaces.Box(low, high, dtype=dtype)
