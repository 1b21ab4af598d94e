"""Carrying values from `info` to the logs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from cleanrl_utils.harness.envs import NOTES, Notes, Outcome, Simulator
from cleanrl_utils.harness.errors import require


def with_notes(outcome: Outcome, **more: dict[str, Any]) -> Outcome:
    notes = outcome.info.get(NOTES, Notes(logged={}, faults={}))
    return outcome._replace(info=outcome.info | {NOTES: notes._replace(**more)})


def with_info(simulator: Simulator, keys: Sequence[str]) -> Simulator:
    """The simulator, with these keys of each step's `info` in its notes."""

    def number(outcome: Outcome, key: str) -> Any:
        offered = [name for name, x in outcome.info.items() if getattr(x, "size", 0) == outcome.reward.size]
        require(key in offered, f"--log-info {key}: the numbers in this environment's info are {offered}")
        return outcome.info[key].reshape(-1).astype(jnp.float32)

    def step(handle: Any, action: Any) -> tuple[Any, Outcome]:
        handle, outcome = simulator.step(handle, action)
        return handle, with_notes(outcome, logged={key: number(outcome, key) for key in keys})

    return simulator._replace(step=step) if keys else simulator
