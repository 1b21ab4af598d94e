"""The iterations that have been recorded, and are yet to be logged.

JAX returns from a compiled call before the work is done. If Python waited for each short iteration, logged it and then
started the next, the device would stand idle in between. So those are logged a few at a time, while later ones run.
"""

from typing import Any, NamedTuple

import jax
from jax import Array

from cleanrl_utils.harness.envs import Episodes
from cleanrl_utils.harness.loops import Metrics
from cleanrl_utils.harness.system.cores import SHORT_ITERATION

MOST_AT_ONCE = 8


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
        self.at_once = 0  # how many are logged together, while as many run. With 0, none waits.
        self.can_wait = False
        self.last_state: Any = None

    def note(self, seconds: float) -> None:
        """Take note of how long an iteration took."""
        self.at_once = min(int(SHORT_ITERATION / max(seconds, 1e-9)), MOST_AT_ONCE)

    def add(self, iteration: Iteration, env_state: Any) -> None:
        self.waiting.append(iteration)
        self.can_wait = self.at_once > 0 and iteration.can_wait(env_state)
        self.last_state = iteration.state

    def due(self, everything: bool = False) -> list[Iteration]:
        """Take out those to log now."""
        if everything or not self.can_wait:
            count = len(self.waiting)
        else:
            count = len(self.waiting) - self.at_once if len(self.waiting) >= 2 * self.at_once else 0
        due, self.waiting = self.waiting[:count], self.waiting[count:]
        return due

    def state_after(self, iteration: Iteration) -> Any:
        """If that has been donated, the last one stands for it. Weights that were not finite stay so."""
        return next((state for state in (iteration.state, self.last_state) if not is_used_up(state)), None)


def is_used_up(tree: Any) -> bool:
    """Whether it has been donated to a compiled function."""
    return any(isinstance(x, Array) and x.is_deleted() for x in jax.tree.leaves(tree))
