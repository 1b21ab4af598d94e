"""Building a script's `Envs` on a simulator of our choosing, to use its preprocessing without opening anything."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from cleanrl_utils.harness.envs import Simulator

STAND_IN: ContextVar[Simulator | None] = ContextVar("stand_in", default=None)


def replaceable(open_one: Callable[..., Simulator]) -> Callable[..., Simulator]:
    """For the functions by which scripts open simulators."""

    @wraps(open_one)
    def open_or_replace(*arguments: Any, **options: Any) -> Simulator:
        simulator = STAND_IN.get() or open_one(*arguments, **options)
        return simulator._replace(opened=simulator)

    return open_or_replace


@contextmanager
def standing_in(simulator: Simulator | None) -> Iterator[None]:
    token = STAND_IN.set(simulator)
    try:
        yield
    finally:
        STAND_IN.reset(token)


def as_opened(envs: Any) -> Simulator | None:
    """The simulator under these environments, if the harness opened it."""
    return envs.simulator.opened if hasattr(envs, "simulator") else None
