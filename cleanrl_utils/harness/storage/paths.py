"""Where a run's folder is, for each of its seeds."""

import os
import re
import time
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.errors import require

ANY_SEED = "{seed}"


def fresh_name(args: Any, seed: int | str) -> str:
    experiment = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}")
    return f"{experiment}__{seed}__{time.time_ns() // 1000}"


def run_place(args: Any) -> Path:
    """The run's folder. With several seeds, its name has `{seed}` in it."""
    given = args.run_dir or os.environ.get("CLEANRL_RUN_DIR")
    if args.num_seeds == 1:
        return single_folder(Path(given or f"runs/{fresh_name(args, args.seed)}"), args.seed)
    place = Path(given or f"runs/{fresh_name(args, ANY_SEED)}")
    if ANY_SEED in place.name:
        return place
    require(not (place / "config.json").exists(), f"{place} is one seed's folder: drop --num-seeds, or name another")
    return place / f"seed-{ANY_SEED}"


def single_folder(place: Path, seed: int) -> Path:
    if (place / "config.json").exists():
        return place
    if ANY_SEED in place.name:
        return seed_folder(place, seed)
    fix = f"add --num-seeds, or name one seed's, such as {place / f'seed-{seed}'}"
    require(not any(place.glob("seed-*/config.json")), f"{place} holds the folders of several seeds: {fix}")
    return place


def seed_folder(place: Path, seed: int) -> Path:
    before, _, after = place.name.rpartition(ANY_SEED)
    return place.with_name(f"{before}{seed}{after}")


def run_folders(args: Any, place: Path | None = None) -> list[Path]:
    place = place or run_place(args)
    if args.num_seeds == 1:
        return [place]
    return [seed_folder(place, args.seed + i) for i in range(args.num_seeds)]
