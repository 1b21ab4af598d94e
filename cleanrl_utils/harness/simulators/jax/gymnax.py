"""A task with gymnax's calls, which Craftax has too."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.envs import Outcome, step_logs, with_logs
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.simulators.jax.drawing import gymnax_drawing
from cleanrl_utils.harness.simulators.jax.spaces import action_space, plain_observation
from cleanrl_utils.harness.simulators.jax.task import Changes, Task, layers_of, play_trial, with_steady_types

DONE = 3  # its place in what a step returns
TRIAL_STEPS = 32
LIMITS = ("max_steps_in_episode", "max_timesteps")
OTHER_FINAL_OBSERVATION = "a wrapper must change info['final_observation'] as it changes the observation. They differ"


def owner_of(env: Any, method: str) -> type | None:
    """The class that gives the environment this method."""
    return next((owner for owner in type(env).__mro__ if method in vars(owner)), None)


def library_of(env: Any, method: str) -> str:
    owner = owner_of(env, method)
    return owner.__module__.partition(".")[0] if owner else ""


def has_plain_step(env: Any) -> bool:
    """Whether `step` only adds a reset to `step_env`. A wrapper, or a class that overrides it, may do more."""
    return hasattr(type(env), "step_env") and library_of(env, "step") in ("", "gymnax", "craftax")


def replace(params: Any, changes: Changes) -> Any:
    if not changes:
        return params
    return params._replace(**changes) if isinstance(params, tuple) else dataclasses.replace(params, **changes)  # type: ignore[attr-defined]


def limit_name(params: Any) -> str:
    return next((name for name in LIMITS if hasattr(params, name)), "")


def without_time_limit(env: Any, done: Any, truncated: Any, done_with: Callable[[Any], Any], params: Any) -> Any:
    """In Craftax and before gymnax 1, `done` includes the time limit. A termination stays if that is a step later."""
    name = limit_name(params)
    if not name or library_of(layers_of(env)[-1], "step_env") == "gymnax":
        return done
    try:
        ends_anyway = done_with(replace(params, {name: getattr(params, name) + 1}))
    except (TypeError, ValueError):  # The limit sets the shape of an array, and cannot change within an episode.
        ends_anyway = hasattr(env, "is_truncated")
    return jnp.logical_and(done, jnp.where(truncated, ends_anyway, True))


def bare_step(env: Any, key: Array, state: Any, action: Any, number: Array, params: Any) -> tuple[Any, Outcome]:
    step = partial(env.step_env, key, state, action)
    obs, after, reward, done, info = step(params)
    limit = getattr(params, limit_name(params), np.inf)
    truncated = env.is_truncated(after, params) if hasattr(env, "is_truncated") else number >= limit
    terminated = without_time_limit(env, done, truncated, lambda params: step(params)[DONE], params)
    return after, Outcome(plain_observation(obs), reward, terminated, truncated, info)


def wrapped_step(env: Any, key: Array, state: Any, action: Any, number: Array, params: Any) -> tuple[Any, Outcome]:
    step = partial(env.step, key, state, action)
    results = step(params)
    base = owner_of(env, "step")
    if len(results) == 5 and base and "step_env" in vars(base):  # a copy of the base class from before gymnax 1
        return bare_step(env, key, state, action, number, params)
    fix = "return `terminated`, `truncated` and info['final_observation'], as gymnax 1 does"
    require(len(results) == 6 and "final_observation" in results[-1], f"`step` may lose an episode's end: {fix}")
    obs, after, reward, done, truncated, info = results
    obs, final_obs = plain_observation((obs, info["final_observation"]))
    require(jax.tree.map(np.shape, obs) == jax.tree.map(np.shape, final_obs), f"{OTHER_FINAL_OBSERVATION} in `step`")
    is_same = jax.tree.map(partial(jnp.allclose, equal_nan=True), obs, final_obs)
    differs = ~jnp.array(jax.tree.leaves(is_same)).all() & ~jnp.logical_or(done, truncated)
    terminated = without_time_limit(env, done, truncated, lambda params: step(params)[DONE], params)
    outcome = Outcome(final_obs, reward, terminated, truncated, info)
    return after, with_logs(outcome, faults={OTHER_FINAL_OBSERVATION: differs})


def gymnax_task(env: Any, defaults: Any) -> Task:
    def parameter(name: str) -> Any:
        require(hasattr(defaults, name), f"the task's {type(defaults).__name__} has no field {name}")
        return getattr(defaults, name)

    def reset(key: Array, changes: Changes) -> tuple[Any, Any]:
        obs, state = env.reset(key, replace(defaults, changes))
        return plain_observation(obs), state

    def step(key: Array, state: Any, action: Any, number: Array, changes: Changes) -> tuple[Any, Outcome]:
        own_step = bare_step if has_plain_step(env) else wrapped_step
        return own_step(env, key, state, action, number, replace(defaults, changes))

    task = Task(
        reset=reset,
        step=step,
        parameter=parameter,
        action_space=action_space(env.action_space(defaults)),
        declared_space=env.observation_space(defaults),
        time_limit=float(getattr(defaults, limit_name(defaults), np.inf)),
        draw=gymnax_drawing(layers_of(env)[-1], defaults),
    )
    task = with_steady_types(task)
    if not has_plain_step(env):  # What this misses stops the run when it happens.
        faults = play_trial(task, TRIAL_STEPS, {}, lambda _, outcome: step_logs(outcome).faults)
        require(not any(map(np.any, faults.values())), f"{OTHER_FINAL_OBSERVATION} in `step`")
    return task
