"""Opening Procgen's games, which EnvPool has under other names."""

from typing import Any

from cleanrl_utils.harness.simulators.envpool import EnvPoolSimulator, envpool_families
from cleanrl_utils.harness.simulators.simulator import Simulator
from cleanrl_utils.harness.simulators.task import Task
from cleanrl_utils.harness.system.errors import UserError, check_range, flag, require

LEVELS = 2**31 - 1  # Each game's are numbered from 0.


def check_procgen_args(args: Any) -> None:
    check_range(args, 1, 4_000_000_000, "total_timesteps")  # The moments of the rewards count steps in 32 bits.
    check_range(args, 0, LEVELS - 1, "start_level")
    check_range(args, 0, LEVELS - args.start_level, "num_levels")
    require(args.num_levels or not args.start_level, "--start-level needs --num-levels")
    for name in ("num_levels", "start_level", "distribution_mode"):
        require(name not in args.env_kwargs, f"use {flag(name)}, not --env-kwargs")
    # EnvPool would not end episodes sooner. It would report a death after that step as a time limit.
    require("max_episode_steps" not in args.env_kwargs, "Procgen's time limits are fixed: drop max_episode_steps")


def procgen_simulator(args: Any, seeds: list[int], **options: Any) -> Simulator:
    """One game per seed, in `args.distribution_mode`, with these of EnvPool's options."""
    ids = [env_id for env_id, family in envpool_families().items() if family == "envpool.procgen"]
    games = sorted(env_id.removesuffix("Easy-v0").lower() for env_id in ids if "Easy" in env_id)
    require(args.env_id in games, f"{args.env_id} is none of Procgen's games: {', '.join(games)}")
    env_id = f"{args.env_id.capitalize()}{args.distribution_mode.capitalize()}-v0"
    require(env_id in ids, f"{args.env_id} has no {args.distribution_mode} mode")
    video = {"render_mode": "rgb_array", "render_width": 256, "render_height": 256} if args.capture_video else {}
    try:
        return Task.of(args).open(
            lambda task, seeds: EnvPoolSimulator(env_id, seeds, task.kwargs | options | video), seeds
        )
    except ImportError as error:
        fix = "On Debian or Ubuntu: sudo apt-get install libqt5gui5"
        raise UserError(f"Procgen cannot load: {error.__cause__ or error}\n{fix}") from error
