"""From Gymnasium's spaces to plain arrays."""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.simulators.spaces import (
    PRIVILEGED,
    UNBOUNDED,
    float32_bounds,
    hidden_parts,
    is_real,
    keyed_parts,
    parts_of,
    seen_space,
)
from cleanrl_utils.harness.system.errors import require
from cleanrl_utils.harness.training.dataset import ActionScale, action_scale  # noqa: F401


def flatten(space: gym.Space, obs: Any) -> Array:
    """A batch of observations as [envs, features]. Discrete parts become one-hot."""
    if keyed_parts(space) is not None:
        return jnp.hstack([flatten(*part) for part in parts_of(space, obs)])
    if isinstance(space, gym.spaces.MultiDiscrete):
        return jnp.hstack([flatten(space[index], obs[:, index]) for index in range(space.shape[0])])
    if isinstance(space, gym.spaces.Discrete):
        return jax.nn.one_hot(obs - int(space.start), int(space.n)).reshape(len(obs), -1)
    require(space.shape is not None, f"cannot flatten observations of {space}: add a wrapper")
    return jnp.array(obs, jnp.float32).reshape(len(obs), -1)


def has_privileged_state(space: gym.Space) -> bool:
    return PRIVILEGED in (keyed_parts(space) or ())


def actor_space(space: gym.Space) -> gym.Space:
    """The parts of an observation that a real robot could sense: all but the privileged state."""
    return seen_space(space)


def critic_space(space: Any) -> gym.Space:
    """The privileged state if there is one, and else the whole observation."""
    parts = hidden_parts(space)
    nested = [part for part in parts if not part.startswith(f"obs[{PRIVILEGED!r}]") and PRIVILEGED in part]
    require(not nested, f"the critic cannot find {', '.join(nested)}: move it to the top of the observation")
    return gym.spaces.Dict({PRIVILEGED: space[PRIVILEGED]}) if has_privileged_state(space) else space


def fix_for(actions: gym.Space) -> str:
    if isinstance(actions, gym.spaces.Discrete):
        return "use ppo.py or dqn.py"
    if isinstance(actions, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        return "use ppo_general.py or ppo_masked.py"
    if is_real(actions):
        return "use ppo_continuous_action.py or sac_continuous_action.py"
    if isinstance(actions, gym.spaces.Box | gym.spaces.Dict | gym.spaces.Tuple):
        return "use ppo_general.py"
    return "add a wrapper that takes arrays"


def count_actions(env_id: str, space: Any) -> int:
    require(
        isinstance(space, gym.spaces.Discrete), f"{env_id} has {space} actions, not Discrete ones: {fix_for(space)}"
    )
    return int(space.n)


def action_bounds(env_id: str, space: gym.Space) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest action, flat."""
    require(is_real(space), f"{env_id} has {space} actions, not a Box of real numbers: {fix_for(space)}")
    return float32_bounds(space)


def check_finite_bounds(env_id: str, low: np.ndarray, high: np.ndarray) -> None:
    finite = (np.abs([low, high]) < UNBOUNDED).all()
    fix = "give it real ones with a wrapper, or use ppo_continuous_action.py"
    require(finite, f"{env_id} has actions from {low} to {high}, and this algorithm needs finite bounds: {fix}")


def is_far(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The dimensions whose range a standard normal policy would explore badly."""
    width = high.astype(float) - low
    return (low > 0) | (high < 0) | (width < 0.2) | ((width > 10) & (width < UNBOUNDED))
