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


class ActionMask:
    """Reads the masks in a batch of one agent's observations. `is_one_row` says that an adapter has put them there."""

    def __init__(self, observation_space: Any, action_space: gym.Space, is_one_row: bool) -> None:
        self.observation_space = observation_space
        self.layout = ActionLayout(action_space)
        self.is_one_row = is_one_row
        self.key = mask_key(observation_space) if self.layout.choices else None

    @property
    def seen_space(self) -> gym.Space:
        """The observation less its mask. A mask that is all there is to see stays."""
        space = self.observation_space
        if not self.key or len(space) == 1:
            return space
        return gym.spaces.Dict([(name, part) for name, part in space.items() if name != self.key])

    def row(self, obs: Any) -> Array:
        """[envs, the choices of all parts], as the environment gives it."""
        if self.is_one_row:
            row = jnp.asarray(obs[self.key])
        else:
            spaces = mask_parts(self.layout.space, self.observation_space[self.key])
            masks = mask_parts(self.layout.space, obs[self.key])
            arrays = [x for space, mask in zip(spaces, masks, strict=True) for _, x in parts_of(space, mask)]
            row = jnp.hstack([jnp.reshape(x, (len(x), -1)) for x in arrays])
        check_mask_size(row.shape[1], self.layout.choices)
        return row

    def allowed(self, obs: Any) -> Array:
        """[envs, parts, choices]. A part that has fewer choices than another is filled up with false."""
        choices = np.array(self.layout.choices, int)
        exists = np.arange(choices.max(initial=0)) < choices[:, None]
        copies = len(jax.tree.leaves(obs)[0])
        if not self.key:
            return jnp.broadcast_to(exists, (copies, *exists.shape))
        flags = self.row(obs) != 0
        if exists.all():
            return flags.reshape(copies, *exists.shape)
        return flags[:, exists.cumsum().reshape(exists.shape) - 1] & exists

    def faults(self, obs: Any) -> dict[str, Array]:
        """A message -> the copies in which it holds."""
        if not self.key:
            return {}
        row = self.row(obs)
        return {
            NOT_FLAGS: ((row != 0) & (row != 1)).any(axis=1),
            NOTHING_ALLOWED: ~self.allowed(obs).any(axis=2).all(axis=1),
        }


class MaskedEnvs(VectorEnvs):
    """Wherever the environment gives its mask, here it is a part of the observation.

    With `any_task`, the actions may have continuous parts, and EnvPool is the default wherever no mask is lost by it.
    """

    def __init__(self, args: TaskArgs, seeds: list[int], any_task: bool = False) -> None:
        prefer_gymnasium = not any_task or args.env_id.startswith(MASKED_IN_GYMNASIUM)
        super().__init__(open_simulator(args, seeds, MaskInObservation, prefer_gymnasium))
        self.mask = ActionMask(self.observation_space, self.action_space, bool(self.simulator.mask_source))
        self.layout = self.mask.layout
        message = f"the actions are {self.action_space}, and not Discrete, MultiDiscrete or MultiBinary"
        require(any_task or not len(self.layout.low), f"{message}: use ppo_general.py")
        self.choices = self.layout.choices
        self.mask_key = self.mask.key
        source = self.simulator.mask_source or f"obs[{self.mask_key!r}]"
        none = f"No action mask was found in obs[{MASK!r}], info[{MASK!r}] or action_masks(), so all is allowed."
        self.remarks = [f"The action masks come from {source}." if self.mask_key else none] if self.choices else []
        if self.mask_key and self.backend != "none":  # as it is where a trained agent is loaded
            for fault, where in self.mask_faults(self.first_obs).items():
                require(not where.any(), f"{fault} in the first observation")

    def without_mask(self, obs: Any) -> tuple[gym.Space, Any]:
        """The space and the observations."""
        return self.mask.seen_space, obs

    def allowed(self, obs: Any) -> Array:
        return self.mask.allowed(obs)

    def mask_faults(self, obs: Any) -> dict[str, Array]:
        return self.mask.faults(obs)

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
