"""The trained agents of a game as one function, from a dictionary of observations to one of actions."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.masks import NOTHING_ALLOWED
from cleanrl_utils.harness.pictures import parts_of
from cleanrl_utils.harness.simulators.games.joint import OBSERVATIONS, STATE, Status
from cleanrl_utils.harness.simulators.games.player import MASK_IN_INFOS
from cleanrl_utils.harness.simulators.python.checks import sample_observations
from cleanrl_utils.harness.simulators.python.masks import MASK, NOT_FLAGS
from cleanrl_utils.policy.loading import LoadedAgent, acts_alike
from cleanrl_utils.policy.one_agent import TrainedPolicy, as_arrays, batch_shape, mask_rows


class GamePolicy(TrainedPolicy):
    """`policy(observations)` gives an action for each agent that has an observation, or a batch of them."""

    def __init__(self, agent: LoadedAgent, seed: int) -> None:
        super().__init__(agent, seed)
        require_decentralised(agent)
        self.spaces = agent.spaces.observation[OBSERVATIONS]
        self.blank = jax.tree.map(lambda x: x[0], sample_observations(agent.spaces.observation, 1))
        envs = agent.envs_showing(sample_observations(agent.spaces.observation, 1))
        self.masks = dict(zip(envs.names, envs.masks, strict=True))
        self.faults = jax.jit(lambda own: {name: mask.faults(own[name]) for name, mask in self.masks.items()})

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        """`mask` is for a game whose masks are not in its observations: its `infos`, or a mask for each agent."""
        source = self.agent.spaces.mask_source
        argument = "infos" if source == MASK_IN_INFOS else source
        require(mask is not None or not source, f"these agents need their masks: call policy(obs, mask={argument})")
        require(mask is None or source, "these agents take no `mask`: any that they learned with is in the observation")
        ids = {str(key): key for key in obs if str(key) in self.masks} if isinstance(obs, Mapping) else {}
        if not ids:
            is_empty = isinstance(obs, Mapping) and not obs
            require(is_empty, f"the observations must be a dictionary by agent, for some of {list(self.masks)}")
            return {}
        given = {name: self.read(key, obs[key], mask) for name, key in ids.items()}
        batch = batch_shape([part for name, own in given.items() for part in parts_of(self.spaces[name], own)])
        rows = given if batch else jax.tree.map(lambda x: x[None], given)
        joint = joint_observation(self.blank, list(self.masks), rows)
        faults = self.faults(joint[OBSERVATIONS])
        for name in given:
            require(not np.any(faults[name].get(NOT_FLAGS, False)), f"for {name}, {NOT_FLAGS}")
            if not batch and np.any(faults[name].get(NOTHING_ALLOWED, False)):  # as in a final observation
                del ids[name]
        actions = self.act(joint, batch)
        return {key: actions[name] for name, key in ids.items()}

    def read(self, key: Any, obs: Any, masks: Any) -> Any:
        """One agent's observation as checked arrays, with its mask."""
        name = str(key)
        space = self.spaces[name]
        if masks is not None and self.masks[name].key:
            require(isinstance(masks, Mapping) and key in masks, f"`mask` must be a dictionary that has {key!r}")
            (count,) = space[MASK].shape
            is_info = self.agent.spaces.mask_source == MASK_IN_INFOS and isinstance(masks[key], Mapping)
            own = masks[key].get(MASK, np.ones(count)) if is_info else masks[key]
            obs = {"observation": obs, MASK: mask_rows(self.agent.spaces.action[name], own, count)}
        return as_arrays(space, obs, f"the observation of {name}")


def joint_observation(blank: dict[str, Any], names: list[str], rows: dict[str, Any]) -> dict[str, Any]:
    """A batch in which the agents that have `rows` are acting. All else is as in the one observation `blank`."""
    count = len(jax.tree.leaves(rows)[0])
    status = Status.at_reset(np.array([name in rows for name in names]))
    joint = jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), blank | status._asdict())
    return joint | {OBSERVATIONS: joint[OBSERVATIONS] | rows}


def require_decentralised(agent: LoadedAgent) -> None:
    """An edited actor may read the global state, which this function is not given."""
    if STATE not in agent.spaces.observation.keys():
        return
    joint = sample_observations(agent.spaces.observation, 16)
    other_state = jax.tree.map(lambda x: x * np.nan if x.dtype.kind == "f" else x[::-1], joint[STATE])
    is_same = acts_alike(agent, joint, joint | {STATE: other_state})
    require(is_same, "these actors read the game's global state, so they cannot act on observations alone")


def with_all_acting(agent: LoadedAgent) -> LoadedAgent:
    """The agents as a function of all their observations, and of nothing else."""
    require_decentralised(agent)
    whole = agent.spaces.observation
    blank = jax.tree.map(lambda x: x[0], sample_observations(whole, 1))
    names = list(agent.spaces.action.keys())

    def envs_showing(obs: Any) -> Any:
        return agent.envs_showing(joint_observation(blank, names, obs))

    return agent._replace(spaces=agent.spaces._replace(observation=whole[OBSERVATIONS]), envs_showing=envs_showing)
