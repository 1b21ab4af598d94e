"""Copies of an environment that compiled code can step, whichever library they come from.

They reset on the step after an episode ends. So an episode's last step returns its true final observation, and the
next step ignores its action, pays 0 and is no transition.
"""

import copy
import math
from collections import namedtuple
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.simulators.python.pool import PythonPool

NO_SIMULATOR = "none"  # the backend of environments that only show their spaces
SEEDS_AXIS = "seeds"  # of the devices, when a run's seeds are spread over several
OUTSIDE_RUN_JIT = "the seeds are on several devices: step these environments under run.jit, or pass --no-spread-seeds"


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


NO_EPISODES = Episodes(over=np.zeros((0, 1), bool), returns=np.zeros((0, 1)), lengths=np.zeros((0, 1), int))


class StepLogs(NamedTuple):
    """What a step has for the logs beside its reward. The arrays are shaped like the reward."""

    logged: dict[str, Any]  # the values from `info` that the flags ask for
    faults: dict[str, Any]  # a message -> where it holds
    agent_returns: dict[str, Any]  # in a game, each agent's so far in this episode; NaN if it has not played in it


NO_LOGS = StepLogs(logged={}, faults={}, agent_returns={})


def with_logs_field(plain: Any) -> Any:
    return namedtuple(f"{plain.__name__}WithLogs", [*plain._fields, "logs"])


# A step that has something for the logs is one field longer. A script passes that field on without naming it.
TimestepWithLogs = with_logs_field(Timestep)
EpisodesWithLogs = with_logs_field(Episodes)
STEP_LOGS = "values for the logs"  # their key in an `Outcome`'s info


def logs_of(steps: Timestep | Episodes) -> StepLogs:
    logs = getattr(steps, "logs", None)
    return logs if isinstance(logs, StepLogs) else NO_LOGS


class Outcome(NamedTuple):
    """A step as Gymnasium has it."""

    obs: Any
    reward: Array
    terminated: Array
    truncated: Array
    info: dict[str, Any]


class SpacesOnly(NamedTuple):
    """The `pool` of a simulator that has none of its own to show."""

    single_observation_space: Any
    single_action_space: Any
    close: Callable[[], None] = lambda: None


class Simulator(NamedTuple):
    """What the adapter of a library gives."""

    backend: str
    pool: Any  # has `single_observation_space`, `single_action_space` and `close`
    first_obs: Any
    handle: Any
    step: Callable[[Any, Any], tuple[Any, Outcome]]  # of the handle and the actions; it can be jitted
    render: Callable[[int], Any]  # an image of one copy
    left_out: Sequence[str] = ()  # the parts of the environment's observation that the agent does not see
    mask_source: str = ""  # where the action mask came from, if it was moved into the observation
    set_params: Callable[[Any, dict[str, Any]], Any] | None = None  # changes a JAX task's parameters in a handle
    draw: Callable[[list[Any]], Any] | None = None  # a JAX task's `render`: from some of its states, an image of each
    time_limit: float = math.inf  # the most steps in an episode, if the environment declares that
    offered_mask: str = ""  # where a Python environment has an action mask that is not in its observation
    seen_space: Any = None  # the observation space that the agent goes by, if that is not the pool's
    can_spread: Callable[[], bool] = lambda: False  # whether from now on each device could step some of the copies
    threads: Collection[int] = ()  # those that step the copies, if the library has its own
    reference_scores: Sequence[float] | None = None  # the returns that a data set counts as 0 and as 100 in it
    opened: Any = None  # this simulator as it was opened, before anything was added to it


class VectorEnvs:
    """One copy of an environment per seed. A script's `Envs` adds its preprocessing."""

    remarks: Sequence[str] = ()  # lines that a run prints when it starts

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.backend = simulator.backend
        self.pool = simulator.pool
        self.first_obs = simulator.first_obs
        self.handle = simulator.handle
        self.raw_step = simulator.step

    @property
    def observation_space(self) -> Any:
        seen_space = self.simulator.seen_space
        return self.pool.single_observation_space if seen_space is None else seen_space

    @property
    def action_space(self) -> Any:
        return self.pool.single_action_space

    def step(self, handle: Any, action: Any) -> tuple[Any, Timestep]:
        is_repeated = self.backend != "jax" and any(map(is_on_several_devices, jax.tree.leaves(action)))
        require(not is_repeated, OUTSIDE_RUN_JIT)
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
        return TimestepWithLogs(*timestep, outcome.info[STEP_LOGS]) if STEP_LOGS in outcome.info else timestep

    def render(self, index: int = 0) -> np.ndarray:
        return self.simulator.render(index)

    def get_attr(self, name: str, indices: Sequence[int] | None = None) -> list[Any]:
        """An attribute of each copy of a Python environment, or of the copies at `indices`."""
        return self.python_pool().call_each("get_attr", (name,), indices)

    def set_attr(self, name: str, value: Any, indices: Sequence[int] | None = None) -> None:
        """Give each copy, or each of those at `indices`, this whole value. The attribute must exist."""
        self.python_pool().call_each("set_attr", (name, value), indices)

    def env_method(self, name: str, *arguments: Any, indices: Sequence[int] | None = None, **named: Any) -> list[Any]:
        """Call a method of each copy, or of those at `indices`, and return the results."""
        return self.python_pool().call_each("call", (name, arguments, named), indices)

    def python_pool(self) -> PythonPool:
        if not isinstance(self.pool, PythonPool):
            fix = "use envs.set_params" if self.backend == "jax" else "pass --env-backend gymnasium"
            raise UserError(f"environments on the backend {self.backend} have no attributes or methods: {fix}")
        jax.effects_barrier()  # A compiled iteration may still be stepping them.
        return self.pool

    def set_params(self, env_state: EnvState, **values: Any) -> EnvState:
        """`env_state`, from which on a JAX task has these parameters. Each is one value, or one for each copy."""
        if self.simulator.set_params is None:
            raise UserError(f"envs.set_params needs a task written in JAX, not on {self.backend}: use envs.set_attr")
        return self.simulator.set_params(env_state, values)

    def share(self, index: Array, num_seeds: int, per_device: int) -> Self:
        """The copies of one of several seeds, for use under a `vmap` over those of one device."""
        own = copy.copy(self)
        has_rows = self.backend == "jax"  # Its handle is the state of each copy. Any other is the pool's address.
        own.first_obs = jax.tree.map(lambda x: by_seed(x, num_seeds)[index], self.first_obs)
        if has_rows:
            own.handle = jax.tree.map(lambda x: by_seed(x, num_seeds)[index], self.handle)
        own.raw_step = step_together(self.raw_step, per_device, has_rows)
        return own


