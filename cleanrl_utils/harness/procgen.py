"""Opening Procgen's games, which EnvPool has under other names."""

from typing import Any

from cleanrl_utils.harness.simulators.envpool import EnvPoolSimulator, envpool_families
from cleanrl_utils.harness.simulators.simulator import Simulator
from cleanrl_utils.harness.simulators.task import Task
from cleanrl_utils.harness.system.errors import check_range, flag, refusing, require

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
    mode = f"{args.distribution_mode.capitalize()}-v0"
    ids = [env_id for env_id, family in envpool_families().items() if family == "envpool.procgen"]
    games = {env_id.removesuffix(mode).lower(): env_id for env_id in ids if env_id.endswith(mode)}
    message = f"{args.env_id} has no {args.distribution_mode} mode, or is none of Procgen's games"
    require(args.env_id in games, f"{message}. These have one: {', '.join(games)}")
    video = {"render_mode": "rgb_array", "render_width": 256, "render_height": 256} if args.capture_video else {}
    kwargs = args.env_kwargs | options | video
    with refusing("Procgen cannot load", ImportError, fix="On Debian or Ubuntu: sudo apt-get install libqt5gui5"):
        return Task.of(args).open(lambda _, seeds: EnvPoolSimulator(games[args.env_id], seeds, kwargs), seeds)
