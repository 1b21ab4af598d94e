"""Released functions whose work the harness now does in another way."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from cleanrl_utils.harness import checks
from cleanrl_utils.harness.envpool_envs import envpool_families, envpool_simulator
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.loops import Metrics, Total, for_range
from cleanrl_utils.harness.python_envs import gymnasium_simulator
from cleanrl_utils.harness.run import TrainingRun


def open_envpool(env_id: str, seeds: list[int], kwargs: dict[str, Any]) -> tuple[Any, Any, Any, Callable]:
    simulator = envpool_simulator(env_id, seeds, kwargs)
    return simulator.pool, simulator.first_obs, simulator.handle, simulator.step


def open_gymnasium(env_id: str, seeds: list[int], kwargs: dict[str, Any]) -> tuple[Any, Any, Any, Callable]:
    simulator = gymnasium_simulator(env_id, seeds, kwargs)
    return simulator.pool, simulator.first_obs, simulator.handle, simulator.step


def is_procgen(env_id: str) -> bool:
    return envpool_families()[env_id] == "envpool.procgen"


def check_replay_args(args: Any, train_frequency: int = 1) -> None:
    """A budget need no longer reach the first update, which `train_frequency` placed."""
    checks.check_replay_args(args)


def check_run_args(args: RunArgs) -> None:
    RunArgs.__post_init__(args)


class ArrayTotal(Total):
    """A total that can be summed over steps, as the released array of two numbers could."""

    def sum(self, axis: int) -> Total:
        return Total(self.amount.sum(axis), self.times.sum(axis))


def repeat(times: Array, update: Callable, state: Any) -> tuple[Any, Metrics]:
    state, totals = for_range(0, times.astype(int), update, state)
    return state, {tag: ArrayTotal(*total) for tag, total in totals.items()}


def means(totals: Metrics) -> Metrics:
    return {tag: amount / times for tag, (amount, times) in jax.device_get(totals).items() if times}


def abandon_phase_if_signalled(run: TrainingRun) -> None:
    run.stop_if_signalled(save=False)
