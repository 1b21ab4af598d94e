"""The AB and Count probes in each convention of environments written in JAX. Their ids read like jax_probes:gymnax."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


class Rules(NamedTuple):
    """A is step 0 and B is any later one. An episode ends after `length` steps."""

    length: int = 2
    terminate: bool = False
    first_pay: float = 0.0

    def observe(self, t):
        return jnp.eye(2)[jnp.minimum(t, 1)]

    def reward(self, t):
        return jnp.where(t == 1, self.first_pay, 1.0)

    def terminated(self, t):
        return self.terminate & (t >= self.length)

    @property
    def limit(self):
        return 100 if self.terminate else self.length


class Gymnax(environment.Environment):
    def __init__(self, rules):
        self.rules = rules

    def reset_env(self, key, params):
        return self.rules.observe(0), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        t = state.time + 1
        return self.rules.observe(t), state.replace(time=t), self.rules.reward(t), self.rules.terminated(t), {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1, (2,))


class Wrapper:
    """It pays what its environment does, which is a tenth too little when called past it."""

    def __init__(self, env, values=6):
        self.env, self.values = env, values

    def __getattr__(self, name):
        return getattr(self.env, name)

    def step(self, *arguments):
        obs, state, reward, *rest = self.env.step(*arguments)
        return (obs, state, reward / 0.9, *rest)[: self.values]


class Stingy(Gymnax):
    def step_env(self, *arguments):
        obs, state, reward, *rest = super().step_env(*arguments)
        return obs, state, 0.9 * reward, *rest


class CraftaxParams(NamedTuple):
    max_timesteps: int


class Craftax:
    """Five values, of which `done` merges a death with the time limit."""

    reset, action_space, observation_space = Gymnax.reset_env, Gymnax.action_space, Gymnax.observation_space
    __init__ = Gymnax.__init__

    def step_env(self, key, state, action, params):
        obs, state, reward, dead, info = Gymnax.step_env(self, key, state, action, params)
        return obs, state, reward, dead | (state.time >= params.max_timesteps), info


@struct.dataclass
class BraxState:
    obs: Any
    reward: Any
    done: Any
    metrics: dict
    info: dict


class Brax:
    """No key to a step, a float for `done`, and a step that changes the dictionary that it was given."""

    action_size = 1

    def __init__(self, rules, own_limit):
        self.rules, self.own_limit = rules, own_limit
        if not own_limit:
            self.episode_length = rules.limit

    def reset(self, key):
        return BraxState(self.rules.observe(0), 0.0, 0.0, {}, {"t": 0, "truncation": 0.0})

    def step(self, state, action):
        state.info["t"] = t = state.info["t"] + 1
        state.info["truncation"] = cut = 1.0 * (self.own_limit & (t >= self.rules.limit))
        return state.replace(
            obs=self.rules.observe(t), reward=self.rules.reward(t), done=cut + self.rules.terminated(t)
        )


def gymnax(**rules):
    return Gymnax(Rules(**rules)), environment.EnvParams(Rules(**rules).limit)


def wrapped_gymnax(values=6, **rules):
    return Wrapper(Stingy(Rules(**rules)), values), environment.EnvParams(Rules(**rules).limit)


def craftax(**rules):
    return Craftax(Rules(**rules)), CraftaxParams(Rules(**rules).limit)


def brax(**rules):
    return Brax(Rules(**rules), own_limit=False)


def limited_brax(**rules):
    return Brax(Rules(**rules), own_limit=True)