def is_on_several_devices(x: Any) -> bool:
    """True outside `shard_map` for what derives from a spread state. Each device would step the same simulator."""
    return isinstance(x, Array) and SEEDS_AXIS in jax.typeof(x).sharding.mesh.auto_axes


def by_seed(rows: Array, num_seeds: int) -> Array:
    return jnp.asarray(rows).reshape(num_seeds, len(rows) // num_seeds, *rows.shape[1:])


def step_together(step: Callable, num_seeds: int, handle_has_rows: bool) -> Callable:
    """One seed's part of `step`. Under `vmap` over the seeds, it steps all their copies in a single call."""

    def stack(x: Array) -> Array:
        return jnp.broadcast_to(x, (num_seeds, *x.shape))

    def step_all(handles: Any, actions: Any) -> Any:
        handle = jax.tree.map(lambda x: lax.collapse(x, 0, 2) if handle_has_rows else x[0], handles)
        # A seed that has diverged plays on, unlogged, and must not crash the others' simulator.
        handle, outcome = step(handle, jax.tree.map(lambda x: jnp.nan_to_num(lax.collapse(x, 0, 2)), actions))
        handles = jax.tree.map(lambda x: by_seed(x, num_seeds) if handle_has_rows else stack(x), handle)
        return handles, jax.tree.map(lambda x: by_seed(x, num_seeds), outcome)

    @custom_vmap
    def step_one(handle: Any, action: Any) -> Any:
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


def advance(envs: Any, now: EnvState, action: Any) -> tuple[EnvState, Timestep, Episodes]:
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
    is_by_agent = timestep.terminated.ndim > timestep.episode_over.ndim
    after = now._replace(
        obs=timestep.obs,
        resetting=timestep.episode_over if is_by_agent else timestep.terminated | timestep.truncated,
        episode_return=episodes.returns * ~episodes.over,
        episode_length=episodes.lengths * ~episodes.over,
    )
    logs = logs_of(timestep)
    return after, EpisodesWithLogs(*episodes, logs) if any(logs) else episodes


def with_faults(episodes: Episodes, faults: dict[str, Array]) -> Episodes:
    """Where one of these messages holds, the run stops with it."""
    logs = logs_of(episodes)
    logs = logs._replace(faults=logs.faults | faults)
    return EpisodesWithLogs(episodes.over, episodes.returns, episodes.lengths, logs)


def step_logs(outcome: Outcome) -> StepLogs:
    return outcome.info.get(STEP_LOGS, NO_LOGS)


def with_logs(outcome: Outcome, **more: dict[str, Any]) -> Outcome:
    """With these added to the fields of its `StepLogs`."""
    logs = step_logs(outcome)
    logs = logs._replace(**{name: getattr(logs, name) | values for name, values in more.items()})
    return outcome._replace(info=dict(outcome.info) | {STEP_LOGS: logs})


def without_parts(simulator: Simulator, names: Sequence[str]) -> Simulator:
    """The simulator, with these parts dropped from its dictionary of observations, if it has them."""
    space = simulator.pool.single_observation_space
    dropped = [name for name in names if isinstance(space, gym.spaces.Dict) and name in space.keys()]
    if not dropped:
        return simulator

    def drop(parts: Any) -> dict[str, Any]:
        return {name: part for name, part in parts.items() if name not in dropped}

    def step(handle: Any, action: Any) -> tuple[Any, Outcome]:
        handle, outcome = simulator.step(handle, action)
        return handle, outcome._replace(obs=drop(outcome.obs))

    pool = SpacesOnly(gym.spaces.Dict(drop(space)), simulator.pool.single_action_space, simulator.pool.close)
    left_out = [f"obs[{name!r}]" for name in dropped]
    return simulator._replace(pool=pool, first_obs=drop(simulator.first_obs), step=step, left_out=left_out)


def with_info(simulator: Simulator, keys: Sequence[str]) -> Simulator:
    """The simulator, with these keys of each step's `info` among its values for the logs."""

    def number(outcome: Outcome, key: str) -> Any:
        offered = [name for name, x in outcome.info.items() if getattr(x, "size", 0) == outcome.reward.size]
        require(key in offered, f"--log-info {key}: the numbers in this environment's info are {offered}")
        return outcome.info[key].reshape(-1).astype(jnp.float32)

    def step(handle: Any, action: Any) -> tuple[Any, Outcome]:
        handle, outcome = simulator.step(handle, action)
        return handle, with_logs(outcome, logged={key: number(outcome, key) for key in keys})

    return simulator._replace(step=step) if keys else simulator
