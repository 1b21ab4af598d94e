"""Building a script's `Envs` on a simulator of our choosing, to use its preprocessing without opening anything."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from cleanrl_utils.harness.envs import Simulator

Opener = Callable[[list[int]], Simulator]  # from the seeds of the copies
OVERRIDE: ContextVar[Opener | None] = ContextVar("override", default=None)


def overridable(open_one: Callable[..., Simulator]) -> Callable[..., Simulator]:
    """For the functions by which scripts open simulators. Their second argument is the seeds."""

    @wraps(open_one)
    def open_or_override(task: Any, seeds: list[int], *arguments: Any, **options: Any) -> Simulator:
        override = OVERRIDE.get()
        simulator = override(seeds) if override else open_one(task, seeds, *arguments, **options)
        return simulator._replace(opened=simulator)

    return open_or_override


@contextmanager
def overriding(opener: Opener | None) -> Iterator[None]:
    token = OVERRIDE.set(opener)
    try:
        yield
    finally:
        OVERRIDE.reset(token)


def as_opened(envs: Any) -> Simulator | None:
    """The simulator under these environments, if the harness opened it."""
    return envs.simulator.opened if hasattr(envs, "simulator") else None
