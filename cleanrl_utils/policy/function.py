"""A trained agent as a plain function."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.masks import NOTHING_ALLOWED
from cleanrl_utils.harness.pictures import parts_of
from cleanrl_utils.harness.simulators.python.checks import allowed_values, array_type
from cleanrl_utils.harness.simulators.python.masks import MASK
from cleanrl_utils.policy.loading import LoadedAgent, load_agent, sample_observations


class TrainedPolicy:
    """`policy(obs)` gives the environment's action for one observation, or its actions for a batch."""

    def __init__(self, agent: LoadedAgent, seed: int) -> None:
        self.agent = agent
        self.state = jax.device_put(agent.state)
        self.key = jax.random.key(seed)
        self.recurrent_state: Any = None
        self.compiled = jax.jit(self.decide)
        envs = agent.envs_showing(sample_observations(agent.spaces.observation, 1))
        self.is_stuck = jax.jit(envs.is_stuck) if hasattr(envs, "is_stuck") else None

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
            obs = {"observation": obs, MASK: mask_flags(mask, *space[MASK].shape)}
        obs = as_arrays(space, obs, "the observation")
        batches = {x.shape[: x.ndim - len(part.shape)] for part, x in parts_of(space, obs)}
        require(len(batches) == 1, f"the observation's parts come in different numbers: {sorted(batches)}")
        (batch,) = batches
        obs = obs if batch else jax.tree.map(lambda x: x[None], obs)
        # A batch may hold final observations, in which nothing need be allowed.
        require(batch or not self.is_stuck or not self.is_stuck(obs), f"{NOTHING_ALLOWED} in this observation")
        action, self.recurrent_state, self.key = self.compiled(
            self.state, obs, self.key, self.recurrent_state_for(*batch)
        )
        action = np.array(action, self.agent.spaces.action.dtype)
        return action if batch else action[0]

    def recurrent_state_for(self, copies: int = 1) -> Any:
        if not self.agent.evaluator.blank_memory:
            return None
        if self.recurrent_state is None:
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


def mask_flags(mask: Any, count: int) -> np.ndarray:
    """One mask or a batch of them, in any form that an environment may give, as rows of `count` flags."""
    if isinstance(mask, tuple):  # part by part
        flags = np.hstack(mask)
    else:
        flags = np.hstack([np.ravel(part) for part in mask])
        is_batch = np.size(mask[0]) == count and np.ndim(mask[0]) > 0
        flags = flags.reshape(len(mask), -1) if is_batch else flags
    return flags != 0


def as_arrays(space: Any, obs: Any, name: str) -> Any:
    """The parts of `obs` that `space` has, each with at most one axis more than its own."""
    if isinstance(space, gym.spaces.Dict):
        missing = [key for key in space if not isinstance(obs, dict) or key not in obs]
        require(not missing, f"{name} must be a dictionary that has {missing}")
        return {key: as_arrays(part, obs[key], f"{name}'s part {key!r}") for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        parts = [x for x in obs if np.asarray(x).dtype.kind != "U"] if isinstance(obs, tuple | list) else []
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


def load_policy(
    run_dir: str | os.PathLike,
    checkpoint: str | int = "latest",
    greedy: bool = False,
    seed: int = 0,
    script: str | os.PathLike | None = None,
) -> TrainedPolicy:
    """The agent of a run folder. This executes the folder's `script.py`, so use it only on folders that you trust.

    `checkpoint` is "latest", "best" or a step. The agent acts as in an evaluation, and samples its actions,
    seeded by `seed`. With `greedy` it takes the most probable or highest-valued one.
    `script` names another file to build it by.
    """
    return TrainedPolicy(load_agent(Path(run_dir), checkpoint, greedy, Path(script) if script else None), seed)
