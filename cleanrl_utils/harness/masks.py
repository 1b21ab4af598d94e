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
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.simulators.actions import ActionLayout
from cleanrl_utils.harness.simulators.python.masks import (
    MASK,
    NOT_FLAGS,
    MaskInObservation,
    check_mask_size,
    mask_key,
    mask_names,
    mask_parts,
)

NOTHING_ALLOWED = "the action mask allows nothing, in all or in one part of the action,"
MASKED_IN_GYMNASIUM = ("Taxi",)  # the tasks whose versions in EnvPool lack their masks


class MaskedEnvs(VectorEnvs):
    """Wherever the environment gives its mask, here it is a part of the observation.

    With `any_task`, the actions may have continuous parts, and EnvPool is the default wherever no mask is lost by it.
    """

    def __init__(self, args: TaskArgs, seeds: list[int], any_task: bool = False) -> None:
        prefer_gymnasium = not any_task or args.env_id.startswith(MASKED_IN_GYMNASIUM)
        super().__init__(open_simulator(args, seeds, MaskInObservation, prefer_gymnasium))
        self.layout = ActionLayout(self.action_space)
        message = f"the actions are {self.action_space}, and not Discrete, MultiDiscrete or MultiBinary"
        require(any_task or not len(self.layout.low), f"{message}: use ppo_general.py")
        self.choices = self.layout.choices
        self.mask_key = mask_key(self.observation_space) if self.choices else None
        source = self.simulator.mask_source or f"obs[{self.mask_key!r}]"
        none = f"No action mask was found in obs[{MASK!r}], info[{MASK!r}] or action_masks(), so all is allowed."
        self.remarks = [f"The action masks come from {source}." if self.mask_key else none] if self.choices else []
        if self.mask_key and self.backend != "none":  # as it is where a trained agent is loaded
            for fault, where in self.mask_faults(self.first_obs).items():
                require(not where.any(), f"{fault} in the first observation")

    def without_mask(self, obs: Any) -> tuple[gym.Space, Any]:
        """The space and the observations. A mask that is all there is to see stays."""
        space = self.observation_space
        if not self.mask_key or len(space) == 1:
            return space, obs
        return gym.spaces.Dict([(name, part) for name, part in space.items() if name != self.mask_key]), obs

    def mask_row(self, obs: Any) -> Array:
        """[envs, the choices of all parts], as the environment gives it."""
        if self.simulator.mask_source:  # It has been put into one row already.
            return jnp.asarray(obs[self.mask_key])
        spaces = mask_parts(self.action_space, self.observation_space[self.mask_key])
        masks = mask_parts(self.action_space, obs[self.mask_key])
        arrays = [x for space, mask in zip(spaces, masks, strict=True) for _, x in parts_of(space, mask)]
        row = jnp.hstack([jnp.reshape(x, (len(x), -1)) for x in arrays])
        check_mask_size(row.shape[1], self.choices)
        return row

    def allowed(self, obs: Any) -> Array:
        """[envs, parts, choices]. A part that has fewer choices than another is filled up with false."""
        exists = np.arange(max(self.choices)) < np.array(self.choices)[:, None]
        copies = len(jax.tree.leaves(obs)[0])
        if not self.mask_key:
            return jnp.broadcast_to(exists, (copies, *exists.shape))
        flags = self.mask_row(obs) != 0
        if exists.all():
            return flags.reshape(copies, *exists.shape)
        return flags[:, exists.cumsum().reshape(exists.shape) - 1] & exists

    def mask_faults(self, obs: Any) -> dict[str, Array]:
        """A message -> the copies in which it holds."""
        if not self.mask_key:
            return {}
        row = self.mask_row(obs)
        return {
            NOT_FLAGS: ((row != 0) & (row != 1)).any(axis=1),
            NOTHING_ALLOWED: ~self.allowed(obs).any(axis=2).all(axis=1),
        }

    def from_parts(self, action: Array) -> Any:
        """Discrete actions [envs, parts] from 0, as the environment takes them."""
        return self.layout.join(action, None)

    def timestep(self, outcome: Outcome) -> Timestep:
        if not self.mask_key:
            is_overlooked = self.choices and MASK in outcome.info
            require(not is_overlooked, f"a reset gives no info[{MASK!r}] here: put the mask in the observation")
            return super().timestep(outcome)
        goes_on = ~(outcome.terminated | outcome.truncated)
        faults = {fault: where & goes_on for fault, where in self.mask_faults(outcome.obs).items()}
        return super().timestep(with_logs(outcome, faults=faults))


def warn_of_unused_mask(envs: VectorEnvs) -> None:
    if isinstance(envs, MaskedEnvs) or isinstance(envs.action_space, gym.spaces.Box):
        return
    in_observation = [f"obs[{name!r}]" for name in mask_names(envs.observation_space)]
    if place := envs.simulator.offered_mask or " and ".join(in_observation):
        say(f"warning: this script does not heed the action mask in {place}. ppo_general.py and ppo_masked.py do.")
