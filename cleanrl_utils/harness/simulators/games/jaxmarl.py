"""A game with JaxMARL's calls, as a `Task` of joint observations and actions."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.envs import Outcome
from cleanrl_utils.harness.errors import UserError, import_extra, require
from cleanrl_utils.harness.simulators.games.drawing import jaxmarl_drawing, smax_state
from cleanrl_utils.harness.simulators.games.joint import (
    OBSERVATIONS,
    ONE_AGENT,
    STATE,
    TURN_BASED,
    Status,
    by_agent,
    named_by_team,
)
from cleanrl_utils.harness.simulators.jax.gymnax import library_of
from cleanrl_utils.harness.simulators.jax.spaces import action_space, plain_observation
from cleanrl_utils.harness.simulators.jax.task import (
    Changes,
    Task,
    any_action,
    play_trial,
    with_steady_types,
    wrapped_attribute,
)
from cleanrl_utils.harness.simulators.makers import call_maker
from cleanrl_utils.harness.simulators.python.hidden import PRIVILEGED
from cleanrl_utils.harness.simulators.python.masks import MASK, count_choices

ALL = "__all__"  # among the dones, the end of the episode
WORLD_STATE = "world_state"  # among the observations, the global state
MASKS_FROM = "env.get_avail_actions(state)"
OWN_STEP = "has a `step` of its own, which resets and so loses an episode's end: move what it does into `step_env`"
FIXED_LIMIT = "ignores a change of `max_steps`, by which its time limit is found: read `self.max_steps` in `step_env`"


class GameState(NamedTuple):
    own: Any  # the game's
    acting: Array  # [agents]
    returns: Array  # [agents]


def open_jaxmarl(env_id: str, kwargs: dict[str, Any], with_state: bool) -> Task:
    library, _, name = env_id.partition("/")
    env = make_listed(name, kwargs) if library == "jaxmarl" else call_maker(env_id, kwargs)
    require(not isinstance(env, tuple) and not hasattr(env, "action_size"), f"{env_id} {ONE_AGENT}")
    is_game = hasattr(env, "step_env") and hasattr(env, "agents")
    require(is_game, f"{env_id} lacks JaxMARL's `step_env` or `agents`. For PettingZoo, drop --env-backend jax")
    require(not hasattr(env, "get_legal_moves"), f"{env_id} {TURN_BASED}")
    is_plain = not hasattr(type(env), "step") or type(env).step.__qualname__ == "MultiAgentEnv.step"
    require(is_plain, f"{env_id} {OWN_STEP}")
    require(".mabrax." not in type(env).__module__, f"{env_id} resets by itself, and so loses an episode's end")
    if hasattr(env, "max_steps") and library_of(env, "step_env") != "jaxmarl":
        shortened = jaxmarl_task(env_id, with_limit(env, 1), with_state)
        is_cut = play_trial(shortened, 3, {}, lambda _, outcome: outcome.terminated | outcome.truncated)
        require(is_cut.any(), f"{env_id} {FIXED_LIMIT}")
    return jaxmarl_task(env_id, env, with_state)


def make_listed(name: str, kwargs: dict[str, Any]) -> Any:
    with redirect_stdout(sys.stdout), redirect_stderr(sys.stderr):  # Importing it replaces them, a notebook's too.
        jaxmarl = import_extra("jaxmarl", "jaxmarl")
    require(name in jaxmarl.registered_envs, f"JaxMARL has no {name}. It has {', '.join(jaxmarl.registered_envs)}")
    if "SMAX" in name and isinstance(scenario := kwargs.get("scenario"), str):
        maps = jaxmarl.environments.smax.smax_env.MAP_NAME_TO_SCENARIO
        require(scenario in maps, f"SMAX has no scenario {scenario}. It has {', '.join(maps)}")
        kwargs = kwargs | {"scenario": maps[scenario]}
    try:
        return jaxmarl.make(name, **kwargs)
    except (AssertionError, ImportError, KeyError, TypeError, ValueError) as error:  # its ways of refusing an option
        raise UserError(f"JaxMARL cannot make {name} with {kwargs}: {type(error).__name__}: {error}") from error


def with_limit(env: Any, max_steps: int) -> Any:
    """A copy of the game, whichever of its wrappers holds the limit."""
    outer = object.__new__(type(env))  # `copy.copy` would loop in the `__getattr__` of JaxMARL's wrappers.
    vars(outer).update(vars(env))
    if "max_steps" in vars(env) or hasattr(type(env), "max_steps"):
        outer.max_steps = max_steps
    if name := wrapped_attribute(env):
        setattr(outer, name, with_limit(vars(env)[name], max_steps))
    return outer


def has_masks(env: Any) -> bool:
    _, state = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
    try:
        return hasattr(env, "get_avail_actions") and bool(jax.eval_shape(env.get_avail_actions, state))
    except NotImplementedError:
        return False


def jaxmarl_task(env_id: str, env: Any, with_state: bool) -> Task:
    ids = named_by_team(env.agents)
    first_obs, _ = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
    is_by_agent = isinstance(first_obs, Mapping) and all(agent in first_obs for agent in ids.values())
    require(is_by_agent, f"the `reset` of {env_id} must give a dictionary of observations by agent")
    actions = {name: action_space(env.action_space(agent)) for name, agent in ids.items()}
    masked = [name for name in ids if count_choices(actions[name])] if has_masks(env) else []
    with_state = with_state and WORLD_STATE in first_obs
    time_limit = getattr(env, "max_steps", None)
    # JaxMARL marks no time limit. An ending is a termination if it stays when the limit is a step later.
    longer = env if time_limit is None else with_limit(env, time_limit + 1)

    def as_row(given: Mapping, dtype: Any) -> Array:
        return jnp.array([jnp.reshape(given[agent], ()) for agent in ids.values()], dtype)

    def masks(state: Any) -> dict[str, Array]:
        given = env.get_avail_actions(state) if masked else {}
        return {name: jnp.ravel(given[ids[name]]) for name in masked}

    def joint_obs(obs: Mapping, state: Any, status: Status) -> dict[str, Any]:
        own = {name: without_privileged(plain_observation(obs[agent])) for name, agent in ids.items()}
        own |= {name: {"observation": own[name], MASK: mask} for name, mask in masks(state).items()}
        return {OBSERVATIONS: own} | ({STATE: obs[WORLD_STATE]} if with_state else {}) | status._asdict()

    def reset(key: Array, _: Changes) -> tuple[Any, GameState]:
        obs, state = env.reset(key)
        status = jax.tree.map(jnp.asarray, Status.at_reset(np.ones(len(ids), bool)))
        return joint_obs(obs, state, status), GameState(state, status.acting, status.returns)

    def step(key: Array, before: GameState, action: Any, number: Array, _: Changes) -> tuple[GameState, Outcome]:
        # A compiled step needs every agent's action. For one that has left, it is the first that is allowed.
        allowed = masks(before.own)
        sent = {}
        for i, (name, agent) in enumerate(ids.items()):
            idle = idle_action(actions[name], allowed.get(name))
            sent[agent] = jax.tree.map(partial(jnp.where, before.acting[i]), action[name], idle)
        obs, state, rewards, dones, info = env.step_env(key, before.own, sent)
        *_, dones_anyway, _ = longer.step_env(key, before.own, sent)
        ended = as_row(dones, bool) | dones[ALL]
        ends_anyway = as_row(dones_anyway, bool) | dones_anyway[ALL]
        reward = as_row(rewards, float)
        status = Status(
            acting=~ended,
            reward=reward,
            terminated=before.acting & ended & ends_anyway,
            truncated=before.acting & ended & ~ends_anyway,
            returns=before.returns + reward,
            has_played=jnp.ones(len(ids), bool),
        )
        is_cut = dones[ALL] & status.truncated.any()
        outcome = Outcome(
            obs=joint_obs(obs, state, status),
            reward=reward.mean(),
            terminated=dones[ALL] & ~is_cut,
            truncated=is_cut,
            info=mean_info(info, list(ids.values())) | smax_info(env, state),
        )
        return GameState(state, status.acting, status.returns), outcome

    def parameter(name: str) -> NoReturn:
        raise UserError(f"envs.set_params cannot change {name}, since a game of JaxMARL has no parameters")

    declared = {name: env.observation_space(agent) for name, agent in ids.items()}
    declared |= {name: SimpleNamespace(spaces={"observation": declared[name]}) for name in masked}
    task = Task(
        reset=reset,
        step=step,
        parameter=parameter,
        action_space=by_agent(actions),
        declared_space=SimpleNamespace(spaces={OBSERVATIONS: SimpleNamespace(spaces=declared)}),
        time_limit=np.inf if time_limit is None else time_limit + 1,  # Some test the limit before they count a step.
        draw=jaxmarl_drawing(env),
        mask_source=MASKS_FROM if masked else "",
    )
    return with_steady_types(task)


def without_privileged(obs: Any) -> Any:
    return {name: part for name, part in obs.items() if name != PRIVILEGED} if isinstance(obs, dict) else obs


def idle_action(space: gym.Space, mask: Array | None) -> Any:
    if isinstance(space, gym.spaces.Discrete) and mask is not None:
        return jnp.argmax(mask)
    return jax.tree.map(jnp.zeros_like, any_action(space))


def mean_info(info: Mapping, agents: list[Any]) -> dict[str, Array]:
    """Each key's mean over the agents, whether the game gives it by key and then by agent, or the other way round."""
    by_key = {key: part for key, part in info.items() if key not in agents}
    for agent in agents:
        for key, value in info.get(agent, {}).items():
            by_key[key] = [by_key.get(key), value]
    numbers = {key: [jnp.ravel(x) for x in jax.tree.leaves(part)] for key, part in by_key.items()}
    return {key: jnp.hstack(parts).mean() for key, parts in numbers.items() if parts}


def smax_info(env: Any, state: Any) -> dict[str, Array]:
    """Whether the allies have won, which SMAX does not report."""
    if (battle := smax_state(state)) is None:
        return {}
    allies, enemies = jnp.split(battle.unit_alive, [env.num_allies])
    return {"is_success": allies.any() & ~enemies.any()}
