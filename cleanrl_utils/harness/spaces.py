"""From Gymnasium's spaces to plain arrays."""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.progress import say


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
    require(
        isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary),
        f"cannot flatten observations of {space}: add a wrapper",
    )
    return jnp.array(obs, jnp.float32).reshape(len(obs), -1)


def fix_for(actions: gym.Space) -> str:
    if isinstance(actions, gym.spaces.Discrete):
        return "use ppo.py or dqn.py"
    if isinstance(actions, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        return "use ppo_masked.py"
    if isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating):
        return "use ppo_continuous_action.py or sac_continuous_action.py"
    return "add a wrapper that takes MultiDiscrete actions, or a Box of floats"


def count_actions(env_id: str, space: gym.Space) -> int:
    if not isinstance(space, gym.spaces.Discrete):
        raise UserError(f"{env_id} has {space} actions, not Discrete ones: {fix_for(space)}")
    return int(space.n)


def action_bounds(env_id: str, space: gym.Space) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest action, flat. Rounding them to float32 must not leave the space."""
    if not (isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)):
        raise UserError(f"{env_id} has {space} actions, not a Box of real numbers: {fix_for(space)}")
    low = space.low.astype(np.float32)
    high = space.high.astype(np.float32)
    low = np.where(low < space.low, np.nextafter(low, high), low)
    high = np.where(high > space.high, np.nextafter(high, low), high)
    return low.ravel(), high.ravel()


def check_finite_bounds(env_id: str, low: np.ndarray, high: np.ndarray) -> None:
    """The greatest float32 is many environments' way of saying infinity."""
    finite = (np.abs([low, high]) < 1e18).all()
    fix = "give it real ones with a wrapper, or use ppo_continuous_action.py"
    require(finite, f"{env_id} has actions from {low} to {high}, and this algorithm needs finite bounds: {fix}")


def warn_of_scale(low: np.ndarray, high: np.ndarray) -> None:
    """For a policy whose first actions are standard normal."""
    width = high.astype(float) - low
    if np.any((low > 0) | (high < 0) | (width < 0.2) | ((width > 10) & (width < 1e18))):
        say(f"warning: the policy starts at N(0, 1), and may never explore actions from {low} to {high}.")
        say("Wrap the environment in gymnasium.wrappers.RescaleAction(env, -1, 1).")
