"""Refusing a buffer or a rollout that would not fit in RAM or on the GPU, before it is made."""

from cleanrl_utils.harness.storage.args import RunArgs
from cleanrl_utils.harness.system.device import check_fits, size_in_bytes  # noqa: F401
from cleanrl_utils.harness.system.machine import check_room, ram_left


def check_buffer_fits(args: RunArgs, buffer_bytes: int) -> None:
    """For a replay buffer of this size in each seed. It must fit on the device, and in RAM to be saved."""
    if not args.eval_only:  # The size is then the trained run's, and the buffer is not made.
        check_fits("the replay buffer", args.num_seeds * buffer_bytes, "lower --buffer-size")


def check_rollouts_fit(size: int, what: str = "a phase's images", fix: str = "lower --n-iteration") -> None:
    """For observations that stay in RAM."""
    check_room(f"{what} take", size, ram_left(), fix)
