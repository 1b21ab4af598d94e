"""The adapter to environments written in JAX, which are compiled with the agent."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.envs import Outcome, Simulator
from cleanrl_utils.harness.jax_tasks import open_task


class Copies(NamedTuple):
    """The handle: all there is to know of each copy. Fields are [envs, ...]."""

    state: Any
    key: Array  # never changes: each step folds its count into it
    steps: Array  # since the first reset
    episode_steps: Array
    ended: Array


def jax_simulator(env_id: str, seeds: list[int], kwargs: dict[str, Any]) -> Simulator:
    task = open_task(env_id, kwargs)

    @jax.jit
    def reset(keys: Array) -> tuple[Any, Any]:
        return jax.tree.map(lambda x: x.astype(x.dtype), jax.vmap(task.reset)(keys))  # with no weak types

    @jax.jit  # so that it is traced once
    def step(copies: Copies, action: Array) -> tuple[Copies, Outcome]:
        def keys() -> Array:
            return jax.vmap(jax.random.fold_in)(copies.key, copies.steps)

        state, outcome = jax.vmap(task.step)(keys(), copies.state, action, copies.episode_steps + 1)
        # A step may give other types than a reset, such as a float for a count that began as 0.
        stepped = jax.tree.map(lambda x, like: x.astype(like.dtype), (outcome.obs, state), (first_obs, copies.state))

        def with_resets() -> Any:
            return jax.tree.map(lambda fresh, x: choose_rows(copies.ended, fresh, x), reset(keys()), stepped)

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
    first_obs, state = reset(first_keys)
    pool = SimpleNamespace(
        single_observation_space=task.observation_space or space_of(first_obs),
        single_action_space=task.action_space,
        close=lambda: None,
    )
    handle = Copies(state=state, key=keys, steps=zeros, episode_steps=zeros, ended=zeros.astype(bool))
    action = np.stack([task.action_space.sample()] * len(seeds))
    jax.eval_shape(step, handle, action)  # An environment that cannot be stepped is refused before anything is written.
    return Simulator("jax", pool, first_obs, handle, step, lambda index: None)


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
