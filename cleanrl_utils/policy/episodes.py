"""Letting a trained agent play, and keeping what its simulator showed, took and paid."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np

from cleanrl_utils.harness.envs import Simulator
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.simulators.override import as_opened
from cleanrl_utils.harness.simulators.python.global_seeds import seeded_globals
from cleanrl_utils.harness.simulators.python.pool import hold_failures, raise_failure
from cleanrl_utils.harness.spaces import action_scale, float32_bounds
from cleanrl_utils.policy.loading import LoadedAgent
from cleanrl_utils.policy.one_agent import TrainedPolicy


class Played(NamedTuple):
    """One episode. It has one more observation than it has steps."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool  # Otherwise a time limit or the end of the recording cut it off.


def open_simulator_of(agent: LoadedAgent, seed: int) -> Simulator:
    """One copy of the task that it was trained on, beneath the script's own preprocessing."""
    require(not agent.is_game, "this run has several agents, and a Minari data set has one")
    with agent.own_modules():
        envs = agent.evaluator.make_envs(agent.args, [seed])
    simulator = as_opened(envs)
    if not simulator:
        envs.pool.close()
        raise UserError("this run's script opens its games itself, so they cannot be recorded")
    return simulator


def add_noise(space: gym.Space, action: Any, noise: float, rng: np.random.Generator) -> Any:
    """To a batch of one action."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start) + rng.integers(int(space.n), size=1) if rng.random() < noise else action
    is_real = isinstance(space, gym.spaces.Box) and space.low.dtype.kind == "f"
    require(is_real, f"--noise needs Discrete actions or a Box of real numbers, and not {space}")
    assert isinstance(space, gym.spaces.Box)
    low, high = float32_bounds(space)
    noisy = action.ravel() + noise * action_scale(low, high).radius * rng.standard_normal(len(low), np.float32)
    return noisy.astype(np.float32).clip(low, high).astype(action.dtype).reshape(action.shape)


def stepper(simulator: Simulator) -> Callable[[Any], Any]:
    """From a batch of one action to its `Outcome`, in NumPy's arrays."""
    takes_numpy = simulator.backend == "envpool" and simulator.handle is None
    compiled = simulator.step if takes_numpy else jax.jit(simulator.step)
    handle = simulator.handle
    hold_failures(simulator.pool)

    def step(action: Any) -> Any:
        nonlocal handle
        handle, outcome = compiled(handle, action)
        outcome = jax.tree.map(np.array, outcome._replace(info={}))
        raise_failure(simulator.pool)
        return outcome

    return step


def play(
    agent: LoadedAgent, num_steps: int, noise: float, env_seed: int, policy_seed: int
) -> Generator[Played, None, None]:
    """Episodes of `num_steps` transitions in all."""
    rng = np.random.default_rng(policy_seed)
    policy = TrainedPolicy(agent, policy_seed)
    require(not (noise and policy.mask_faults), "--noise would take actions that this agent's masks forbid")
    space = agent.spaces.action
    with seeded_globals(env_seed), closing((simulator := open_simulator_of(agent, env_seed)).pool):
        step = stepper(simulator)
        observations = [jax.tree.map(np.array, simulator.first_obs)]
        actions = []
        rewards = []
        for count in range(1, num_steps + 1):
            action = policy.act(observations[-1], batch=(1,))
            action = add_noise(space, action, noise, rng) if noise else action
            outcome = step(action)
            observations.append(outcome.obs)
            actions.append(action)
            rewards.append(outcome.reward)
            if outcome.terminated or outcome.truncated or count == num_steps:
                yield Played(joined(observations), joined(actions), joined(rewards), bool(outcome.terminated))
                observations = [step(action).obs]  # This step only resets.
                actions = []
                rewards = []
                policy.reset()


def joined(batches: list[Any]) -> Any:
    return jax.tree.map(lambda *rows: np.concatenate(rows), *batches)
