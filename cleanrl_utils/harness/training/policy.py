"""A run's trained agents as a plain function."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from cleanrl_utils.harness.simulators.jax_env import plain_observation
from cleanrl_utils.harness.simulators.joint import MASK_IN_INFOS, OBSERVATIONS, STATE, Status
from cleanrl_utils.harness.simulators.masks import MASK, NOT_FLAGS, NOTHING_ALLOWED, mask_arrays
from cleanrl_utils.harness.simulators.simulator import count_rows
from cleanrl_utils.harness.simulators.spaces import (
    BadValue,
    checked,
    keyed_parts,
    map_parts,
    parts_of,
    sample_observations,
    unstack_actions,
)
from cleanrl_utils.harness.system.console import say
from cleanrl_utils.harness.system.errors import UserError, refusing, require
from cleanrl_utils.harness.training.loading import LoadedAgent, load_agent

ACTING = "(acting)"  # beside the agents' observations, which of them act. Without it, all do.


def load_policy(
    run_dir: str | os.PathLike,
    checkpoint: str | int = "latest",
    greedy: bool = False,
    seed: int = 0,
    script: str | os.PathLike | None = None,
) -> "TrainedPolicy":
    """The agent of a run folder. This executes the folder's `script.py`, so use it only on folders that you trust.

    `checkpoint` is "latest", "best" or a step. The agent acts as in an evaluation, and samples its actions,
    seeded by `seed`. With `greedy` it takes the most probable or highest-valued one.
    `script` names another file to build it by.
    """
    agent = load_agent(Path(run_dir), checkpoint, greedy, Path(script) if script else None)
    if agent.env_wrappers:
        say(agent.wrapper_note)
    return GamePolicy(agent, seed) if is_game(agent) else TrainedPolicy(agent, seed)


def is_game(agent: LoadedAgent) -> bool:
    return {OBSERVATIONS, *Status._fields} <= set(keyed_parts(agent.spaces.observation) or ())


def decentralised(agent: LoadedAgent) -> LoadedAgent:
    """A game's agents as a function of all their observations, and of nothing else."""
    require(
        not agent.reads(STATE), "these actors read the game's global state, so they cannot act on observations alone"
    )
    status = Status.at_reset(np.ones(len(agent.spaces.action), bool))._asdict()

    def place(obs: dict[str, Any]) -> dict[str, Any]:
        own = {name: obs[name] for name in agent.spaces.action}
        rows = jax.tree.map(lambda x: np.tile(x, (count_rows(own), 1)), status)
        return rows | {OBSERVATIONS: own, "acting": obs.get(ACTING, rows["acting"])}

    return agent.taking(agent.spaces.observation[OBSERVATIONS], place)


class TrainedPolicy:
    """`policy(obs)` gives the environment's action for one observation, or its actions for a batch."""

    def __init__(self, agent: LoadedAgent, seed: int) -> None:
        self.agent = agent
        self.state = jax.device_put(agent.state)
        self.key = jax.random.key(seed)
        self.memory: Any = None
        self.compiled = jax.jit(self.decide)
        self.masks: Any = getattr(agent.example_envs(), "masks", None)
        self.env_wrappers = agent.env_wrappers  # which must come between the task and this policy

    def decide(self, state: Any, obs: Any, key: Any, memory: Any) -> tuple[Any, ...]:
        key, own_key = jax.random.split(key)
        return *self.agent.decide(state, obs, own_key, memory), key, self.faults(obs)

    def faults(self, obs: Any) -> Any:
        return self.masks.faults(obs) if self.masks else {}

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        """`mask` is for an agent whose masks came from `info` or `action_masks()`."""
        spaces = self.agent.spaces
        self.check_mask(mask)
        action, faults, is_batch = self.act(spaces.observation, with_mask(spaces.observation, spaces.action, obs, mask))
        # A batch may have final observations.
        require(has_choice(faults) or is_batch, f"{NOTHING_ALLOWED} in this observation")
        return action

    def check_mask(self, mask: Any) -> None:
        source = self.agent.spaces.mask_source.replace(MASK_IN_INFOS, "infos")
        require(mask is not None or not source, f"this agent needs its mask: call policy(obs, mask={source})")
        require(mask is None or source, "this agent takes no `mask`: any that it learned with is in the observation")

    def act(self, space: gym.Space, obs: Any) -> tuple[Any, Any, bool]:
        """The action, the faults of any masks, and whether `obs` is a batch."""
        try:
            obs = map_parts(as_array, space, plain_observation(obs))
        except BadValue as error:
            raise UserError(
                f"the observation {error}. {self.agent.wrapper_note if self.env_wrappers else ''}"
            ) from None
        batches = {x.shape[: x.ndim - len(part.shape)] for part, x in parts_of(space, obs)}
        require(len(batches) == 1, f"the observation's parts come in different numbers: {sorted(batches)}")
        is_batch = batches != {()}
        obs = obs if is_batch else jax.tree.map(lambda x: x[None], obs)
        memory = self.memory_for(count_rows(obs))
        action, self.memory, self.key, faults = self.compiled(self.state, self.completed(obs), self.key, memory)
        actions = self.agent.spaces.action
        if is_batch:
            return map_parts(lambda part, x: np.array(x, part.dtype), actions, action), faults, True
        return unstack_actions(actions, action)[0], faults, False

    def completed(self, obs: Any) -> Any:
        return obs

    def memory_for(self, copies: int) -> Any:
        if not jax.tree.leaves(self.memory):
            return self.agent.evaluator.blank_memory(copies)
        held = count_rows(self.memory)
        require(held == copies, f"the recurrent state is of {held} environments, not {copies}: call policy.reset()")
        return self.memory

    def reset(self, starting: Any = None) -> None:
        """Call it before an episode's first observation. For a batch, `starting` may mark the rows that are such."""
        if starting is None:
            self.memory = None
            return
        rows = self.marked(starting)
        require(rows.dtype.kind in "biuf", "reset takes true or false for each row, or in a game {agent: True}")
        rows = rows.astype(bool)
        blank, held = self.agent.evaluator.blank_memory(len(rows)), self.memory_for(len(rows))
        self.memory = jax.tree.map(lambda new, old: jnp.where(rows.T, new.T, old.T).T, blank, held)

    def marked(self, starting: Any) -> np.ndarray:
        return np.ravel(starting)


