"""One copy of a PettingZoo parallel environment, as a Gymnasium environment of joint observations and actions."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.simulators.games.joint import (
    OBSERVATIONS,
    ONE_AGENT,
    STATE,
    TURN_BASED,
    Status,
    by_agent,
    joint_space,
    named_by_team,
)
from cleanrl_utils.harness.simulators.makers import call_maker, find_maker
from cleanrl_utils.harness.simulators.python.env import find_wrapper, one_number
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
RESET_API = "`reset` must return a dictionary of observations and one of infos, each by agent"
STEP_API = "`step` must return five dictionaries by agent: observations, rewards, terminations, truncations and infos"
PAYS_ABSENT = "this game pays an agent that took no action on that step. Such rewards are left out."


def make_game(
    env_id: str, kwargs: dict[str, Any], wrappers: Sequence[str], with_state: bool, info_keys: Sequence[str]
) -> gym.Env:
    is_registered = not find_maker(env_id) and env_id.partition(":")[2] in gym.registry
    require(not is_registered, f"{env_id} {ONE_AGENT}")
    game = call_maker(env_id, kwargs)
    check_api(env_id, game)
    for wrapper in wrappers:
        game = find_wrapper(wrapper)(game)
        check_api(f"what {wrapper} returns", game)
    return JointEnv(game, with_state, info_keys)


def check_api(name: str, game: Any) -> None:
    require(not hasattr(type(game), "agent_iter"), f"{name} {TURN_BASED}")
    require(not hasattr(game, "step_env"), f"{name} is written in JAX: pass --env-backend jax")
    has_agents = callable(getattr(game, "action_space", None))
    require(has_agents or not isinstance(game, gym.Env), f"{name} {ONE_AGENT}")
    require(has_agents, f"{name} is no PettingZoo parallel environment, but {game!r}")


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

    def observe(self, observations: Mapping, infos: Mapping, is_acting: bool) -> Any:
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


class JointEnv(gym.Env):
    """The first reset settles its spaces, since only that shows whether the game has masks and a global state."""

    def __init__(self, game: Any, with_state: bool, info_keys: Sequence[str]) -> None:
        self.game = game
        self.with_state = with_state
        self.info_keys = info_keys
        self.players: dict[str, Player] = {}
        self.last_infos: dict[Any, Mapping] = {}  # of each agent that has played in this episode
        self.mask_source = ""
        self.left_out: list[str] = []

    def settle_spaces(self, observations: Mapping, infos: Mapping) -> None:
        game = self.game
        self.possible_agents = list(getattr(game, "possible_agents", game.agents))
        agents = named_by_team(self.possible_agents)
        example = observations.get(game.agents[0])  # for those who join late
        self.players = {name: Player(game, x, observations.get(x, example)) for name, x in agents.items()}
        unmasked = [player for player in self.players.values() if player.choices and not player.has_own_mask]
        if any(MASK in (infos.get(player.id) or {}) for player in unmasked):
            self.mask_source = MASK_IN_INFOS
            for player in self.players.values():
                player.take_masks_from_infos()
        self.left_out = [part for player in self.players.values() for part in player.left_out]
        state_space = space_of_state(game) if self.with_state else None
        self.with_state = state_space is not None
        self.final_state = None if state_space is None else any_value(state_space)
        self.observation_space = joint_space({name: x.space for name, x in self.players.items()}, state_space)
        self.action_space = by_agent({name: x.action_space for name, x in self.players.items()})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None:  # Many games make a new generator in every reset, which without a seed is unrepeatable.
            seed = int(self.np_random.integers(2**31))
        else:
            seed_spaces(self.game, seed)
        observations, infos = dictionaries(self.game.reset(seed=seed), 2, RESET_API)
        require(len(getattr(self.game, "agents", ())), "`reset` must list the agents that act first in `self.agents`")
        if not self.players:
            self.settle_spaces(observations, infos)
        self.last_infos = {}
        self.status = Status.at_reset(self.listed())
        return self.observe(observations, infos), {}

    def step(self, action: dict[str, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before = self.status
        acted = {player.id: action[name] for i, (name, player) in enumerate(self.players.items()) if before.acting[i]}
        observations, rewards, terminations, truncations, infos = dictionaries(self.game.step(dict(acted)), 5, STEP_API)
        terminated = self.flags(terminations) & before.acting
        truncated = self.flags(truncations) & before.acting & ~terminated
        reward = self.rewards(rewards, acted)
        self.status = Status(
            acting=self.acting_next(before.acting, terminated | truncated),
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            returns=before.returns + reward,
            has_played=before.has_played | before.acting,
        )
        self.last_infos |= {agent: infos.get(agent) or {} for agent in acted}
        is_over = not self.status.acting.any()
        is_cut = is_over and bool(truncated.any())
        gain = mean_return(self.status) - mean_return(before)
        return self.observe(observations, infos), gain, is_over and not is_cut, is_cut, self.mean_info()

    def flags(self, given: Mapping) -> np.ndarray:
        return np.array([bool(given.get(player.id, False)) for player in self.players.values()])

    def rewards(self, given: Mapping, acted: Mapping) -> np.ndarray:
        reward = np.zeros(len(self.players))
        for i, player in enumerate(self.players.values()):
            if player.id in acted:
                reward[i] = one_number(f"the reward of {player.id!r}", given.get(player.id, "missing"))
            elif given.get(player.id):
                warnings.warn(PAYS_ABSENT, stacklevel=1)
        return reward

    def listed(self) -> np.ndarray:
        """The agents in the game's `agents`."""
        agents = set(self.game.agents)
        listed = np.array([player.id in agents for player in self.players.values()])
        if listed.sum() < len(agents):
            unknown = [agent for agent in agents if str(agent) not in self.players]
            raise UserError(f"{unknown} joined the game: list every agent in `possible_agents` from the start")
        return listed

    def acting_next(self, acted: np.ndarray, ended: np.ndarray) -> np.ndarray:
        listed = self.listed()
        acting = listed & ~ended
        for fault, where in [
            ("left `agents` with neither a termination nor a truncation", acted & ~listed & ~ended),
            ("has ended while others play on, and must then leave `agents`", listed & ended & acting.any()),
        ]:
            if where.any():
                raise UserError(f"the agent {list(self.players)[where.argmax()]} {fault}")
        return acting

    def observe(self, observations: Mapping, infos: Mapping) -> dict[str, Any]:
        status = self.status
        is_shown = status.acting | status.truncated  # Nothing is learned from what follows a termination.
        own = {
            name: player.observe(observations, infos, status.acting[i]) if is_shown[i] else player.stand_in
            for i, (name, player) in enumerate(self.players.items())
        }
        state = {STATE: self.state(is_shown)} if self.with_state else {}
        if not np.isfinite(status.returns).all():  # The joint reward is not finite either, and stops this seed alone.
            status = Status.at_reset(status.acting)
        return {OBSERVATIONS: own} | state | status._asdict()

    def state(self, is_shown: np.ndarray) -> Any:
        """The state to bootstrap from has the agents that were just truncated, so they are listed while it is read."""
        if not self.status.truncated.any():
            return self.game.state() if is_shown.any() else self.final_state
        bare = getattr(self.game, "unwrapped", self.game)
        if "agents" not in vars(bare):
            return self.game.state()
        shown = {player.id for i, player in enumerate(self.players.values()) if is_shown[i]}
        listed, bare.agents = bare.agents, [agent for agent in self.possible_agents if agent in shown]
        try:
            return self.game.state()
        except LookupError as error:
            raise UserError(f"`state()` must describe an agent at its time limit, and raises {error!r}") from error
        finally:
            bare.agents = listed

    def mean_info(self) -> dict[str, float]:
        """Over the agents that gave the key on their last step."""
        means = {}
        for key in self.info_keys:
            if given := [one_number(f"info[{key!r}]", info[key]) for info in self.last_infos.values() if key in info]:
                means[key] = float(np.mean(given))
        return means

    def render(self) -> Any:
        with suppress(NotImplementedError):
            return self.game.render()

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


