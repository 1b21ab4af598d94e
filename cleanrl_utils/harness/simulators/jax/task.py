"""One environment written in JAX, from any of its libraries, as a `Task` that neither resets nor loses an ending."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.envs import Outcome
from cleanrl_utils.harness.errors import require

Changes = dict[str, Any]  # new values for some of a task's parameters
Draw = Callable[[list[Any]], Sequence[Any]]  # from some states, an image of each


class Task(NamedTuple):
    reset: Callable[[Array, Changes], tuple[Any, Any]]  # key -> observation, state
    step: Callable[[Array, Any, Any, Array, Changes], tuple[Any, Outcome]]  # key, state, action, its number from 1
    parameter: Callable[[str], Any]  # the value that the task was made with, by name
    action_space: Any
    declared_space: Any  # of its observations, in its library's classes, or None
    time_limit: float
    draw: Draw | None
    randomise: Callable[[Array], Changes] | None = None  # key -> the physics of one copy
    mask_source: str = ""  # as in `Simulator`


def wrapped_attribute(env: Any) -> str | None:
    """The name under which a wrapper holds its environment."""
    found = [name for name, x in getattr(env, "__dict__", {}).items() if hasattr(x, "step") and hasattr(x, "reset")]
    return "env" if "env" in found else next(iter(found), None)


def layers_of(env: Any) -> list[Any]:
    """Its wrappers from the outside in, and then the bare environment."""
    name = wrapped_attribute(env)
    return [env, *layers_of(vars(env)[name])] if name else [env]


def any_action(space: gym.Space) -> Any:
    space.seed(0)
    return jax.tree.map(jnp.asarray, space.sample())


def steady_types(advance: Callable[[Any], Any], first: Any) -> Any:
    """The dtypes that hold `first` and all that `advance` makes of it. A level that starts as 0 may go on as 0.25."""

    def widen(before: Any) -> Any:
        after = advance(jax.tree.map(lambda x: x, before))  # a copy, since a step may change its dictionaries
        require_same_shapes(before, after)
        return jax.tree.map(partial(jnp.where, True), before, after)

    earlier, types = None, jax.eval_shape(lambda x: x, first)
    while earlier != (dtypes := [x.dtype for x in jax.tree.leaves(types)]):  # One field may hand its type to the next.
        earlier, types = dtypes, jax.eval_shape(widen, types)
    return types


def with_types(tree: Any, types: Any) -> Any:
    return jax.tree.map(lambda x, like: jnp.asarray(x).astype(like.dtype), tree, types)


def with_steady_types(task: Task) -> Task:
    """The task, with the same dtypes after a reset as after any step."""
    key = jax.random.PRNGKey(0)
    action = any_action(task.action_space)

    def advance(before: Any) -> Any:
        state, outcome = task.step(key, before["state"], action, jnp.int32(1), {})
        return {"obs": outcome.obs, "state": state}

    def cast(obs: Any, state: Any) -> tuple[Any, Any]:
        both = with_types({"obs": obs, "state": state}, types)
        return both["obs"], both["state"]

    def step(*arguments: Any) -> tuple[Any, Outcome]:
        state, outcome = task.step(*arguments)
        obs, state = cast(outcome.obs, state)
        return state, outcome._replace(obs=obs)

    first_obs, first_state = jax.eval_shape(task.reset, key, {})
    types = steady_types(advance, {"obs": first_obs, "state": first_state})
    return task._replace(reset=lambda *arguments: cast(*task.reset(*arguments)), step=step)


def require_same_shapes(after_reset: Any, after_step: Any) -> None:
    def shapes(tree: Any) -> dict[str, Any]:
        named = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(path, simple=True, separator="."): np.shape(x) for path, x in named}

    first, later = shapes(after_reset), shapes(after_step)
    for name in first | later:
        message = f"the task's {name} is {first.get(name, 'absent')} after `reset`, and {later.get(name, 'absent')}"
        require(first.get(name) == later.get(name), f"{message} after `step`: compiled code needs the same shapes")


def play_trial(task: Task, steps: int, changes: Changes, watch: Callable[[Any, Outcome], Any]) -> Any:
    """`watch(state, outcome)` after each of these steps, which go on past any ending."""
    action = any_action(task.action_space)

    def turn(state: Any, number: Array) -> tuple[Any, Any]:
        state, outcome = task.step(jax.random.PRNGKey(number), state, action, number, changes)
        return state, watch(state, outcome)

    def play() -> Any:
        _, state = task.reset(jax.random.PRNGKey(0), changes)
        _, watched = lax.scan(turn, state, jnp.arange(1, steps + 1))
        return watched

    return jax.device_get(jax.jit(play)())
