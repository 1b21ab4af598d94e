"""The iterations that have been recorded, and are yet to be logged.

JAX returns from a compiled call before the work is done. If Python waited for each short iteration, logged it and then
started the next, the device would stand idle in between. So those are logged a few at a time, while later ones run.
"""

from typing import Any, NamedTuple

import jax
from jax import Array

from cleanrl_utils.harness.envs import Episodes
from cleanrl_utils.harness.loops import Metrics
from cleanrl_utils.harness.memory import size_in_bytes
from cleanrl_utils.harness.system.cores import SHORT_ITERATION

AHEAD = 2  # the most iterations that may still be unfinished when the loop goes on. A signal waits for them.
MOST_AT_ONCE = 8
LARGE_STATE = 20_000_000  # bytes. Each iteration that waits keeps its state, apart from what has been donated.


class Iteration(NamedTuple):
    first_step: int
    steps: int
    state: Any
    episodes: Episodes
    metrics: Metrics

    def can_wait(self, env_state: Any) -> bool:
        """Not if the next iteration could change what it logs: a NumPy array, or a part of a state that is donated."""
        carried = set(map(id, jax.tree.leaves((self.state, env_state))))
        logged = jax.tree.leaves((self.episodes, list(self.metrics.values())))
        return all(isinstance(x, Array | int | float) and id(x) not in carried for x in logged)


class Backlog:
    def __init__(self) -> None:
        self.waiting: list[Iteration] = []
        self.at_once = 0  # how many are logged together. With 0, none waits.
        self.can_wait = False
        self.last_state: Any = None
        self.kept_bytes: int | None = None  # of a state, once the next iteration has begun

    def note(self, seconds: float) -> None:
        """Take note of how long an iteration took."""
        self.at_once = min(int(SHORT_ITERATION / max(seconds, 1e-9)), MOST_AT_ONCE)

    def add(self, iteration: Iteration, env_state: Any) -> None:
        if self.at_once and self.kept_bytes is None:
            arrays = [x for x in jax.tree.leaves(self.last_state) if isinstance(x, Array)]
            self.kept_bytes = size_in_bytes([x for x in arrays if not x.is_deleted()])
        self.waiting.append(iteration)
        self.can_wait = self.at_once > 0 and (self.kept_bytes or 0) < LARGE_STATE and iteration.can_wait(env_state)
        self.last_state = iteration.state

    def due(self, everything: bool = False) -> list[Iteration]:
        """Take out those to log now, which have finished."""
        waits = self.can_wait and not everything
        count = len(self.waiting) - AHEAD if waits else len(self.waiting)
        if count > 0:
            jax.block_until_ready(self.waiting[count - 1].episodes.over)
        if waits and count < self.at_once:
            return []
        due, self.waiting = self.waiting[:count], self.waiting[count:]
        return due

    def state_after(self, iteration: Iteration) -> Any:
        """If that has been donated, the last one stands for it. Weights that were not finite stay so."""
        return next((state for state in (iteration.state, self.last_state) if not is_used_up(state)), None)


def is_used_up(tree: Any) -> bool:
    """Whether it has been donated to a compiled function."""
    return any(isinstance(x, Array) and x.is_deleted() for x in jax.tree.leaves(tree))
