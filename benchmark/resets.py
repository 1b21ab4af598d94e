"""Time random play of a JAX task, in turn with the same steps in which no copy is reset.

python -m benchmark.resets     # needs the extra `craftax`, and about 3 minutes
"""

import statistics
import time
from typing import Any

import jax
import tyro
from jax import Array, lax

from cleanrl_utils.harness.backends import open_backend
from cleanrl_utils.harness.simulators.task import Task

STEPS = 100  # in one timing
WARM_UP = 4  # timings' worth of play, after which the episodes no longer end together
GOAL = 0.7


def main(env_id: str = "craftax/Craftax-Classic-Symbolic-v1", copies: int = 256, repeats: int = 5) -> None:
    """Print the ratio of the two speeds, for a task with discrete actions."""
    simulator = open_backend(Task(env_id), list(range(copies)))

    @jax.jit
    def play(handle: Any, seed: Array, resets: Array) -> Any:
        def step(carry: tuple[Any, Any], action: Array) -> Any:
            handle, _ = carry
            handle, outcome = simulator.step(handle._replace(ended=handle.ended & resets), action)
            return (handle, outcome.obs), handle.ended.sum()

        actions = jax.random.randint(jax.random.key(seed), (STEPS, copies), 0, simulator.action_space.n)
        (handle, obs), ended = lax.scan(step, (handle, simulator.first_obs), actions)
        return handle, obs, ended.mean()

    handle = simulator.handle
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for seed in range(WARM_UP + repeats):
        for resets in (False, True):
            start = time.perf_counter()
            after, _, ended = jax.block_until_ready(play(handle, seed, resets))
            seconds[resets].append(time.perf_counter() - start)
        handle = after
    without, with_resets = (statistics.median(own[WARM_UP:]) / STEPS for own in seconds.values())
    print(
        f"a step takes {with_resets * 1e3:.2f} ms, in which {ended:.1f} copies end, and {without * 1e3:.2f} ms if none"
    )
    print(f"ratio of speeds: {without / with_resets:.2f}, goal: at least {GOAL}")


if __name__ == "__main__":
    tyro.cli(main)
