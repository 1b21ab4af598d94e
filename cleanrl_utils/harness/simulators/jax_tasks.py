"""One environment written in JAX, from any of its libraries, as a `Task` that neither resets nor loses an ending."""

import dataclasses
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.envs import Outcome
from cleanrl_utils.harness.errors import UserError, import_extra, require

Changes = dict[str, Any]  # new values for some of a task's parameters


class Task(NamedTuple):
    reset: Callable[[Array, Changes], tuple[Any, Any]]  # key -> observation, state
    step: Callable[[Array, Any, Array, Array, Changes], tuple[Any, Outcome]]  # key, state, action, its number from 1
    parameter: Callable[[str], Any]  # the value that the task was made with, by name
    action_space: Any
    observation_space: gym.Space | None = None  # if it is more than the shapes of the observation


def gymnasium_space(space: Any) -> gym.Space:
    """For one of gymnax's or Craftax's."""
    if hasattr(space, "n"):
        return gym.spaces.Discrete(int(space.n))
    require(hasattr(space, "low"), f"actions of {type(space).__name__} are not supported: use Discrete or Box")
    low, high = (np.broadcast_to(bound, space.shape).astype(np.float32) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high)


def has_plain_step(env: Any) -> bool:
    """Whether `step` only adds a reset to `step_env`. A wrapper, or a class that overrides it, may do more."""
    owners = [owner for owner in type(env).__mro__ if "step" in vars(owner)]
    return hasattr(type(env), "step_env") and (not owners or "step_env" in vars(owners[0]))


def gymnax_task(env: Any, defaults: Any) -> Task:
    """For gymnax's calls, which Craftax has too."""

    def parameter(name: str) -> Any:
        require(hasattr(defaults, name), f"the task's {type(defaults).__name__} has no field {name}")
        return getattr(defaults, name)

    def params_with(changes: Changes) -> Any:
        if not changes:
            return defaults
        return defaults._replace(**changes) if isinstance(defaults, tuple) else dataclasses.replace(defaults, **changes)  # type: ignore[attr-defined]

    def bare_step(key: Array, state: Any, action: Array, number: Array, changes: Changes) -> tuple[Any, Outcome]:
        params = params_with(changes)
        obs, state, reward, done, info = env.step_env(key, state, action, params)
        if hasattr(env, "is_truncated"):
            return state, Outcome(obs, reward, done, env.is_truncated(state, params), info)
        # In Craftax and before gymnax 1, `done` includes the time limit.
        limit = getattr(params, "max_steps_in_episode", getattr(params, "max_timesteps", np.inf))
        return state, Outcome(obs, reward, jnp.logical_and(done, number < limit), number >= limit, info)

    def wrapped_step(key: Array, state: Any, action: Array, _: Array, changes: Changes) -> tuple[Any, Outcome]:
        results = env.step(key, state, action, params_with(changes))
        fix = "return `terminated`, `truncated` and info['final_observation'], as gymnax 1 does"
        require(len(results) == 6 and "final_observation" in results[-1], f"`step` may lose an episode's end: {fix}")
        _, state, reward, terminated, truncated, info = results
        return state, Outcome(info["final_observation"], reward, terminated, truncated, info)

    declared = env.observation_space(defaults)
    return Task(
        reset=lambda key, changes: env.reset(key, params_with(changes)),
        step=bare_step if has_plain_step(env) else wrapped_step,
        parameter=parameter,
        action_space=gymnasium_space(env.action_space(defaults)),
        observation_space=gymnasium_space(declared) if hasattr(declared, "n") else None,
    )


def layers_of(env: Any) -> list[Any]:
    """Its wrappers from the outside in, and then the bare environment."""
    return [] if env is None else [env, *layers_of(vars(env).get("env"))]


def with_attributes(env: Any, changes: Changes) -> Any:
    """A shallow copy, in which each attribute is changed in the layers that have it."""
    if not changes:
        return env
    changed = object.__new__(type(env))  # `copy.copy` would recurse for ever in a wrapper's `__getattr__`.
    vars(changed).update({name: changes.get(name, value) for name, value in vars(env).items()})
    if "env" in vars(env):
        changed.env = with_attributes(env.env, changes)
    return changed


