"""The copies of a task written in JAX, stepped as one."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.envs import Outcome, Simulator, SpacesOnly
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.simulators.jax.libraries import open_task
from cleanrl_utils.harness.simulators.jax.resets import choose_rows, with_resets
from cleanrl_utils.harness.simulators.jax.spaces import observation_space
from cleanrl_utils.harness.simulators.jax.task import Task
from cleanrl_utils.harness.simulators.python.checks import BLOWN_UP
from cleanrl_utils.harness.simulators.reuse import kept

UNCHANGED: Any = object()  # for `set_params`: the value that the task was made with


class Handle(NamedTuple):
    """All there is to know of each copy. Fields are [envs, ...]."""

    state: Any
    key: Array  # never changes: each step folds its count into it
    steps: Array  # since the first reset
    episode_steps: Array
    ended: Array
    params: dict[str, Any]  # those of the task's parameters that were randomised, or that the script has changed


class Copies(NamedTuple):
    """A task's compiled functions, for any number of copies."""

    task: Task
    begin: Callable[[Any], tuple[Any, Handle]]  # seeds -> the first observations, and the handle
    step: Callable[[Handle, Any], tuple[Handle, Outcome]]


def jax_simulator(env_id: str, seeds: list[int], kwargs: dict[str, Any], randomised: bool = False) -> Simulator:
    def open_one() -> Task:
        task = open_task(env_id, kwargs)
        if randomised:
            check_randomises(env_id, task)
        return task if randomised else task._replace(randomise=None)

    return task_simulator(f"{env_id} {kwargs} {randomised}", open_one, seeds)


def task_simulator(name: str, open_one: Callable[[], Task], seeds: list[int]) -> Simulator:
    """A run's evaluations open a task of one `name` only once."""
    task, begin, step = kept(name, lambda: many_copies(open_one()))
    first_obs, handle = begin(np.array(seeds))
    return Simulator(
        backend="jax",
        pool=SpacesOnly(observation_space(first_obs, task.declared_space), task.action_space),
        first_obs=first_obs,
        handle=handle,
        step=step,
        render=lambda index: None,
        mask_source=task.mask_source,
        set_params=partial(set_params, task),
        draw=task.draw,
        time_limit=task.time_limit,
        can_spread=lambda: True,
    )


def check_randomises(env_id: str, task: Task) -> None:
    if task.randomise is None:
        fix = "of Playground's tasks only some robots have one, and your own needs a method `domain_randomize`"
        raise UserError(f"{env_id} has no domain randomisation: {fix}")
    physics = jax.device_get(jax.jit(jax.vmap(task.randomise))(jax.random.split(jax.random.PRNGKey(0), 64)))
    differs = any((rows != rows[0]).any() for rows in physics.values())
    require(differs, f"{env_id} gives all copies the same physics: draw each copy's from its own key")


def many_copies(task: Task) -> Copies:
    reset = jax.jit(task.reset)  # so that it is traced once

    @jax.jit
    @jax.vmap
    def begin(seed: Array) -> tuple[Any, Handle]:
        first_key, key = jax.random.split(jax.random.PRNGKey(seed))
        params = task.randomise(jax.random.PRNGKey(~seed)) if task.randomise else {}  # No copy has that seed.
        obs, state = reset(first_key, params)
        zero = jnp.int32(0)
        return obs, Handle(state=state, key=key, steps=zero, episode_steps=zero, ended=jnp.array(False), params=params)

    @jax.vmap
    def reset_anew(inputs: tuple[Array, Array, dict[str, Any]]) -> Any:
        key, steps, params = inputs
        return reset(jax.random.fold_in(key, steps), params)

    @jax.jit  # so that it is traced once
    def step(copies: Handle, action: Any) -> tuple[Handle, Outcome]:
        def unless_resetting(flags: Array) -> Array:
            return jnp.logical_and(flags.reshape(copies.ended.shape), ~copies.ended)

        keys = jax.vmap(jax.random.fold_in)(copies.key, copies.steps)
        state, outcome = jax.vmap(task.step)(keys, copies.state, action, copies.episode_steps + 1, copies.params)
        inputs = copies.key, copies.steps, copies.params
        obs, state = with_resets(copies.ended, reset_anew, inputs, (outcome.obs, state))
        terminated = unless_resetting(outcome.terminated)
        outcome = outcome._replace(
            obs=jax.tree.map(lambda x: choose_rows(terminated, tame(x), x), obs),
            reward=jnp.where(copies.ended, 0.0, outcome.reward.reshape(copies.ended.shape)),
            terminated=terminated,
            truncated=unless_resetting(outcome.truncated),
        )
        after = copies._replace(
            state=state,
            steps=copies.steps + 1,
            episode_steps=jnp.where(copies.ended, 0, copies.episode_steps + 1),
            ended=outcome.terminated | outcome.truncated,
        )
        return after, outcome

    return Copies(task, begin, step)


def state_of_copy(env_state: Any, index: int) -> Any:
    """The task's own state in one copy, counted over all seeds."""
    (handle,) = [x for x in jax.tree.leaves(env_state, lambda x: isinstance(x, Handle)) if isinstance(x, Handle)]

    def row(x: Array) -> Any:
        rows = x if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x)
        return rows.reshape(handle.steps.size, *x.shape[handle.steps.ndim :])[index].copy()

    return jax.tree.map(row, handle.state)


def set_params(task: Task, env_state: Any, values: dict[str, Any]) -> Any:
    """In the handle, wherever a script's `Envs` has put that."""

    def for_each_copy(copies: tuple[int, ...], name: str, default: Any, value: Any) -> Array:
        shape = (*copies, *np.shape(default))
        try:
            return jnp.broadcast_to(jnp.asarray(value, jnp.result_type(default, value)), shape)
        except (TypeError, ValueError) as error:
            raise UserError(f"the parameter {name} takes numbers that broadcast to {shape}: {error}") from error

    def change(x: Any) -> Any:
        if not isinstance(x, Handle):
            return x
        params = dict(x.params)
        for name, value in values.items():
            value = task.parameter(name) if value is UNCHANGED else value
            value = jnp.array(value) if isinstance(value, list) else value
            params[name] = jax.tree.map(partial(for_each_copy, x.steps.shape, name), task.parameter(name), value)
        return x._replace(params=params)

    return jax.tree.map(change, env_state, is_leaf=lambda x: isinstance(x, Handle))


def changed_params(fields: Any) -> list[str]:
    """The names of those that were set, in a state that a checkpoint holds as nested dictionaries."""
    if not isinstance(fields, dict):
        return []
    if set(fields) == set(Handle._fields):
        return list(fields["params"])
    return [name for part in fields.values() for name in changed_params(part)]


def tame(x: Array) -> Array:
    """A simulation that ends by blowing up may show NaN. Nothing is learned from that, but 0 times NaN is NaN."""
    return jnp.where(jnp.abs(x) < BLOWN_UP, x, 0) if jnp.issubdtype(x.dtype, jnp.floating) else x
