"""Tasks with goals: their spaces, their own `compute_reward`, and whether a reward function fits what they pay."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.simulators.envs import VectorEnvs
from cleanrl_utils.harness.simulators.python_pool import PythonSimulator
from cleanrl_utils.harness.simulators.simulator import call_python
from cleanrl_utils.harness.simulators.spaces import is_real, keyed_parts, ordered
from cleanrl_utils.harness.system.errors import UserError, require

RewardFunction = Callable[[Array, Array], Array]  # achieved and desired goals [batch, numbers] -> rewards [batch]
LEEWAY = 1e-3  # of the way from one goal to the other, within which rounding may decide a threshold


def without_desired_goal(env_id: str, space: Any) -> gym.Space:
    """The other parts of the observation. A task without goals is refused."""
    parts = dict(keyed_parts(space) or {})
    fix = "give its observations the parts achieved_goal and desired_goal, or use sac_continuous_action.py"
    require({"achieved_goal", "desired_goal"} <= set(parts), f"{env_id} has no goals: {fix}")
    achieved = parts["achieved_goal"]
    desired = parts.pop("desired_goal")
    are_arrays = all(isinstance(goal, gym.spaces.Box | gym.spaces.MultiBinary) for goal in (achieved, desired))
    message = f"the goals of {env_id} must be of one shape, and each a Box or MultiBinary"
    require(are_arrays and achieved.shape == desired.shape, f"{message}, not {achieved} and {desired}")
    return ordered(parts)


def own_reward(envs: VectorEnvs) -> RewardFunction | None:
    """A Python environment's `compute_reward` as a function that can be jitted, if it has one."""
    simulator = envs.simulator
    if not (isinstance(simulator, PythonSimulator) and all(simulator.call_each([0], "has_attr", "compute_reward"))):
        return None
    check_takes_batches(simulator)

    def on_host(goals: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        rows = goals[0].shape[:-1]
        try:
            return ask_for_rewards(simulator, *goals).reshape(rows)
        except BaseException as error:
            simulator.failure = simulator.failure or error
            return np.zeros(rows, np.float32)

    def compute_reward(achieved: Array, desired: Array) -> Array:
        return call_python(on_host, np.zeros(achieved.shape[:-1]), (achieved, desired), is_pure=True)

    return compute_reward


def ask_for_rewards(simulator: PythonSimulator, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """The first copy answers for all. It gets a batch of goals in their own shape and type, and empty infos."""

    def as_declared(name: str, goals: np.ndarray) -> np.ndarray:
        space = simulator.own_space[name]
        return (goals if is_real(space) else np.rint(goals)).astype(space.dtype).reshape(-1, *space.shape)

    achieved = as_declared("achieved_goal", achieved)
    arguments = achieved, as_declared("desired_goal", desired), np.full(len(achieved), {})
    return np.array(simulator.call_each([0], "call", "compute_reward", arguments, {}), np.float32).ravel()


def check_takes_batches(simulator: PythonSimulator) -> None:
    """One that was written for a single goal may take a batch without an error, and mix its rows."""
    start, goal = simulator.first_obs["achieved_goal"][0], simulator.first_obs["desired_goal"][0]
    count = goal.size + 2  # unlike the goal's own size
    achieved = np.resize([start, goal], (count, goal.size))
    desired = np.resize(goal, achieved.shape)
    rule = "compute_reward(achieved_goal, desired_goal, info) must give a reward for each of a batch of goals"
    ask = partial(ask_for_rewards, simulator)
    try:
        together = ask(achieved, desired)
        apart = np.hstack(list(map(ask, achieved, desired)))
    except Exception as error:
        raise UserError(f"{rule}, with empty infos, and it raises {error!r}") from error
    agree = len(together) == len(apart) == count and np.allclose(together, apart, equal_nan=True)
    require(agree, f"{rule}, and for {count} it gives {together.tolist()}: sum over axis=-1")


def contradicts(compute_reward: RewardFunction, achieved: Array, goals: list[Array], reward: Array) -> Array:
    """Where a step's `reward` is not the function's for any of `goals`, even with the achieved goal a hair away."""
    nudged = [goal + (achieved - goal) * share for goal in goals for share in (1 - LEEWAY, 1, 1 + LEEWAY)]
    desired = [goal for goal in goals for _ in range(3)]
    expected = compute_reward(jnp.vstack(nudged), jnp.vstack(desired)).reshape(len(goals), 3, -1)
    slack = 1e-4 * (1 + jnp.abs(reward))
    fits = (expected.min(axis=1) - slack <= reward) & (reward <= expected.max(axis=1) + slack)
    return ~fits.any(axis=0)