def brax_task(env: Any, limit: float) -> Task:
    """For Brax's calls, which MuJoCo Playground has too."""
    for layer in layers_of(env):
        resets = "AutoReset" in type(layer).__name__
        require(not resets, f"{type(layer).__name__} loses an episode's final observation: return the bare environment")

    def parameter(name: str) -> Any:
        owners = [layer for layer in layers_of(env) if name in vars(layer)]
        require(owners, f"the task has no attribute {name} of its own")
        return getattr(owners[0], name)

    def observe(state: Any) -> Any:
        """A privileged state is for a critic alone, and the policy must not see it."""
        return state.obs["state"] if isinstance(state.obs, dict) and "privileged_state" in state.obs else state.obs

    def reset(key: Array, changes: Changes) -> tuple[Any, Any]:
        state = with_attributes(env, changes).reset(key)
        return observe(state), state

    def step(_: Array, state: Any, action: Array, number: Array, changes: Changes) -> tuple[Any, Outcome]:
        state = jax.tree.map(lambda x: x, state)  # a copy, since the step may change its dictionaries
        state = with_attributes(env, changes).step(state, action)
        cut = jnp.asarray(state.info.get("truncation", 0)) > 0  # With Brax's own time limit, `done` includes that.
        truncated = cut | (number >= changes.get("episode_length", limit))
        return state, Outcome(observe(state), state.reward, (state.done > 0) & ~cut, truncated, state.metrics)

    return Task(reset, step, parameter, gym.spaces.Box(-1, 1, (env.action_size,)))


def with_options(params: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """`params` with those of `kwargs` that are its fields, and the rest of them."""
    own = {field.name: kwargs[field.name] for field in dataclasses.fields(params) if field.name in kwargs}
    return dataclasses.replace(params, **own), {name: value for name, value in kwargs.items() if name not in own}


def open_gymnax(name: str, kwargs: dict[str, Any]) -> Task:
    gymnax = import_extra("gymnax", "gymnax")
    _, defaults = gymnax.make(name)
    _, options = with_options(defaults, kwargs)
    env, params = gymnax.make(name, **options)
    params, _ = with_options(params, kwargs)
    return gymnax_task(env, params)


def open_craftax(name: str, kwargs: dict[str, Any]) -> Task:
    env = import_extra("craftax.craftax_env", "craftax").make_craftax_env_from_name(name, auto_reset=False)
    params, unknown = with_options(env.default_params, kwargs)
    require(not unknown, f"Craftax's parameters have no {', '.join(unknown)}")
    return gymnax_task(env, params)


def open_brax(name: str, kwargs: dict[str, Any]) -> Task:
    options = dict(kwargs)
    limit = options.pop("episode_length", 1000)
    return brax_task(import_extra("brax.envs", "brax").get_environment(name, **options), limit)


def open_playground(name: str, kwargs: dict[str, Any]) -> Task:
    registry = import_extra("mujoco_playground", "playground").registry
    env = registry.load(name, config_overrides={"impl": "jax"} | kwargs)
    return brax_task(env, kwargs.get("episode_length", registry.get_default_config(name).episode_length))


JAX_LIBRARIES = {"gymnax": open_gymnax, "craftax": open_craftax, "brax": open_brax, "playground": open_playground}


def open_own(env_id: str, kwargs: dict[str, Any]) -> Task:
    module, _, function = env_id.partition(":")
    forms = ", ".join(f"{library}/ID" for library in JAX_LIBRARIES)
    require(module and function, f"--env-backend jax takes {forms} or my_module:make, and not {env_id}")
    sys.path.insert(0, "")  # for a module in the current folder
    try:
        made = getattr(importlib.import_module(module), function, None)
    except ModuleNotFoundError as error:
        raise UserError(f"cannot make {env_id}: {error}") from error
    if not callable(made):
        raise UserError(f"{module} has no function {function}")
    try:
        env = made(**kwargs)
    except TypeError as error:
        if "argument" not in str(error):  # a fault in the environment's own code
            raise
        raise UserError(f"cannot make {env_id}: {error}") from error
    if isinstance(env, tuple):
        return gymnax_task(*env)
    require(hasattr(env, "action_size"), f"{env_id} must return gymnax's (env, params), or an environment like Brax's")
    config = getattr(env, "_config", None)  # where a task of MuJoCo Playground keeps its limit
    return brax_task(env, getattr(env, "episode_length", getattr(config, "episode_length", np.inf)))


def open_task(env_id: str, kwargs: dict[str, Any]) -> Task:
    library, _, name = env_id.partition("/")
    if library not in JAX_LIBRARIES:
        return open_own(env_id, kwargs)
    try:
        return JAX_LIBRARIES[library](name, kwargs)
    except (KeyError, ValueError, TypeError) as error:  # their ways of refusing an id or an option
        raise UserError(f"{library} cannot make {name} with {kwargs}: {type(error).__name__}: {error}") from error
