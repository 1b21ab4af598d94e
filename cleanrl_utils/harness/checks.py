"""Refusing impossible values of flags, by name."""

import math
from typing import Any

from cleanrl_utils.harness.errors import flag, require
from cleanrl_utils.harness.system.open_files import files_left, reserve_files

# Far above real use. Past them, a run would take minutes to fail, or to begin.
MOST_COPIES = {"envpool": 65_536, "gymnasium": 16_384, "subprocess": 512}  # of all seeds together
MOST_STEPS = 100_000_000  # in one iteration, of all seeds together


def check_range(args: Any, low: float, high: float, *names: str) -> None:
    """Each of these flags must be None or from `low` to `high`. If it is a tuple, that holds for each of its values."""
    for name in names:
        given = getattr(args, name)
        for value in given if isinstance(given, tuple | list) else [given]:
            span = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
            require(value is None or low <= value <= high, f"{flag(name)} must be {span}, not {value}")


def check_rollout(args: Any) -> None:
    """For a script that plays `num_steps` steps in each of `num_envs` environments at a time."""
    check_range(args, 1, 262_144, "num_envs")
    check_range(args, 1, 1_000_000, "num_steps")
    steps = args.num_seeds * args.num_envs * args.num_steps
    product = "--num-seeds x --num-envs x --num-steps"
    require(steps <= MOST_STEPS, f"{product} must be at most {MOST_STEPS:,}, not {steps:,}")


def check_copies(backend: str, count: int) -> None:
    most = MOST_COPIES[backend]
    fix = "lower --num-envs, --eval-episodes or --num-seeds"
    require(count <= most, f"the backend {backend} opens at most {most:,} environments, not {count:,}: {fix}")


def files_per_seed(args: Any) -> int:
    """The most that a seed keeps open."""
    files = 2  # its lock and its event file
    if args.capture_video:
        files += 3  # the pipes to ffmpeg
    if getattr(args, "env_backend", None) == "subprocess":  # two pipes to each copy, in training and in an evaluation
        copies = getattr(args, "num_envs", 1)
        files += 2 * (copies + min(copies, args.eval_episodes))
    return files


def check_open_files(args: Any) -> None:
    fix = "raise that limit, or lower --num-seeds" if args.num_seeds > 1 else "raise that limit, or lower --num-envs"
    reserve_files(args.num_seeds * files_per_seed(args), fix)


def most_seeds(args: Any, backend: str, copies_per_seed: int) -> int:
    """How many seeds a launcher's process can train together within these limits. It also holds each seed's log."""
    steps_per_seed = copies_per_seed * getattr(args, "num_steps", 1)
    limits = [MOST_STEPS // steps_per_seed, files_left() // (files_per_seed(args) + 1)]
    if backend in MOST_COPIES:
        limits.append(MOST_COPIES[backend] // copies_per_seed)
    return min(limits)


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