def with_undeclared_mask(space: Any, obs: Any, choices: list[int]) -> gym.Space:
    """Many games put a mask beside the observation, and declare the space of the observation alone."""
    if not (isinstance(obs, Mapping) and MASK in obs and choices) or mask_key(space):
        return space
    if isinstance(space, gym.spaces.Dict) and set(space.keys()) <= set(obs):
        return gym.spaces.Dict([*space.items(), (MASK, gym.spaces.MultiBinary(sum(choices)))])
    return with_mask(space, choices)


def dictionaries(answer: Any, count: int, message: str) -> Any:
    require(isinstance(answer, tuple) and len(answer) == count and all(isinstance(x, Mapping) for x in answer), message)
    return answer


def mean_return(status: Status) -> float:
    return float(status.returns.sum() / max(status.has_played.sum(), 1))


def any_value(space: gym.Space) -> Any:
    own = copy.deepcopy(space)
    own.seed(0)
    return own.sample()


def space_of_state(game: Any) -> gym.Space | None:
    if not callable(getattr(game, "state", None)):
        return None
    try:
        state = game.state()
    except NotImplementedError:
        return None
    except AttributeError as error:  # PettingZoo's base class reads `metadata` to say that it has no state.
        if error.name != "metadata":
            raise
        return None
    if state is None:
        return None
    if isinstance(declared := getattr(game, "state_space", None), gym.Space):
        return declared
    require(np.asarray(state).dtype.kind in "biuf", "`state()` must give an array, unless there is a `state_space`")
    return gym.spaces.Box(-np.inf, np.inf, np.shape(state))


def seed_spaces(game: Any, seed: int) -> None:
    """`reset` seeds no space, and a game may draw from one, as for a scripted player's moves."""
    agents = getattr(game, "possible_agents", [])
    spaces = [space_of(agent) for agent in agents for space_of in (game.observation_space, game.action_space)]
    seeds = np.random.SeedSequence(seed, spawn_key=(2,)).generate_state(len(spaces))
    for space, own_seed in zip(spaces, seeds, strict=True):
        space.seed(int(own_seed))
