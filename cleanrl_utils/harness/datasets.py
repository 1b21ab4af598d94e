"""Recorded transitions on the device, which `run.load_dataset` gives, and the environment that they came from."""

from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
from jax import Array

from cleanrl_utils.harness.envs import Timestep, VectorEnvs
from cleanrl_utils.harness.flags import TaskArgs
from cleanrl_utils.harness.offline.environment import open_environment
from cleanrl_utils.harness.offline.episodes import continuous_bounds
from cleanrl_utils.harness.spaces import ActionScale, flatten


class Experience(NamedTuple):
    """Transitions, in the task's own units. Every field is [rows, ...]."""

    obs: Array  # flat
    action: Array  # flat, or if it is discrete, counted from 0
    reward: Array
    next_obs: Array  # at an episode's end, its true final observation
    terminated: Array  # false where an episode was only cut off
    next_action: Array  # 0 at an episode's last step, which has none
    has_next_action: Array


class Dataset(NamedTuple):
    """Episodes end to end, with a row for each observation. So each one's final observation has a row of its own."""

    obs: Any
    action: Any
    reward: Any
    terminated: Any
    is_final: Any  # Such a row begins no transition.

    rows: Any  # where the transitions to train on begin, in their order
    held_out_rows: Any  # the same for a sample of the episodes that are not trained on

    # These are of the episodes that are trained on.
    returns: Any  # [episodes]
    lengths: Any  # [episodes]
    obs_mean: Any  # [features]
    obs_std: Any  # [features]
    action_scale: ActionScale  # from -1 and 1 to the space's bounds, or where it has none, to the data's extremes

    def transitions(self, rows: Array) -> Experience:
        return Experience(
            obs=self.obs[rows],
            action=self.action[rows],
            reward=self.reward[rows],
            next_obs=self.obs[rows + 1],
            terminated=self.terminated[rows],
            next_action=self.action[rows + 1],
            has_next_action=~self.is_final[rows + 1],
        )

    def sample(self, key: Array, count: int) -> Experience:
        """Uniformly, with replacement."""
        return self.transitions(self.rows[jax.random.randint(key, (count,), 0, len(self.rows))])

    def held_out(self) -> Experience:
        return self.transitions(self.held_out_rows)


class DatasetEnvs(VectorEnvs):
    """Copies of the data set's environment, with observations and actions as in `Experience`. Actions are clipped.

    If the data set has no environment, these only show its spaces.
    """

    def __init__(self, args: TaskArgs, seeds: list[int]) -> None:
        super().__init__(open_environment(args, seeds))
        self.is_discrete = isinstance(self.action_space, gym.spaces.Discrete)
        self.low, self.high = continuous_bounds(args.env_id, self.action_space)
        self.num_actions = int(self.action_space.n) if self.is_discrete else len(self.low)
        self.first_obs = flatten(self.observation_space, self.first_obs)

    def step(self, handle: Any, action: Array) -> tuple[Any, Timestep]:
        if self.is_discrete:
            action = action + int(self.action_space.start)
        else:
            action = jnp.clip(action, self.low, self.high).reshape(-1, *self.action_space.shape)
        handle, timestep = super().step(handle, action)
        return handle, timestep._replace(obs=flatten(self.observation_space, timestep.obs))
