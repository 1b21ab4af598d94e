"""The toy script's task, jax_walk:make. It has gymnax's calls, and imports no library of environments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import spaces


class Params(NamedTuple):
    max_steps_in_episode: int = 5
    edge: float = 3.0
    pay: float = 1.0


class Walk:
    """From a random place near 0, step left or right. Each step pays for the place, and one past the edge ends it."""

    def reset(self, key, params):
        place = jax.random.uniform(key, minval=-1)
        return jnp.array([place, 1]), place

    def step_env(self, key, place, action, params):
        place += 2 * action - 1
        return jnp.array([place, 1]), place, params.pay * place, abs(place) > params.edge, {"edge": params.edge}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(-9, 9, (2,))

    def render(self, place, params):
        return jnp.full((16, 16, 3), 128 + 25 * place).astype(jnp.uint8)


def make(**params):
    return Walk(), Params(**params)
