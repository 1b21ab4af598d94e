"""Refusing impossible values of flags, by name."""

import math
from typing import Any

from cleanrl_utils.harness.simulators.simulator import MOST_STEPS
from cleanrl_utils.harness.system.errors import check_range, require


def check_rollout(args: Any) -> None:
    """For a script that plays `num_steps` steps in each of `num_envs` environments at a time."""
    check_range(args, 1, 262_144, "num_envs")
    check_range(args, 1, 1_000_000, "num_steps")
    steps = args.num_seeds * args.num_envs * args.num_steps
    product = "--num-seeds x --num-envs x --num-steps"
    require(steps <= MOST_STEPS, f"{product} must be at most {MOST_STEPS:,}, not {steps:,}")


def check_batch(args: Any) -> None:
    """For a script that cuts each batch of `num_envs` x `num_steps` steps into `num_minibatches`."""
    check_rollout(args)
    check_range(args, 1, math.inf, "num_minibatches")
    batch = f"the batch of {args.batch_size} (--num-envs x --num-steps)"
    require(args.total_timesteps >= args.batch_size, f"--total-timesteps must be at least {batch}")
    require(args.batch_size % args.num_minibatches == 0, f"--num-minibatches must divide {batch}")


def check_replay_args(args: Any) -> None:
    """For a script that learns from a replay buffer."""
    check_range(args, 0, 1, "gamma")
    check_rollout(args)
    check_range(args, 1, 1_000_000, "batch_size")
    check_range(args, args.num_envs, math.inf, "buffer_size")
    check_range(args, 0, 2**31 - 2, "learning_starts")
    check_range(args, args.num_envs, 2**31 - 1, "total_timesteps")  # Compiled code counts steps in 32 bits.


def check_offline_args(args: Any) -> None:
    """For a script that learns from a data set."""
    check_range(args, 1, 1_000_000, "num_steps", "batch_size")
    check_range(args, 1, 2**31 - 2, "total_timesteps")  # Compiled code counts steps in 32 bits.
    check_range(args, 0, 0.9, "held_out_share")


def check_updates_per_step(args: Any) -> None:
    check_range(args, 1e-6, 1000, "updates_per_step")
    updates = round(args.total_timesteps * args.updates_per_step)
    require(updates < 2**31 - 1, f"--total-timesteps x --updates-per-step must be below 2**31, not {updates:,}")


def check_one_seed(args: Any, reason: str) -> None:
    require(args.num_seeds == 1, f"--num-seeds must be 1, since {reason}: cleanrl_utils.benchmark launches many")
