"""From Gymnasium's spaces to plain arrays."""

from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.simulators.python.hidden import PRIVILEGED, hidden_parts, seen_space

UNBOUNDED = 1e18  # The greatest float32 is many environments' way of saying infinity.


def flatten(space: gym.Space, obs: Any) -> Array:
    """A batch of observations as [envs, features]. Discrete parts become one-hot."""
    if isinstance(space, gym.spaces.Dict):
        return jnp.hstack([flatten(part, obs[name]) for name, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return jnp.hstack([flatten(part, obs[index]) for index, part in enumerate(space)])
    if isinstance(space, gym.spaces.MultiDiscrete):
        return jnp.hstack([flatten(space[index], obs[:, index]) for index in range(space.shape[0])])
    if isinstance(space, gym.spaces.Discrete):
        return jax.nn.one_hot(obs - int(space.start), int(space.n)).reshape(len(obs), -1)
    require(
        isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary),
        f"cannot flatten observations of {space}: add a wrapper",
    )
    return jnp.array(obs, jnp.float32).reshape(len(obs), -1)


def has_privileged_state(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Dict) and PRIVILEGED in space.keys()


def actor_space(space: gym.Space) -> gym.Space:
    """The parts of an observation that a real robot could sense: all but the privileged state."""
    return seen_space(space, [PRIVILEGED])


def critic_space(space: Any) -> gym.Space:
    """The privileged state if there is one, and else the whole observation."""
    parts = hidden_parts(space, [PRIVILEGED])
    nested = [part for part in parts if not part.startswith(f"obs[{PRIVILEGED!r}]") and PRIVILEGED in part]
    require(not nested, f"the critic cannot find {', '.join(nested)}: move it to the top of the observation")
    return gym.spaces.Dict({PRIVILEGED: space[PRIVILEGED]}) if has_privileged_state(space) else space


def fix_for(actions: gym.Space) -> str:
    if isinstance(actions, gym.spaces.Discrete):
        return "use ppo.py or dqn.py"
    if isinstance(actions, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        return "use ppo_general.py or ppo_masked.py"
    if isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating):
        return "use ppo_continuous_action.py or sac_continuous_action.py"
    if isinstance(actions, gym.spaces.Box | gym.spaces.Dict | gym.spaces.Tuple):
        return "use ppo_general.py"
    return "add a wrapper that takes arrays"


def count_actions(env_id: str, space: gym.Space) -> int:
    if not isinstance(space, gym.spaces.Discrete):
        raise UserError(f"{env_id} has {space} actions, not Discrete ones: {fix_for(space)}")
    return int(space.n)


def action_bounds(env_id: str, space: gym.Space) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest action, flat."""
    if not (isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)):
        raise UserError(f"{env_id} has {space} actions, not a Box of real numbers: {fix_for(space)}")
    return float32_bounds(space)


def float32_bounds(space: gym.spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Flat. Rounding them must not leave the space."""
    with np.errstate(over="ignore"):
        low = space.low.astype(np.float32)
        high = space.high.astype(np.float32)
    low = np.where(low < space.low, np.nextafter(low, high), low)
    high = np.where(high > space.high, np.nextafter(high, low), high)
    return low.ravel(), high.ravel()


def check_finite_bounds(env_id: str, low: np.ndarray, high: np.ndarray) -> None:
    finite = (np.abs([low, high]) < UNBOUNDED).all()
    fix = "give it real ones with a wrapper, or use ppo_continuous_action.py"
    require(finite, f"{env_id} has actions from {low} to {high}, and this algorithm needs finite bounds: {fix}")


class ActionScale(NamedTuple):
    """The environment's action is `centre + radius * action`, before it is clipped. Both are [numbers]."""

    centre: np.ndarray
    radius: np.ndarray

    def apply(self, action: Array) -> Array:
        return self.centre + self.radius * action

    def invert(self, action: Array) -> Array:
        """The policy's action for the environment's. Where the bounds are equal, that is 0."""
        return (action - self.centre) / jnp.where(self.radius > 0, self.radius, 1)

    def remarks(self) -> list[str]:
        is_plain = (self.centre == 0).all() and (self.radius == 1).all()
        low, high = (np.array2string(self.centre + side * self.radius, threshold=8) for side in (-1, 1))
        return [] if is_plain else [f"The policy's actions from -1 to 1 are the task's from {low} to {high}."]


def action_scale(low: np.ndarray, high: np.ndarray, where: Any = True) -> ActionScale:
    """It takes -1 and 1 to the bounds, in the dimensions `where` says. With one bound, 0 is kept at least 1 inside."""
    low, high = low.astype(float), high.astype(float)
    is_bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
    with np.errstate(invalid="ignore"):
        centre = np.where(is_bounded, (low + high) / 2, np.clip(0, low + 1, high - 1))
    radius = np.where(is_bounded & where, (high - low) / 2, 1)
    return ActionScale(np.where(where, centre, 0).astype(np.float32), radius.astype(np.float32))


def is_far(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The dimensions whose range a standard normal policy would explore badly."""
    width = high.astype(float) - low
    return (low > 0) | (high < 0) | (width < 0.2) | ((width > 10) & (width < UNBOUNDED))


def warn_of_scale(low: np.ndarray, high: np.ndarray) -> None:
    """For a policy whose first actions are standard normal, and are not rescaled."""
    if is_far(low, high).any():
        say(f"warning: the policy starts at N(0, 1), and may never explore actions from {low} to {high}.")
        say("ppo_general.py and ppo_continuous_action.py can rescale them.")
