"""Copies of an environment that compiled code can step, whichever library they come from.

They reset on the step after an episode ends. So an episode's last step returns its true final observation, and the
next step ignores its action, pays 0 and is no transition.
"""

import copy
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap


class Timestep(NamedTuple):
    """What the environments answer to one action each. Every field is [envs, ...]."""

    obs: Any
    reward: Array  # what the learner is paid
    terminated: Array  # the task ended: nothing more can be earned
    truncated: Array  # a time limit struck, though the task would go on
    raw_reward: Array  # what the logs add up
    episode_over: Array  # where the logs end an episode


class EnvState(NamedTuple):
    """Where play stands between two steps. The arrays are [envs, ...]."""

    handle: Any  # handed from step to step, so that XLA keeps them in order
    obs: Any
    resetting: Array  # the last step ended an episode, so the next one only resets
    episode_return: Array
    episode_length: Array


class Episodes(NamedTuple):
    """The running totals after each step of a rollout, [steps, envs]. Where `over` is true they are an episode's."""

    over: Any
    returns: Any
    lengths: Any


class Notes(NamedTuple):
    """What a step has for the logs beside its reward. The arrays are shaped like the reward."""

    logged: dict[str, Any]  # the values from `info` that the flags ask for
    faults: dict[str, Any]  # a message -> where it holds


def with_notes_field(plain: Any) -> Any:
    return namedtuple(f"Noted{plain.__name__}", [*plain._fields, "notes"])


# Steps that have notes are one field longer, and a script hands them on unawares.
NotedTimestep = with_notes_field(Timestep)
NotedEpisodes = with_notes_field(Episodes)
NOTES = "notes for the logs"  # their key in an `Outcome`'s info


def notes_of(steps: Timestep | Episodes) -> Notes:
    notes = getattr(steps, "notes", None)
    return notes if isinstance(notes, Notes) else Notes(logged={}, faults={})


class Outcome(NamedTuple):
    """A step as Gymnasium has it."""

    obs: Any
    reward: Array
    terminated: Array
    truncated: Array
    info: dict[str, Any]


class Simulator(NamedTuple):
    """What the adapter of a library gives."""

    backend: str
    pool: Any  # has `single_observation_space`, `single_action_space` and `close`
    first_obs: Any
    handle: Any
    step: Callable[[Any, Any], tuple[Any, Outcome]]  # of the handle and the actions; it can be jitted
    render: Callable[[int], Any]  # a picture of one copy
    opened: Any = None  # this simulator as it was opened, before anything was added to it


class VectorEnvs:
    """One copy of an environment per seed. A script's `Envs` adds its preprocessing."""

    remarks: Sequence[str] = ()  # for a run to say when it starts

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.backend = simulator.backend
        self.pool = simulator.pool
        self.first_obs = simulator.first_obs
        self.handle = simulator.handle
        self.raw_step = simulator.step

    @property
    def observation_space(self) -> Any:
        return self.pool.single_observation_space

    @property
    def action_space(self) -> Any:
        return self.pool.single_action_space

    def step(self, handle: Any, action: Array) -> tuple[Any, Timestep]:
        handle, outcome = self.raw_step(handle, action)
        return handle, self.timestep(outcome)

    def timestep(self, outcome: Outcome) -> Timestep:
        timestep = Timestep(
            obs=outcome.obs,
            reward=outcome.reward,
            terminated=outcome.terminated,
            truncated=outcome.truncated,
            raw_reward=outcome.reward,
            episode_over=outcome.terminated | outcome.truncated,
        )
        return NotedTimestep(*timestep, outcome.info[NOTES]) if NOTES in outcome.info else timestep

    def render(self, index: int = 0) -> np.ndarray:
        return self.simulator.render(index)

    def share(self, index: Array, num_seeds: int) -> Self:
        """The copies of one of several seeds, for use under `vmap`."""
        own = copy.copy(self)
        has_rows = self.backend == "jax"  # Its handle is the state of each copy. Any other is the pool's address.
        own.first_obs = jax.tree.map(lambda x: by_seed(x, num_seeds)[index], self.first_obs)
        if has_rows:
            own.handle = jax.tree.map(lambda x: by_seed(x, num_seeds)[index], self.handle)
        own.raw_step = step_together(self.raw_step, num_seeds, has_rows)
        return own


def by_seed(rows: Array, num_seeds: int) -> Array:
    return jnp.asarray(rows).reshape(num_seeds, len(rows) // num_seeds, *rows.shape[1:])


def step_together(step: Callable, num_seeds: int, handle_has_rows: bool) -> Callable:
    """One seed's part of `step`. Under `vmap` over the seeds, it steps all their copies in a single call."""

    def stack(x: Array) -> Array:
        return jnp.broadcast_to(x, (num_seeds, *x.shape))

    def step_all(handles: Any, actions: Array) -> Any:
        handle = jax.tree.map(lambda x: lax.collapse(x, 0, 2) if handle_has_rows else x[0], handles)
        # A seed that has diverged plays on, unlogged, and must not crash the others' simulator.
        handle, outcome = step(handle, jnp.nan_to_num(lax.collapse(actions, 0, 2)))
        handles = jax.tree.map(lambda x: by_seed(x, num_seeds) if handle_has_rows else stack(x), handle)
        return handles, jax.tree.map(lambda x: by_seed(x, num_seeds), outcome)

    @custom_vmap
    def step_one(handle: Any, action: Array) -> Any:
        """Traced for its shapes, and then replaced by the rule below."""
        return jax.tree.map(lambda x: x[0], step_all(*jax.tree.map(stack, (handle, action))))

    @step_one.def_vmap
    def rule(_: int, stacked: list[Any], *arguments: Any) -> Any:
        inputs = jax.tree.map(lambda is_stacked, x: x if is_stacked else stack(x), stacked, list(arguments))
        results = step_all(*inputs)
        return results, jax.tree.map(lambda _: True, results)

    return step_one


def first_env_state(envs: Any) -> EnvState:
    copies = len(jax.tree.leaves(envs.first_obs)[0])
    return EnvState(
        handle=envs.handle,
        obs=envs.first_obs,
        resetting=jnp.zeros(copies, bool),
        episode_return=jnp.zeros(copies),
        episode_length=jnp.zeros(copies, int),
    )


def advance(envs: Any, now: EnvState, action: Array) -> tuple[EnvState, Timestep, Episodes]:
    """Step every copy: where play then stands, what they answered, and the totals for the logs."""
    handle, timestep = envs.step(now.handle, action)
    after, episodes = tally(now._replace(handle=handle), timestep)
    return after, timestep, episodes


def tally(now: EnvState, timestep: Timestep) -> tuple[EnvState, Episodes]:
    """Where play stands after `timestep`, and the totals for the logs. It takes NumPy's arrays too."""
    episodes = Episodes(
        over=timestep.episode_over,
        returns=now.episode_return + timestep.raw_reward,
        lengths=now.episode_length + ~now.resetting,
    )
    after = now._replace(
        obs=timestep.obs,
        resetting=timestep.terminated | timestep.truncated,
        episode_return=episodes.returns * ~episodes.over,
        episode_length=episodes.lengths * ~episodes.over,
    )
    notes = notes_of(timestep)
    return after, NotedEpisodes(*episodes, notes) if notes.logged or notes.faults else episodes
