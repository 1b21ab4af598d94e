"""Refusing what would not fit in memory, before it is made."""

import json
import sys
from typing import Any

import jax
import psutil

from cleanrl_utils.harness.allowance import memory_left
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.standins import STAND_IN

HEADROOM = 600_000_000  # bytes, for compiling and for writing a checkpoint


def size_in_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def check_buffer_fits(args: RunArgs, buffer_bytes: int) -> None:
    """For a replay buffer of this size in each seed."""
    if not STAND_IN.get():  # or the agent is only being loaded, and no buffer is made
        check_memory(args.num_seeds * buffer_bytes, copies=1)


def check_memory(buffer_bytes: int, copies: int) -> None:
    """Refuse a replay buffer that cannot fit: once on the device, and this many times in the machine's memory."""

    def check(place: str, needed: int, size: int, cure: str) -> None:
        message = f"the replay buffer takes {buffer_bytes / 1e9:,.1f} GB and needs {needed / 1e9:,.1f} GB on {place}"
        require(needed <= size, f"{message}, which has {size / 1e9:,.1f} GB: {cure}")

    left, whose = memory_left()
    check(whose, buffer_bytes * copies + min(buffer_bytes, HEADROOM), left, "lower --buffer-size")
    if stats := jax.devices()[0].memory_stats():  # A CPU has none.
        cure = "lower --buffer-size, or let JAX take more of the card than 75% with XLA_CLIENT_MEM_FRACTION=0.95"
        check("the device", buffer_bytes, stats["bytes_limit"], cure)


def check_rollouts_fit(size: int) -> None:
    """For the pictures of a phase, which stay in the machine's memory."""
    memory, whose = memory_left()
    message = f"a phase's pictures take {size / 1e9:,.1f} GB, and {whose} has {memory / 1e9:,.1f} GB"
    require(size < memory, f"{message}: lower --n-iteration")


def describe_memory(args: Any, first_states: Any, first_obs: Any) -> None:
    """Tell the launcher, roughly and on the high side, how much memory these seeds will take. Then exit."""
    states = 2 * size_in_bytes(first_states)
    rollouts = 8 * size_in_bytes(first_obs) * getattr(args, "num_steps", 1)  # with their copies and activations
    simulators = 2_000_000 * (len(jax.tree.leaves(first_obs)[0]) + args.num_seeds * args.eval_episodes) ** 0.5
    base = psutil.Process().memory_info().rss + 300_000_000  # for the compiler
    per_seed = int(states + rollouts + simulators) // args.num_seeds
    print(json.dumps({"base_bytes": base, "bytes_per_seed": per_seed}))
    sys.exit(0)
