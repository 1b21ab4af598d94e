"""One agent of a PettingZoo game: its spaces, its endings, and its observations with their masks."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.simulators.joint import MASK_IN_INFOS, Status
from cleanrl_utils.harness.simulators.masks import MASK, mask_key, mask_row, with_mask
from cleanrl_utils.harness.simulators.python_env import one_number
from cleanrl_utils.harness.simulators.spaces import (
    PRIVILEGED,
    any_value,
    choices_of,
    drop_hidden,
    hidden_parts,
    seen_space,
)
from cleanrl_utils.harness.system.errors import UserError, require

PAYS_ABSENT = "this game pays an agent that took no action on that step. Such rewards are left out."


class Player:
    """What one agent sees of a game. While it is absent, a fixed observation stands in for its own."""

    def __init__(self, game: Any, agent: Any, first_obs: Any) -> None:
        self.id = agent
        self.action_space = game.action_space(agent)
        self.choices = choices_of(self.action_space)
        self.given_space = with_undeclared_mask(game.observation_space(agent), first_obs, self.choices)
        self.left_out = hidden_parts(self.given_space, name=f"obs[{agent!r}]")
        self.space = seen_space(self.given_space)
        self.lacks_mask = self.choices and not mask_key(self.space)
        self.has_given_mask = False

    def settle(self, masks_in_infos: bool) -> None:
        self.takes_mask = masks_in_infos and self.choices
        if self.takes_mask:
            require(self.lacks_mask, f"give all masks in the observations, or all in {MASK_IN_INFOS}")
            self.space = with_mask(self.space, self.choices)
        self.stand_in = any_value(copy.deepcopy(self.space))

    def begin(self, is_acting: bool) -> None:
        self.status = Status(is_acting)
        self.last_info: Mapping = {}  # of its last step in this episode

    def follow(
        self, rewards: Mapping, terminations: Mapping, truncations: Mapping, infos: Mapping, is_listed: bool
    ) -> None:
        """Take in a step of the game. `is_listed` says that it is in `agents` after that."""
        if not self.status.acting:
            if rewards.get(self.id):
                warnings.warn(PAYS_ABSENT, stacklevel=1)
            self.status = Status(is_listed, returns=self.status.returns, has_played=self.status.has_played)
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
        if self.id not in observations:
            use = "to act on" if self.status.acting else "to bootstrap from at its time limit"
            raise UserError(f"the game gives no observation for {self.id!r} {use}")
        obs = observations[self.id]
        if self.lacks_mask and isinstance(obs, Mapping) and MASK in obs:
            raise UserError(f"the observation of {self.id!r} now has {MASK!r}: declare that in its observation space")
        obs = drop_hidden(self.given_space, [PRIVILEGED], obs) if self.left_out else obs
        info = infos.get(self.id) or {}
        if not self.takes_mask:
            if self.lacks_mask and MASK in info:
                raise UserError(f"`step` gives {MASK_IN_INFOS}, and `reset` must too")
            return obs
        mask = np.ones(sum(self.choices))
        if self.status.acting:
            require(
                MASK in info or not self.has_given_mask, f"{self.id!r} has had a mask in its info, and now has none"
            )
            self.has_given_mask = MASK in info
            mask = info.get(MASK, mask)
        return {"observation": obs, MASK: mask_row(self.action_space, self.choices, mask)}


def with_undeclared_mask(space: Any, obs: Any, choices: list[int]) -> gym.Space:
    """Many games put a mask beside the observation, and declare the space of the observation alone."""
    if not (isinstance(obs, Mapping) and MASK in obs and choices) or mask_key(space):
        return space
    if isinstance(space, gym.spaces.Dict) and set(space.keys()) <= set(obs):
        return gym.spaces.Dict([*space.items(), (MASK, gym.spaces.MultiBinary(sum(choices)))])
    return with_mask(space, choices)
