"""One copy of a PettingZoo parallel environment, as a Gymnasium environment of joint observations and actions."""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.simulators.joint import (
    MASK_IN_INFOS,
    OBSERVATIONS,
    ONE_AGENT,
    STATE,
    TURN_BASED,
    Status,
    joint_space,
    named_by_team,
)
from cleanrl_utils.harness.simulators.masks import MASK
from cleanrl_utils.harness.simulators.player import Player
from cleanrl_utils.harness.simulators.python_env import one_number, seed_spaces, wrap
from cleanrl_utils.harness.simulators.spaces import any_value, ordered
from cleanrl_utils.harness.simulators.task import Task, call_maker
from cleanrl_utils.harness.system.errors import UserError, refusing, require

RESET_API = "`reset` must return a dictionary of observations and one of infos, each by agent"
STEP_API = "`step` must return five dictionaries by agent: observations, rewards, terminations, truncations and infos"


def check_api(name: str, game: Any) -> None:
    require(not hasattr(type(game), "agent_iter"), f"{name} {TURN_BASED}")
    require(not hasattr(game, "step_env"), f"{name} is written in JAX: pass --env-backend jax")
    kind = ONE_AGENT if isinstance(game, gym.Env) else f"is no PettingZoo parallel environment, but {game!r}"
    require(callable(getattr(game, "action_space", None)), f"{name} {kind}")


class JointEnv(gym.Env):
    """The first reset settles its spaces, since only that shows whether the game has masks and a global state."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.game = call_maker(task.env_id, task.options)
        check_api(task.env_id, self.game)
        for wrapper in task.wrappers:
            self.game = wrap(self.game, wrapper)
            check_api(f"what {wrapper} returns", self.game)
        self.players: dict[str, Player] = {}

    def settle_spaces(self, observations: Mapping, infos: Mapping) -> None:
        game = self.game
        self.possible_agents = list(getattr(game, "possible_agents", game.agents))
        agents = named_by_team(self.possible_agents)
        example = observations.get(game.agents[0])  # for those who join late
        self.players = {name: Player(game, x, observations.get(x, example)) for name, x in agents.items()}
        masks_in_infos = any(x.lacks_mask and MASK in (infos.get(x.id) or {}) for x in self.players.values())
        self.mask_source = MASK_IN_INFOS if masks_in_infos else ""
        self.left_out = []
        for player in self.players.values():
            player.settle(masks_in_infos)
            self.left_out += player.left_out
        self.state_space = space_of_state(game) if self.task.with_state else None
        self.observation_space = joint_space({name: x.space for name, x in self.players.items()}, self.state_space)
        self.action_space = ordered({name: x.action_space for name, x in self.players.items()})
        self.final_state = None if self.state_space is None else any_value(copy.deepcopy(self.state_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None:  # Many games make a new generator in every reset, which without a seed is unrepeatable.
            seed = int(self.np_random.integers(2**31))
        else:
            agents = getattr(self.game, "possible_agents", [])
            kinds = self.game.observation_space, self.game.action_space
            seed_spaces([space_of(agent) for agent in agents for space_of in kinds], seed, purpose=2)
        observations, infos = dictionaries(self.game.reset(seed=seed), 2, RESET_API)
        require(len(getattr(self.game, "agents", ())), "`reset` must list the agents that act first in `self.agents`")
        if not self.players:
            self.settle_spaces(observations, infos)
        listed = self.listed()
        for player in self.players.values():
            player.begin(is_acting=player.id in listed)
        return self.observe(observations, infos), {}

    def step(self, action: dict[str, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        players = self.players.values()
        earlier_mean = self.mean_return()
        sent = {player.id: action[name] for name, player in self.players.items() if player.status.acting}
        observations, rewards, terminations, truncations, infos = dictionaries(self.game.step(sent), 5, STEP_API)
        listed = self.listed()
        for player in players:
            player.follow(rewards, terminations, truncations, infos, is_listed=player.id in listed)
        is_over = not any(player.status.acting for player in players)
        for player in players:
            if player.id in listed and not (player.status.acting or is_over):
                raise UserError(f"the agent {player.id} has ended while others play on, and must then leave `agents`")
        is_cut = is_over and any(player.status.truncated for player in players)
        gain = self.mean_return() - earlier_mean
        return self.observe(observations, infos), gain, is_over and not is_cut, is_cut, self.mean_info()

    def listed(self) -> set[Any]:
        """The game's `agents`."""
        if unknown := [agent for agent in self.game.agents if str(agent) not in self.players]:
            raise UserError(f"{unknown} joined the game: list every agent in `possible_agents` from the start")
        return set(self.game.agents)

    def mean_return(self) -> float:
        returns = [player.status.returns for player in self.players.values() if player.status.has_played]
        return sum(returns) / max(len(returns), 1)

    def observe(self, observations: Mapping, infos: Mapping) -> dict[str, Any]:
        own = {name: player.observe(observations, infos) for name, player in self.players.items()}
        state = {} if self.state_space is None else {STATE: self.state()}
        status = Status(*zip(*(player.status for player in self.players.values()), strict=True))
        if not math.isfinite(sum(status.returns)):  # The joint reward is not finite either, and stops this seed alone.
            status = Status.at_reset(status.acting)
        return {OBSERVATIONS: own} | state | status._asdict()

    def state(self) -> Any:
        """The state to bootstrap from has the agents that were just truncated, so they are listed while it is read."""
        shown = {player.id for player in self.players.values() if player.is_shown}
        if not shown:
            return self.final_state
        bare = getattr(self.game, "unwrapped", self.game)
        if shown == set(self.game.agents) or "agents" not in vars(bare):
            return self.game.state()
        listed, bare.agents = bare.agents, [agent for agent in self.possible_agents if agent in shown]
        try:
            with refusing("`state()` must describe an agent at its time limit, and cannot find it", LookupError):
                return self.game.state()
        finally:
            bare.agents = listed

    def mean_info(self) -> dict[str, float]:
        """Over the agents that gave the key on their last step."""
        means = {}
        for key in self.task.info_keys:
            if given := [player.last_info[key] for player in self.players.values() if key in player.last_info]:
                means[key] = float(np.mean([one_number(f"info[{key!r}]", x) for x in given]))
        return means

    def close(self) -> None:
        self.game.close()

    def owner_of(self, name: str) -> Any:
        """The outermost of the game's wrappers that has this attribute of its own, or else the bare game."""
        layer = self.game
        while name not in dir(layer) and (inner := vars(layer).get("env", vars(layer).get("aec_env"))) is not None:
            layer = inner
        return layer

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.owner_of(name), name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.owner_of(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self.owner_of(name), name, value)
        return True


def dictionaries(answer: Any, count: int, message: str) -> Any:
    require(isinstance(answer, tuple) and len(answer) == count and all(isinstance(x, Mapping) for x in answer), message)
    return answer


def space_of_state(game: Any) -> gym.Space | None:
    state = None
    try:
        with suppress(NotImplementedError):
            state = game.state() if callable(getattr(game, "state", None)) else None
    except AttributeError as error:  # PettingZoo's base class reads `metadata` to say that it has no state.
        if error.name != "metadata":
            raise
    if state is None:
        return None
    if isinstance(declared := getattr(game, "state_space", None), gym.Space):
        return declared
    require(np.asarray(state).dtype.kind in "biuf", "`state()` must give an array, unless there is a `state_space`")
    return gym.spaces.Box(-np.inf, np.inf, np.shape(state))
