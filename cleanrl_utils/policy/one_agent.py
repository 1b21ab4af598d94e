"""One trained agent as a plain function."""

import dataclasses
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.masks import NOTHING_ALLOWED
from cleanrl_utils.harness.pictures import parts_of
from cleanrl_utils.harness.simulators.jax.spaces import plain_observation
from cleanrl_utils.harness.simulators.python.checks import (
    allowed_values,
    array_type,
    sample_observations,
    unstack_actions,
)
from cleanrl_utils.harness.simulators.python.masks import MASK, mask_flags, mask_parts
from cleanrl_utils.policy.loading import LoadedAgent


class TrainedPolicy:
    """`policy(obs)` gives the environment's action for one observation, or its actions for a batch."""

    def __init__(self, agent: LoadedAgent, seed: int) -> None:
        self.agent = agent
        self.state = jax.device_put(agent.state)
        self.key = jax.random.key(seed)
        self.recurrent_state: Any = None
        self.compiled = jax.jit(self.decide)
        envs = agent.envs_showing(sample_observations(agent.spaces.observation, 1))
        self.mask_faults = jax.jit(envs.mask_faults) if getattr(envs, "mask_key", None) else None
        self.env_wrappers = agent.env_wrappers  # which must come between the task and this policy

    def decide(self, state: Any, obs: Any, key: Any, recurrent_state: Any) -> tuple[Any, Any, Any]:
        key, own_key = jax.random.split(key)
        return *self.agent.decide(state, obs, own_key, recurrent_state), key

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        """`mask` is for an agent whose masks came from `info` or `action_masks()`."""
        space = self.agent.spaces.observation
        source = self.agent.spaces.mask_source
        require(mask is not None or not source, f"this agent needs its mask: call policy(obs, mask={source})")
        require(mask is None or source, "this agent takes no `mask`: any that it learned with is in the observation")
        if source:
            obs = {"observation": obs, MASK: mask_rows(self.agent.spaces.action, mask, *space[MASK].shape)}
        try:
            obs = as_arrays(space, obs, "the observation")
        except UserError as error:
            raise UserError(f"{error}. {self.agent.wrapper_note}" if self.env_wrappers else str(error)) from None
        batch = batch_shape(parts_of(space, obs))
        obs = obs if batch else jax.tree.map(lambda x: x[None], obs)
        for fault, where in (self.mask_faults(obs) if self.mask_faults else {}).items():
            may_hold = batch and fault == NOTHING_ALLOWED  # A batch may have final observations.
            require(may_hold or not where.any(), f"{fault} in this observation")
        return self.act(obs, batch)

    def act(self, obs: Any, batch: tuple[int, ...]) -> Any:
        """On checked observations. If `batch` is empty, they have one row, and the action has no axis for it."""
        action, self.recurrent_state, self.key = self.compiled(
            self.state, obs, self.key, self.recurrent_state_for(*batch)
        )
        actions = self.agent.spaces.action
        return with_own_types(actions, action) if batch else unstack_actions(actions, action)[0]

    def recurrent_state_for(self, copies: int = 1) -> Any:
        if not self.agent.evaluator.blank_memory:
            return None
        if not jax.tree.leaves(self.recurrent_state):
            return self.agent.evaluator.blank_memory(copies)
        rows_held = len(jax.tree.leaves(self.recurrent_state)[0])
        require(
            rows_held == copies,
            f"the recurrent state is of {rows_held} environments, not {copies}: call policy.reset()",
        )
        return self.recurrent_state

    def reset(self, starting: Any = None) -> None:
        """Call it before an episode's first observation. For a batch, `starting` may mark the rows that are such."""
        blank_memory = self.agent.evaluator.blank_memory
        if starting is None or self.recurrent_state is None or blank_memory is None:
            self.recurrent_state = None
            return
        rows = np.asarray(starting, bool).reshape(-1)
        self.recurrent_state_for(len(rows))
        blank = blank_memory(len(rows))
        self.recurrent_state = jax.tree.map(
            lambda new, old: jnp.where(rows, new.T, old.T).T, blank, self.recurrent_state
        )


def batch_shape(parts: list[tuple[Any, np.ndarray]]) -> tuple[int, ...]:
    """From each part's space and array. It is empty for one observation."""
    batches = {x.shape[: x.ndim - len(space.shape)] for space, x in parts}
    require(len(batches) == 1, f"the observation's parts come in different numbers: {sorted(batches)}")
    return batches.pop()


def mask_rows(actions: gym.Space, mask: Any, count: int) -> np.ndarray:
    """One mask or a batch of them, in any form that an environment may give, as rows of `count` flags."""
    flags = np.hstack([mask_flags(actions, x) for x in (mask if isinstance(mask, list) else [mask])])
    if isinstance(mask, tuple | dict):  # part by part
        pieces = jax.tree.leaves(mask_parts(actions, mask))
        return flags if flags.size == count else np.hstack([np.reshape(x, (len(x), -1)) for x in pieces])
    is_batch = not np.isscalar(mask[0]) and flags.size == len(mask) * count
    return flags.reshape(len(mask), count) if is_batch else flags


def with_own_types(space: Any, actions: Any) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {name: with_own_types(part, actions[name]) for name, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(with_own_types, space, actions))
    return np.array(actions, space.dtype)


def is_text(part: Any) -> bool:
    """One text, or a batch of them."""
    return all(np.asarray(x).dtype.kind == "U" for x in jax.tree.leaves(part))


def as_arrays(space: Any, obs: Any, name: str) -> Any:
    """The parts of `obs` that `space` has, each with at most one axis more than its own."""
    if isinstance(space, gym.spaces.Dict):
        obs = plain_observation(obs) if dataclasses.is_dataclass(obs) else obs
        missing = [key for key in space if not isinstance(obs, dict) or key not in obs]
        require(not missing, f"{name} must be a dictionary that has {missing}")
        return {key: as_arrays(part, obs[key], f"{name}'s part {key!r}") for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        parts = [x for x in obs if not is_text(x)] if isinstance(obs, tuple | list) else []
        require(len(parts) == len(space), f"{name} must be a tuple of {len(space)} parts")
        return tuple(as_arrays(part, x, name) for part, x in zip(space, parts, strict=True))
    try:
        given = np.asarray(obs, float)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} is no array of numbers: {error}") from error
    fits = space.shape in (given.shape, given.shape[1:])
    require(fits, f"{name} has shape {given.shape}, and the agent takes {space.shape} or a batch of those")
    with np.errstate(invalid="ignore"):
        array = given.astype(array_type(space))
    require(allowed_values(space, given, array).all(), f"{name} has values that are not finite, or not of {space}")
    return array