class GamePolicy(TrainedPolicy):
    """`policy(observations)` gives an action for each agent that has an observation, or a batch of them."""

    def __init__(self, agent: LoadedAgent, seed: int) -> None:
        super().__init__(decentralised(agent), seed)
        self.blank = sample_observations(self.agent.spaces.observation, 1)

    def completed(self, obs: Any) -> Any:
        """With any observation for the absent agents, so that one program serves whichever are present."""
        acting = np.array([[name in obs for name in self.agent.spaces.action]])
        return jax.tree.map(lambda x: x.repeat(count_rows(obs), axis=0), self.blank | {ACTING: acting}) | obs

    def marked(self, starting: Any) -> np.ndarray:
        """A dictionary by agent marks those that respawn, as [envs, agents]."""
        if not isinstance(starting, Mapping):
            return np.ravel(starting)
        named = {str(key): x for key, x in starting.items()}
        require(
            named.keys() <= self.masks.keys(), f"reset was given {list(named)}, and the agents are {list(self.masks)}"
        )
        return np.column_stack(np.broadcast_arrays(*(named.get(name, False) for name in self.masks)))

    def faults(self, obs: Any) -> Any:
        return {name: masks.faults(obs[name]) for name, masks in self.masks.items()}

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        """`mask` is for a game whose masks are not in its observations: its `infos`, or a mask for each agent."""
        spaces = self.agent.spaces
        self.check_mask(mask)
        if isinstance(obs, Mapping) and not obs:
            return {}
        ids = {str(key): key for key in obs if str(key) in self.masks} if isinstance(obs, Mapping) else {}
        require(ids, f"the observations must be a dictionary by agent, for some of {list(self.masks)}")
        given = {}
        for name, key in ids.items():
            own = None
            if mask is not None and self.masks[name].key:
                require(isinstance(mask, Mapping) and key in mask, f"`mask` must be a dictionary that has {key!r}")
                is_info = spaces.mask_source == MASK_IN_INFOS and isinstance(mask[key], Mapping)
                own = mask[key].get(MASK, np.ones(spaces.observation[name][MASK].shape)) if is_info else mask[key]
            given[name] = with_mask(spaces.observation[name], spaces.action[name], obs[key], own)
        actions, faults, is_batch = self.act(gym.spaces.Dict({name: spaces.observation[name] for name in ids}), given)
        return {key: actions[name] for name, key in ids.items() if has_choice(faults[name]) or is_batch}


def has_choice(faults: dict[str, Any]) -> bool:
    """Whether the masks allow anything, as in a final observation they need not. Ones that are no flags are refused."""
    require(not np.any(faults.get(NOT_FLAGS)), NOT_FLAGS)
    return not np.any(faults.get(NOTHING_ALLOWED))


def with_mask(space: Any, actions: gym.Space, obs: Any, mask: Any) -> Any:
    """For one mask or a batch of them, in any form that an environment may give."""
    if mask is None:
        return obs
    (count,) = space[MASK].shape
    pieces = [x for one in (mask if isinstance(mask, list) else [mask]) for x in mask_arrays(actions, one)]
    flags = np.concatenate(pieces, axis=None)
    if isinstance(mask, tuple | dict):  # part by part
        flags = flags if flags.size == count else np.hstack([np.reshape(x, (len(x), -1)) for x in pieces])
    elif not np.isscalar(mask[0]) and flags.size == len(mask) * count:
        flags = flags.reshape(len(mask), count)
    return {"observation": obs, MASK: flags}


def as_array(space: Any, value: Any) -> np.ndarray:
    """With at most one axis more than the space."""
    with refusing("the observation is no array of numbers", TypeError, ValueError):
        given = np.asarray(value, float)
    if space.shape not in (given.shape, given.shape[1:]):
        raise BadValue(f"has shape {given.shape}, and the agent takes {space.shape} or a batch of those")
    return checked(space, given[None])[0, ...]
