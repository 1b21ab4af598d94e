"""The classic control tasks, written in JAX. Their constants, spaces, time limits and pictures are Gymnasium's.

A task's state is one vector. Its step gives the next state, the reward, and whether the episode has terminated.
"""

from functools import partial
from math import pi, tau
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import jax.numpy as jnp
from jax import Array, random
from jax.numpy import cos, sin

from cleanrl_utils.harness.simulators.jax_env import Changes, JaxEnv, Moment
from cleanrl_utils.harness.simulators.simulator import Outcome


def cart_pole(c: Any, state: Array, action: Array) -> tuple:
    """Barto, Sutton and Anderson (1983), without friction. `length` is half the pole's."""
    _, speed, angle, spin = state
    mass = c.masscart + c.masspole
    lever = c.length * c.masspole / mass
    push = c.force_mag / mass * (2 * action - 1) + lever * spin**2 * sin(angle)
    swing = (c.gravity * sin(angle) - cos(angle) * push) / (c.length * 4 / 3 - lever * cos(angle) ** 2)
    state += c.tau * jnp.array([speed, push - lever * swing * cos(angle), spin, swing])
    return state, 1, (abs(state[0]) > 2.4) | (abs(state[2]) > pi / 15)


def acrobot(c: Any, state: Array, action: Array) -> tuple:
    """Sutton and Barto (1998), section 11.3, for links of unit mass, length and inertia. One step of Runge-Kutta."""

    def rates(state: Array) -> Array:
        shoulder, elbow, spin1, spin2 = state
        d1 = 3.5 + cos(elbow)
        d2 = (d1 - 1) / 2
        phi2 = 4.9 * sin(shoulder + elbow)
        phi1 = 14.7 * sin(shoulder) + phi2 - sin(elbow) * spin2 * (spin2 / 2 + spin1)
        swing2 = (action - 1 + d2 / d1 * phi1 - sin(elbow) * spin1**2 / 2 - phi2) / (1.25 - d2**2 / d1)
        return c.dt * jnp.array([spin1, spin2, -(d2 * swing2 + phi1) / d1, swing2])

    k1 = rates(state)
    k2 = rates(state + k1 / 2)
    k3 = rates(state + k2 / 2)
    state += (k1 + 2 * (k2 + k3) + rates(state + k3)) / 6
    is_high = cos(state[0]) + cos(state[0] + state[1]) < -1
    fastest = pi * jnp.array([4, 9])
    return jnp.append(state[:2] % tau, state[2:].clip(-fastest, fastest)), is_high - 1, is_high


def roll(state: Array, push: Array, gravity: float, goal: float) -> tuple:
    """The car of Moore (1990), and whether it has arrived."""
    position, speed = state
    speed = (speed + push - gravity * cos(3 * position)).clip(-0.07, 0.07)
    position = (position + speed).clip(-1.2, 0.6)
    speed *= position > -1.2  # The wall stops it.
    return jnp.array([position, speed]), (position >= goal) & (speed >= 0)


def mountain_car(c: Any, state: Array, action: Array) -> tuple:
    state, has_arrived = roll(state, (action - 1) * c.force, c.gravity, 0.5)
    return state, -1, has_arrived


def continuous_car(c: Any, state: Array, action: Array) -> tuple:
    """It pays for the action as that was before clipping."""
    state, has_arrived = roll(state, action.clip(-1, 1) * c.power, 0.0025, 0.45)
    return state, 100 * has_arrived - 0.1 * action**2, has_arrived


def pendulum(c: Any, state: Array, action: Array) -> tuple:
    """A rod on a hinge. At the angle 0 it stands upright."""
    angle, spin = state
    angle = (angle + pi) % tau - pi
    torque = action.clip(-2, 2)
    cost = angle**2 + 0.1 * spin**2 + 0.001 * torque**2
    spin = (spin + 3 * c.dt / c.l * (c.g / 2 * sin(angle) + torque / (c.m * c.l))).clip(-8, 8)
    return jnp.array([angle + c.dt * spin, spin]), -cost, False


class Classic(NamedTuple):
    step: Any  # one of the functions above
    constants: str  # which can be changed, under Gymnasium's names for them
    start: Any  # the least and the greatest first state
    angles: int = 0  # so many numbers of the state are observed as a cosine and a sine


VALLEY = [-0.6, 0], [-0.4, 0]
CLASSIC = {
    "CartPole-v1": Classic(cart_pole, "gravity masscart masspole length force_mag tau", ([-0.05] * 4, 0.05)),
    "Acrobot-v1": Classic(acrobot, "dt", ([-0.1] * 4, 0.1), 2),
    "MountainCar-v0": Classic(mountain_car, "force gravity", VALLEY),
    "MountainCarContinuous-v0": Classic(continuous_car, "power", VALLEY),
    "Pendulum-v1": Classic(pendulum, "g m l dt", ([-pi, -1], [pi, 1]), 1),
}


def is_gymnasiums(env_id: str) -> Any:
    """A user may have registered another task under one of these ids."""
    spec = gym.spec(env_id)
    return "gymnasium.envs.classic_control" in str(spec.entry_point) and spec.max_episode_steps and not spec.kwargs


def open_classic(env_id: str) -> JaxEnv:
    task = CLASSIC[env_id]
    twin: Any = gym.make(env_id, render_mode="rgb_array").unwrapped
    constants = {name: getattr(twin, name) for name in task.constants.split()}
    limit: Any = gym.spec(env_id).max_episode_steps
    low, high = map(jnp.float32, task.start)

    def observe(state: Array) -> Array:
        return jnp.hstack([*(f(x) for x in state[: task.angles] for f in (cos, sin)), state[task.angles :]])

    def reset(key: Array, _: Changes) -> Moment:
        state = random.uniform(key, low.shape, "float32", low, high)
        return Moment(observe(state), state)

    def step(_: Array, state: Array, action: Array, number: Array, changes: Changes) -> tuple[Array, Outcome]:
        state, reward, ends = task.step(SimpleNamespace(**constants | changes), state, jnp.float32(action).squeeze())
        return state, Outcome(observe(state), jnp.float32(reward), ends, number >= limit, {"elapsed_step": number})

    def draw(states: list[Array]) -> Any:
        twin.reset()
        for state in states:
            twin.state = state.tolist()
            yield twin.render()

    return JaxEnv(
        reset,
        step,
        partial(getattr, SimpleNamespace(**constants)),
        twin.action_space,
        twin.observation_space,
        limit,
        draw,
    )
