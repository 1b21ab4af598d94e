"""What lets one compiled program play all of a run's evaluations, though each opens new environments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class Reuse:
    """For the simulators that one `Envs` opens. They are told apart by their order."""

    def __init__(self) -> None:
        self.host_steps: list[Callable] = []  # of the simulators that are open now
        self.kept: dict[str, Any] = {}
        self.is_in_use = False  # whether compiled code has been built on any of this

    @contextmanager
    def opening(self) -> Iterator[None]:
        self.host_steps = []
        token = REUSE.set(self)
        try:
            yield
        finally:
            REUSE.reset(token)


REUSE: ContextVar[Reuse | None] = ContextVar("reuse", default=None)


def relayed(host_step: Callable) -> Callable:
    """`host_step`. For an evaluation, a function that calls it, and later those of the simulators in its place."""
    reuse = REUSE.get()
    if reuse is None:
        return host_step
    place = len(reuse.host_steps)
    reuse.host_steps.append(host_step)

    def step(action: Any) -> Any:
        reuse.is_in_use = True
        return reuse.host_steps[place](action)

    return step


def kept(name: str, make: Callable[[], Any]) -> Any:
    """`make()`, which only the first of a run's evaluations calls."""
    reuse = REUSE.get()
    if reuse is None:
        return make()
    if name not in reuse.kept:
        reuse.kept[name] = make()
    reuse.is_in_use = True
    return reuse.kept[name]
