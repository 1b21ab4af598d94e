"""From Gymnasium's spaces to plain arrays."""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.errors import UserError, require


def flatten(space: gym.Space, obs: Any) -> Array:
    """A batch of observations as [envs, features]. Discrete parts become one-hot."""
    if isinstance(space, gym.spaces.Dict):
        return jnp.hstack([flatten(part, obs[name]) for name, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return jnp.hstack([flatten(part, obs[index]) for index, part in enumerate(space)])
    if isinstance(space, gym.spaces.MultiDiscrete):
        return jnp.hstack([flatten(space[index], obs[:, index]) for index in range(len(space))])
    if isinstance(space, gym.spaces.Discrete):
        return jax.nn.one_hot(obs - int(space.start), int(space.n)).reshape(len(obs), -1)
    require(isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary), f"cannot flatten observations of {space}")
    return jnp.array(obs, jnp.float32).reshape(len(obs), -1)


def count_actions(env_id: str, space: gym.Space) -> int:
    if not isinstance(space, gym.spaces.Discrete):
        raise UserError(f"{env_id} has {space} actions, not Discrete ones")
    return int(space.n)


def action_bounds(env_id: str, space: gym.Space) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest action, flat. Rounding them to float32 must not leave the space."""
    if not (isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)):
        raise UserError(f"{env_id} has {space} actions, not a Box of real numbers")
    low = space.low.astype(np.float32)
    high = space.high.astype(np.float32)
    low = np.where(low < space.low, np.nextafter(low, high), low)
    high = np.where(high > space.high, np.nextafter(high, low), high)
    return low.ravel(), high.ravel()


def check_finite_bounds(env_id: str, low: np.ndarray, high: np.ndarray) -> None:
    finite = np.isfinite([low, high]).all()
    require(finite, f"{env_id} has actions from {low} to {high}: this algorithm needs finite bounds")


def warn_of_scale(low: np.ndarray, high: np.ndarray) -> None:
    """For a policy whose first actions are standard normal."""
    width = high - low
    if np.any((low > 0) | (high < 0) | (width < 0.2) | ((width > 10) & np.isfinite(width))):
        print(f"warning: the policy starts at N(0, 1), and may never explore actions from {low} to {high}.")
        print("Wrap the environment in gymnasium.wrappers.RescaleAction(env, -1, 1).")
