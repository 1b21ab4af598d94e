"""The runs that `--init-from` names."""

from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils.harness.checkpoints import checkpoint_path, read_checkpoint
from cleanrl_utils.harness.config import read_config
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.hub import HUB, locate_run
from cleanrl_utils.harness.places import ANY_SEED


class Parent(NamedTuple):
    folder: Path
    state: dict[str, Any]
    record: dict[str, Any]  # for the child's config.json


def read_parent(args: RunArgs, seed: int) -> Parent:
    """Of its folder, only data is read, and no code."""
    place = str(args.init_from).replace(ANY_SEED, str(seed))
    folder = locate_run(place, ["config.json", "checkpoints/*"])
    flags = read_config(folder)["flags"]
    saved = read_checkpoint(checkpoint_path(folder, str(args.checkpoint)))
    record = {
        "run": place if place.startswith(HUB) else str(folder.resolve()),
        "checkpoint": args.checkpoint,
        "step": saved["step"],
        "flags": flags,
    }
    return Parent(folder, saved["state"], record)
