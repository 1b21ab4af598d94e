"""Refusing a buffer or a data set that would not fit in RAM or on the GPU, before it is made."""

from typing import Any

import jax

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.system.ram import ram_left

HEADROOM = 600_000_000  # bytes, for compiling and for writing a checkpoint


def size_in_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def check_buffer_fits(args: RunArgs, buffer_bytes: int) -> None:
    """For a replay buffer of this size in each seed. It must fit on the device, and in RAM to be saved."""
    if args.eval_only:  # The size is the trained run's, and the buffer may not be made at all.
        return
    check_fits("the replay buffer", args.num_seeds * buffer_bytes, "lower --buffer-size")


def check_fits(what: str, total: int, fix: str) -> None:
    """For arrays of `total` bytes, in RAM and on the device."""

    def check(place: str, needed: int, size: int, fix: str) -> None:
        message = f"{what} takes {total / 1e9:,.1f} GB and needs {needed / 1e9:,.1f} GB on {place}"
        require(needed <= size, f"{message}, which has {size / 1e9:,.1f} GB: {fix}")

    left, whose = ram_left()
    check(whose, total + min(total, HEADROOM), left, fix)
    if stats := jax.devices()[0].memory_stats():  # A CPU has none.
        fix += ", or let JAX take more of the card than 75% with XLA_CLIENT_MEM_FRACTION=0.95"
        check("the device", total, stats["bytes_limit"], fix)


def check_rollouts_fit(size: int, what: str = "a phase's images", fix: str = "lower --n-iteration") -> None:
    """For observations that stay in RAM."""
    left, whose = ram_left()
    require(size < left, f"{what} take {size / 1e9:,.1f} GB, and {whose} has {left / 1e9:,.1f} GB: {fix}")
