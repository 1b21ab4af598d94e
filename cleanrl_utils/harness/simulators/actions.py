"""Any action space as two flat arrays: a choice for each discrete part, and a number for each continuous one."""

import math
from typing import Any

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.pictures import parts_of
from cleanrl_utils.harness.simulators.python.masks import count_choices
from cleanrl_utils.harness.spaces import float32_bounds

LARGEST_INTEGER = 2**30  # Compiled code has 32 bits.


class ActionLayout:
    """The parts come in the order of the space. A Box of integers counts as continuous, and is rounded."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self.choices = count_choices(space)
        bounds = [box_bounds(part) for part, _ in parts_of(space) if isinstance(part, gym.spaces.Box)]
        self.low, self.high = np.hstack([np.zeros((2, 0), np.float32), *bounds])

    def __str__(self) -> str:
        discrete = [f"choices among {self.choices}"] if self.choices else []
        continuous = [f"a vector of {len(self.low)}"] if len(self.low) else []
        return " and ".join(discrete + continuous)

    def join(self, discrete: Array | None, continuous: Array | None) -> Any:
        """A batch of the space's actions, from [envs, parts] counted from 0, and [envs, numbers] to be clipped."""
        used = {"discrete": 0, "continuous": 0}

        def take(kind: str, columns: Any, shape: tuple[int, ...]) -> Array:
            start = used[kind]
            used[kind] += math.prod(shape)
            return columns[:, start : used[kind]].reshape(len(columns), *shape)

        def build(space: Any) -> Any:
            if isinstance(space, gym.spaces.Dict):
                return {name: build(part) for name, part in space.items()}
            if isinstance(space, gym.spaces.Tuple):
                return tuple(map(build, space))
            if not isinstance(space, gym.spaces.Box):
                return take("discrete", discrete, space.shape) + np.asarray(getattr(space, "start", 0), np.int32)
            numbers = take("continuous", continuous, space.shape)
            if np.issubdtype(space.dtype, np.floating):
                return numbers
            return jnp.round(numbers).clip(-LARGEST_INTEGER, LARGEST_INTEGER).astype(jnp.int32)

        if discrete is not None:  # In a final observation nothing need be allowed. The choice must still exist.
            discrete = jnp.minimum(discrete, np.array(self.choices) - 1)
        if continuous is not None:
            continuous = jnp.clip(continuous, self.low, self.high)
        return build(self.space)


def box_bounds(space: gym.spaces.Box) -> np.ndarray:
    """[2, numbers]. Gymnasium writes an integer's infinite bound as the largest that its dtype holds."""
    bounds = np.array(float32_bounds(space))
    if np.issubdtype(space.dtype, np.floating):
        return bounds
    return np.where(np.abs(bounds) < LARGEST_INTEGER, bounds, np.copysign(np.inf, bounds))
