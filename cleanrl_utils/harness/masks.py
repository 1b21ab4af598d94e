"""Environments whose actions have parts, and whose observations may forbid some of each part's choices."""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.backends import open_simulator
from cleanrl_utils.harness.envs import Outcome, Timestep, VectorEnvs, with_logs
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import TaskArgs
from cleanrl_utils.harness.pictures import parts_of
from cleanrl_utils.harness.simulators.python.masks import (
    MASK,
    MaskInObservation,
    check_mask_size,
    count_choices,
    mask_key,
)

NOTHING_ALLOWED = "the action mask allows nothing, in all or in one part of the action,"


class MaskedEnvs(VectorEnvs):
    """Wherever the environment gives its mask, here it is a part of the observation."""

    def __init__(self, args: TaskArgs, seeds: list[int]) -> None:
        super().__init__(open_simulator(args, seeds, last_wrapper=MaskInObservation))
        self.choices = count_choices(self.action_space)
        self.mask_key = mask_key(self.observation_space)
        source = self.simulator.mask_source or f"obs[{self.mask_key!r}]"
        none = f"No action mask was found in obs[{MASK!r}], info[{MASK!r}] or action_masks(), so all is allowed."
        self.remarks = [f"The action masks come from {source}." if self.mask_key else none]
        if self.backend != "none":  # as it is where a trained agent is loaded
            require(not self.is_stuck(self.first_obs).any(), f"{NOTHING_ALLOWED} in the first observation")

    def without_mask(self, obs: Any) -> tuple[gym.Space, Any]:
        """The space and the observations. A mask that is all there is to see stays."""
        space = self.observation_space
        if not self.mask_key or len(space) == 1:
            return space, obs
        return gym.spaces.Dict([(name, part) for name, part in space.items() if name != self.mask_key]), obs

    def allowed(self, obs: Any) -> Array:
        """[envs, parts, choices]. A part that has fewer choices than another is filled up with false."""
        exists = np.arange(max(self.choices)) < np.array(self.choices)[:, None]
        copies = len(jax.tree.leaves(obs)[0])
        if not self.mask_key:
            return jnp.broadcast_to(exists, (copies, *exists.shape))
        parts = parts_of(self.observation_space[self.mask_key], obs[self.mask_key])
        flags = jnp.hstack([jnp.reshape(x, (copies, -1)) for _, x in parts]) != 0
        check_mask_size(flags.shape[1], self.choices)
        if exists.all():
            return flags.reshape(copies, *exists.shape)
        return flags[:, exists.cumsum().reshape(exists.shape) - 1] & exists

    def is_stuck(self, obs: Any) -> Array:
        return ~self.allowed(obs).any(axis=2).all(axis=1)

    def from_parts(self, action: Array) -> Array:
        """Actions [envs, parts] from 0, as the environment takes them."""
        # In a final observation nothing need be allowed. The choice is then ignored, but must exist.
        action = jnp.minimum(action, np.array(self.choices) - 1).reshape(len(action), *self.action_space.shape)
        return action + np.asarray(getattr(self.action_space, "start", 0), np.int32)

    def timestep(self, outcome: Outcome) -> Timestep:
        if not self.mask_key:
            require(MASK not in outcome.info, f"a reset gives no info[{MASK!r}] here: put the mask in the observation")
            return super().timestep(outcome)
        stuck = self.is_stuck(outcome.obs) & ~(outcome.terminated | outcome.truncated)
        return super().timestep(with_logs(outcome, faults={NOTHING_ALLOWED: stuck}))
