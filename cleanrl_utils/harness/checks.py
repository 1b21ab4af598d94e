"""Refusing impossible values of flags, by name."""

import math
from typing import Any

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.spelling import flag


def check_range(args: Any, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(args, name)
        require(value is None or low <= value <= high, f"{flag(name)} must be from {low} to {high}, not {value}")


def check_batch(args: Any) -> None:
    """For a script that cuts each batch of `num_envs` x `num_steps` steps into `num_minibatches`."""
    check_range(args, 1, math.inf, "num_envs", "num_steps", "num_minibatches")
    batch = f"the batch of {args.batch_size} (--num-envs x --num-steps)"
    require(args.total_timesteps >= args.batch_size, f"--total-timesteps must be at least {batch}")
    require(args.batch_size % args.num_minibatches == 0, f"--num-minibatches must divide {batch}")


def check_replay_args(args: Any, train_frequency: int = 1) -> None:
    """For a script that learns from a replay buffer."""
    check_range(args, 0, 1, "gamma")
    check_range(args, 1, math.inf, "num_envs", "num_steps", "batch_size")
    check_range(args, args.num_envs, math.inf, "buffer_size")
    check_range(args, 0, math.inf, "learning_starts")
    check_range(args, 1, 2**31 - 1, "total_timesteps")  # Compiled code counts steps in 32 bits.
    first_update = (args.learning_starts // train_frequency + 1) * train_frequency
    per_iteration = args.num_envs * args.num_steps
    least = per_iteration * (first_update // per_iteration + 1)
    reason = f"since the first update after --learning-starts {args.learning_starts} is at step {first_update}"
    require(args.total_timesteps >= least, f"--total-timesteps must be at least {least}, {reason}")


def check_one_seed(args: Any, reason: str) -> None:
    require(args.num_seeds == 1, f"--num-seeds must be 1, since {reason}: cleanrl_utils.benchmark launches many")
