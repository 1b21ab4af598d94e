"""Building a script's `Envs` on a simulator of our choosing, to use its preprocessing without opening anything."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from cleanrl_utils.harness.envs import Simulator
from cleanrl_utils.harness.pictures import differ_in_scale

Opener = Callable[[list[int]], Simulator]  # from the seeds of the copies
OVERRIDE: ContextVar[Opener | None] = ContextVar("override", default=None)
TRAINED_SPACE: ContextVar[Any] = ContextVar("trained_space", default=None)


def overridable(open_one: Callable[..., Simulator]) -> Callable[..., Simulator]:
    """For the functions by which scripts open simulators. Their second argument is the seeds."""

    @wraps(open_one)
    def open_or_override(task: Any, seeds: list[int], *arguments: Any, **options: Any) -> Simulator:
        override = OVERRIDE.get()
        simulator = override(seeds) if override else open_one(task, seeds, *arguments, **options)
        trained = TRAINED_SPACE.get()
        if trained is not None and differ_in_scale(simulator.pool.single_observation_space, trained):
            simulator = simulator._replace(seen_space=trained)
        return simulator._replace(opened=simulator)

    return open_or_override


@contextmanager
def overriding(opener: Opener | None) -> Iterator[None]:
    token = OVERRIDE.set(opener)
    try:
        yield
    finally:
        OVERRIDE.reset(token)


@contextmanager
def scaling_as(trained_space: Any) -> Iterator[None]:
    """Meanwhile, images are scaled by the bounds that an agent was trained with, whatever a test set declares."""
    token = TRAINED_SPACE.set(trained_space)
    try:
        yield
    finally:
        TRAINED_SPACE.reset(token)


def as_opened(envs: Any) -> Simulator | None:
    """The simulator under these environments, if the harness opened it."""
    return envs.simulator.opened if hasattr(envs, "simulator") else None
