"""One agent of a PettingZoo game: its spaces, its endings, and its observations with their masks."""

import copy
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.simulators.games.joint import Status
from cleanrl_utils.harness.simulators.python.env import one_number
from cleanrl_utils.harness.simulators.python.hidden import PRIVILEGED, drop_hidden, hidden_parts, seen_space
from cleanrl_utils.harness.simulators.python.masks import (
    MASK,
    check_mask_size,
    count_choices,
    mask_flags,
    mask_key,
    with_mask,
)

MASK_IN_INFOS = f"infos[agent][{MASK!r}]"
PAYS_ABSENT = "this game pays an agent that took no action on that step. Such rewards are left out."


class Player:
    """What one agent sees of a game. While it is absent, a fixed observation stands in for its own."""

    def __init__(self, game: Any, agent: Any, first_obs: Any) -> None:
        self.id = agent
        self.action_space = game.action_space(agent)
        self.choices = count_choices(self.action_space)
        self.given_space = with_undeclared_mask(game.observation_space(agent), first_obs, self.choices)
        self.left_out = hidden_parts(self.given_space, [PRIVILEGED], f"obs[{agent!r}]")
        self.space = seen_space(self.given_space, [PRIVILEGED])
        self.has_own_mask = bool(mask_key(self.space))
        self.takes_mask = False
        self.has_given_mask = False

    def take_masks_from_infos(self) -> None:
        if self.choices:
            require(not self.has_own_mask, f"give all masks in the observations, or all in {MASK_IN_INFOS}")
            self.takes_mask = True
            self.space = with_mask(self.space, self.choices)

    @cached_property
    def stand_in(self) -> Any:
        return any_value(self.space)

    def begin(self, is_acting: bool) -> None:
        self.status = Status(is_acting, reward=0.0, terminated=False, truncated=False, returns=0.0, has_played=False)
        self.last_info: Mapping = {}  # of its last step in this episode

    def follow(
        self, rewards: Mapping, terminations: Mapping, truncations: Mapping, infos: Mapping, is_listed: bool
    ) -> None:
        """Take in a step of the game. `is_listed` says that it is in `agents` after that."""
        if not self.status.acting:
            if rewards.get(self.id):
                warnings.warn(PAYS_ABSENT, stacklevel=1)
            self.status = self.status._replace(acting=is_listed, reward=0.0, terminated=False, truncated=False)
            return
        reward = one_number(f"the reward of {self.id!r}", rewards.get(self.id, "missing"))
        terminated = bool(terminations.get(self.id))
        truncated = bool(truncations.get(self.id)) and not terminated
        if not (is_listed or terminated or truncated):
            raise UserError(f"the agent {self.id} left `agents` with neither a termination nor a truncation")
        self.status = Status(
            acting=not (terminated or truncated),
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            returns=self.status.returns + reward,
            has_played=True,
        )
        self.last_info = infos.get(self.id) or {}

    @property
    def is_shown(self) -> bool:
        """Nothing is learned from what follows a termination."""
        return self.status.acting or self.status.truncated

    def observe(self, observations: Mapping, infos: Mapping) -> Any:
        if not self.is_shown:
            return self.stand_in
        is_acting = self.status.acting
        if self.id not in observations:
            use = "to act on" if is_acting else "to bootstrap from at its time limit"
            raise UserError(f"the game gives no observation for {self.id!r} {use}")
        obs = observations[self.id]
        if isinstance(obs, Mapping) and MASK in obs and self.choices and not self.has_own_mask:
            raise UserError(f"the observation of {self.id!r} now has {MASK!r}: declare that in its observation space")
        obs = drop_hidden(self.given_space, [PRIVILEGED], obs) if self.left_out else obs
        info = infos.get(self.id) or {}
        if self.takes_mask:
            return {"observation": obs, MASK: self.mask(info) if is_acting else np.ones(sum(self.choices), np.int8)}
        if MASK in info and self.choices and not self.has_own_mask:
            raise UserError(f"`step` gives {MASK_IN_INFOS}, and `reset` must too")
        return obs

    def mask(self, info: Mapping) -> np.ndarray:
        if MASK not in info:
            require(not self.has_given_mask, f"{self.id!r} has had a mask in its info, and now has none")
            return np.ones(sum(self.choices), np.int8)
        self.has_given_mask = True
        flags = mask_flags(self.action_space, info[MASK])
        check_mask_size(flags.size, self.choices)
        return flags.astype(np.int8)


def with_undeclared_mask(space: Any, obs: Any, choices: list[int]) -> gym.Space:
    """Many games put a mask beside the observation, and declare the space of the observation alone."""
    if not (isinstance(obs, Mapping) and MASK in obs and choices) or mask_key(space):
        return space
    if isinstance(space, gym.spaces.Dict) and set(space.keys()) <= set(obs):
        return gym.spaces.Dict([*space.items(), (MASK, gym.spaces.MultiBinary(sum(choices)))])
    return with_mask(space, choices)


def any_value(space: gym.Space) -> Any:
    own = copy.deepcopy(space)
    own.seed(0)
    return own.sample()
