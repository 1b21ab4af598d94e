"""Refusing impossible values of flags, by name."""

import math
from typing import Any

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.spelling import flag

# Far above real use. Past them, a run would take minutes to fail, or to begin.
LIMITS = {"num_envs": 262_144, "num_steps": 1_000_000, "batch_size": 1_000_000, "eval_episodes": 10_000}
MOST_COPIES = {"envpool": 65_536, "gymnasium": 16_384, "subprocess": 512}  # of all seeds together
MOST_STEPS = 100_000_000  # in one iteration, of all seeds together
WIDEST_LAYER = 65_536


def check_range(args: Any, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(args, name)
        for x in value if isinstance(value, tuple | list) else [value]:
            require(x is None or low <= x <= high, f"{flag(name)} must be from {low} to {high}, not {x}")


def check_sizes(args: Any) -> None:
    """Of those size flags that this script has."""
    for name, value in vars(args).items():
        if name in LIMITS and isinstance(value, int):
            require(value <= LIMITS[name], f"{flag(name)} must be at most {LIMITS[name]:,}, not {value:,}")
    steps = args.num_seeds * getattr(args, "num_envs", 1) * getattr(args, "num_steps", 1)
    require(
        steps <= MOST_STEPS, f"--num-seeds x --num-envs x --num-steps must be at most {MOST_STEPS:,}, not {steps:,}"
    )


def check_copies(backend: str, count: int) -> None:
    most = MOST_COPIES[backend]
    cure = "lower --num-envs, --eval-episodes or --num-seeds"
    require(count <= most, f"the backend {backend} opens at most {most:,} environments, not {count:,}: {cure}")


def check_batch(args: Any) -> None:
    """For a script that cuts each batch of `num_envs` x `num_steps` steps into `num_minibatches`."""
    check_range(args, 1, math.inf, "num_envs", "num_steps", "num_minibatches")
    batch = f"the batch of {args.batch_size} (--num-envs x --num-steps)"
    require(args.total_timesteps >= args.batch_size, f"--total-timesteps must be at least {batch}")
    require(args.batch_size % args.num_minibatches == 0, f"--num-minibatches must divide {batch}")


def check_replay_args(args: Any) -> None:
    """For a script that learns from a replay buffer."""
    check_range(args, 0, 1, "gamma")
    check_range(args, 1, math.inf, "num_envs", "num_steps", "batch_size")
    check_range(args, args.num_envs, math.inf, "buffer_size")
    check_range(args, 0, 2**31 - 2, "learning_starts")
    check_range(args, args.num_envs, 2**31 - 1, "total_timesteps")  # Compiled code counts steps in 32 bits.


def check_one_seed(args: Any, reason: str) -> None:
    require(args.num_seeds == 1, f"--num-seeds must be 1, since {reason}: cleanrl_utils.benchmark launches many")
