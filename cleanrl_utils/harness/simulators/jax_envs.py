"""The adapter to environments written in JAX, which are compiled with the agent."""

from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.envs import Outcome, Simulator, SpacesOnly
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.simulators.jax_tasks import Task, open_task


class Handle(NamedTuple):
    """All there is to know of each copy. Fields are [envs, ...]."""

    state: Any
    key: Array  # never changes: each step folds its count into it
    steps: Array  # since the first reset
    episode_steps: Array
    ended: Array
    params: dict[str, Any]  # those of the task's parameters that the script has changed


def jax_simulator(env_id: str, seeds: list[int], kwargs: dict[str, Any]) -> Simulator:
    task = open_task(env_id, kwargs)

    @jax.jit
    def reset(keys: Array, params: dict[str, Any]) -> tuple[Any, Any]:
        return jax.tree.map(lambda x: x.astype(x.dtype), jax.vmap(task.reset)(keys, params))  # with no weak types

    @jax.jit  # so that it is traced once
    def step(copies: Handle, action: Array) -> tuple[Handle, Outcome]:
        def keys() -> Array:
            return jax.vmap(jax.random.fold_in)(copies.key, copies.steps)

        state, outcome = jax.vmap(task.step)(keys(), copies.state, action, copies.episode_steps + 1, copies.params)
        # A step may give other types than a reset, such as a float for a count that began as 0.
        stepped = jax.tree.map(lambda x, like: x.astype(like.dtype), (outcome.obs, state), (first_obs, copies.state))

        def with_resets() -> Any:
            return jax.tree.map(partial(choose_rows, copies.ended), reset(keys(), copies.params), stepped)

        obs, state = lax.cond(copies.ended.any(), with_resets, lambda: stepped)  # A reset may cost many steps.
        terminated = jnp.logical_and(outcome.terminated.reshape(len(action)), ~copies.ended)
        outcome = outcome._replace(
            # A simulation that ends by blowing up may show NaN. Nothing is learned from that, but 0 times NaN is NaN.
            obs=jax.tree.map(lambda x: choose_rows(terminated, jnp.nan_to_num(x, posinf=0, neginf=0), x), obs),
            reward=jnp.where(copies.ended, 0.0, outcome.reward.reshape(len(action))),
            terminated=terminated,
            truncated=jnp.logical_and(outcome.truncated.reshape(len(action)), ~copies.ended),
        )
        after = copies._replace(
            state=state,
            steps=copies.steps + 1,
            episode_steps=jnp.where(copies.ended, 0, copies.episode_steps + 1),
            ended=outcome.terminated | outcome.truncated,
        )
        return after, outcome

    zeros: Any = np.zeros(len(seeds), np.int32)
    first_keys, keys = jax.vmap(lambda seed: jax.random.split(jax.random.PRNGKey(seed)), out_axes=1)(np.array(seeds))
    first_obs, state = reset(first_keys, {})
    pool = SpacesOnly(task.observation_space or space_of(first_obs), task.action_space)
    handle = Handle(state=state, key=keys, steps=zeros, episode_steps=zeros, ended=zeros.astype(bool), params={})
    action = np.stack([task.action_space.sample()] * len(seeds))
    jax.eval_shape(step, handle, action)  # An environment that cannot be stepped is refused before anything is written.
    return Simulator("jax", pool, first_obs, handle, step, lambda index: None, set_params=partial(set_params, task))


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
            value = jnp.array(value) if isinstance(value, list) else value
            params[name] = jax.tree.map(partial(for_each_copy, x.steps.shape, name), task.parameter(name), value)
        return x._replace(params=params)

    return jax.tree.map(change, env_state, is_leaf=lambda x: isinstance(x, Handle))


def choose_rows(chosen: Array, ours: Array, others: Array) -> Array:
    return jnp.where(jnp.expand_dims(chosen, range(1, ours.ndim)), ours, others)


def space_of(obs: Any) -> gym.Space:
    """Of one row of these observations."""
    if isinstance(obs, dict):
        return gym.spaces.Dict({name: space_of(part) for name, part in obs.items()})
    if isinstance(obs, tuple | list):
        return gym.spaces.Tuple(map(space_of, obs))
    if obs.dtype == np.uint8:
        return gym.spaces.Box(0, 255, obs.shape[1:], np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, obs.shape[1:])
