"""An iteration that has been recorded, and is yet to be logged.

JAX returns from a compiled call before the work is done. If Python waited for each short iteration, logged it and then
started the next, the device would stand idle in between. So such an iteration is logged while the next one runs.
"""

from typing import Any, NamedTuple

import jax
from jax import Array

from cleanrl_utils.harness.envs import Episodes
from cleanrl_utils.harness.loops import Metrics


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


def is_used_up(tree: Any) -> bool:
    """Whether it has been donated to a compiled function."""
    return any(isinstance(x, Array) and x.is_deleted() for x in jax.tree.leaves(tree))
