"""A task with Brax's calls, which MuJoCo Playground has too."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.envs import Outcome
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.simulators.jax.drawing import brax_drawing
from cleanrl_utils.harness.simulators.jax.spaces import plain_observation
from cleanrl_utils.harness.simulators.jax.task import (
    Changes,
    Task,
    layers_of,
    play_trial,
    steady_types,
    with_steady_types,
    with_types,
    wrapped_attribute,
)

RESETS_ITSELF = "the task resets by itself, and so loses an episode's final observation: leave out what resets it"
MODEL = "_mjx_model"  # where a task of MuJoCo Playground keeps its physics
SHORT_LIMIT = 3
LONGEST_TRIAL = 4000


class Timing(NamedTuple):
    episode_length: float  # in the task's own steps
    action_repeat: int  # how many of those the harness takes for each action


def declared_timing(env: Any) -> Timing:
    """MuJoCo Playground keeps both in a task's configuration. A wrapper with an `action_repeat` does that itself."""
    layers = layers_of(env)
    config: Any = getattr(layers[-1], "_config", None)
    lengths = [own.episode_length for own in [*layers, config] if hasattr(own, "episode_length")]
    repeats_itself = any(hasattr(layer, "action_repeat") for layer in layers[:-1])
    return Timing(next(iter(lengths), np.inf), 1 if repeats_itself else getattr(config, "action_repeat", 1))


def with_attributes(env: Any, changes: Changes) -> Any:
    """A shallow copy, in which each attribute is changed in the layers that have it. A dot names a model's field."""
    if not changes:
        return env
    changed = object.__new__(type(env))  # `copy.copy` would recurse for ever in a wrapper's `__getattr__`.
    vars(changed).update(vars(env))
    for path, value in changes.items():
        name, _, field = path.partition(".")
        if has_own(env, name):
            vars(changed)[name] = vars(changed)[name].tree_replace({field: value}) if field else value
    if inner := wrapped_attribute(env):
        vars(changed)[inner] = with_attributes(vars(env)[inner], changes)
    return changed


def has_own(layer: Any, name: str) -> bool:
    """On itself or as a number in its class, and not passed on from the environment that it wraps."""
    return name in vars(layer) or isinstance(getattr(type(layer), name, None), int | float)


def is_cut(state: Any) -> Array:
    """By a time limit of the task's own, which `done` then includes."""
    return jnp.asarray(state.info.get("truncation", 0)) > 0


def repeat_step(env: Any, state: Any, action: Array, times: int) -> Any:
    """The last state, with the sum of the rewards, as in Playground's own training."""

    def once(state: Any, _: None) -> tuple[Any, Array]:
        state = with_types(env.step(state, action), types)
        return state, state.reward

    state = jax.tree.map(lambda x: x, state)  # a copy, since a step may change its dictionaries
    if times == 1:
        return env.step(state, action)
    types = steady_types(lambda state: env.step(state, action), state)
    state, rewards = lax.scan(once, with_types(state, types), length=times)
    return state.replace(reward=rewards.sum(axis=0))


def own_attribute(env: Any, path: str) -> Any:
    name, _, _ = path.partition(".")
    owners = [layer for layer in layers_of(env) if has_own(layer, name)]
    require(owners, f"the task has no attribute {name} of its own")
    try:
        return attrgetter(path)(owners[0])
    except AttributeError as error:
        raise UserError(f"the task has no {path}: {error}") from error


def random_physics(env: Any, randomiser: Callable, key: Array) -> Changes:
    """From a model and keys, Playground's `randomiser` gives a model with some fields batched, and their axes."""
    original = own_attribute(env, MODEL)
    model, axes = randomiser(original, key[None])
    changes = {}
    for (keys, value), before in zip(jax.tree.leaves_with_path(model), jax.tree.leaves(original), strict=True):
        if value is not before:
            field = jax.tree_util.keystr(keys, simple=True, separator=".")
            axis = attrgetter(field)(axes)
            changes[f"{MODEL}.{field}"] = value if axis is None else jnp.squeeze(value, axis)
    return changes


def brax_task(env: Any, timing: Timing, randomiser: Callable | None = None) -> Task:
    def reset(key: Array, changes: Changes) -> tuple[Any, Any]:
        state = with_attributes(env, changes).reset(key)
        return plain_observation(state.obs), state

    def step(_: Array, state: Any, action: Array, number: Array, changes: Changes) -> tuple[Any, Outcome]:
        after = repeat_step(with_attributes(env, changes), state, action, timing.action_repeat)
        limit = changes.get("episode_length", timing.episode_length)
        is_late = number * timing.action_repeat >= limit
        terminated = (after.done > 0) & ~is_cut(after)
        if knows_its_limit and not reports_cuts:  # `done` may include the limit. A termination stays if that is later.
            later = with_attributes(env, changes | {"episode_length": limit + timing.action_repeat})
            terminated &= ~is_late | (repeat_step(later, state, action, timing.action_repeat).done > 0)
        truncated = is_cut(after) | is_late
        return after, Outcome(plain_observation(after.obs), after.reward, terminated, truncated, after.metrics)

    require(timing.action_repeat >= 1, f"action_repeat must be at least 1, not {timing.action_repeat}")
    knows_its_limit = any(has_own(layer, "episode_length") for layer in layers_of(env))
    reports_cuts = "truncation" in jax.eval_shape(env.reset, jax.random.PRNGKey(0)).info
    task = Task(
        reset=reset,
        step=step,
        parameter=partial(own_attribute, env),
        action_space=gym.spaces.Box(-1, 1, (env.action_size,)),
        declared_space=None,
        time_limit=np.ceil(timing.episode_length / timing.action_repeat),
        draw=brax_drawing(env),
        randomise=partial(random_physics, env, randomiser) if randomiser else None,
    )
    task = with_steady_types(task)
    if knows_its_limit or reports_cuts:
        require(not resets_itself(task, timing, reports_cuts), RESETS_ITSELF)
    return task


def resets_itself(task: Task, timing: Timing, reports_cuts: bool) -> bool:
    """Whether it reaches its time limit again, with no reset between. The limit is shortened where that is possible."""
    steps = int(np.clip(2 * task.time_limit, 2 * SHORT_LIMIT, LONGEST_TRIAL))
    short = {"episode_length": SHORT_LIMIT * timing.action_repeat}
    ended = play_trial(task, steps, short, lambda state, _: is_cut(state) if reports_cuts else state.done > 0)
    (before_endings,) = np.nonzero(np.diff(ended.ravel().astype(int), prepend=0) > 0)
    if len(before_endings) < 2:
        return False
    first, second, *_ = before_endings + 1
    return reports_cuts or (first in (SHORT_LIMIT, task.time_limit) and second == 2 * first)
