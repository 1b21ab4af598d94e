"""Putting what checkpoints hold into a script's first state: all of it, or with `--init-from` a parent's agent."""

from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.storage.checkpoints import read_checkpoint
from cleanrl_utils.harness.storage.experiment import agent_hash, checkpoint_path, read_config
from cleanrl_utils.harness.storage.older_formats import upgrade_fields
from cleanrl_utils.harness.storage.paths import ANY_SEED, HUB, locate_run
from cleanrl_utils.harness.storage.pytrees import (
    BUFFER,
    StoredArray,
    data_to_key,
    is_leaf,
    is_typed_key,
    key_to_data,
    open_node,
)
from cleanrl_utils.harness.system.console import say
from cleanrl_utils.harness.system.errors import require

IN_BUFFER = f"state/{BUFFER}"


def restore_state(like: Any, each_seed: list[Any], source: Path, skipped: Container[str] = ()) -> Any:
    """`like`, with the `state` of each seed's checkpoint in it. The large arrays of `like` are used up.

    The parts at the `skipped` paths stay as they are, and so does a buffer that the checkpoint lacks.
    """
    misfits: list[str] = []

    def overlay(own: Any, saved: list[Any], path: str) -> Any:
        if path in skipped or (saved[0] is None and (own is None or path == IN_BUFFER)):
            return own
        if own is not None and not is_leaf(own) and isinstance(saved[0], dict):
            children, structure = open_node(own, path)
            saved = [upgrade_fields(children, fields) for fields in saved]
            return structure.unflatten(
                [
                    overlay(children.get(name), [fields.get(name) for fields in saved], f"{path}/{name}")
                    for name in children | saved[0]
                ][: len(children)]
            )
        stored, needed = describe_part(saved[0]), describe_part(key_to_data(own), has_seeds=len(saved) > 1)
        if stored != needed:
            misfits.append(f"{path} is {stored} there and {needed} here")
            return own
        if not (isinstance(saved[0], StoredArray) and isinstance(own, Array)):
            return data_to_key(own, np.stack(saved) if len(saved) > 1 else np.asarray(saved[0]))
        for seed, array in enumerate(saved):  # in place, and piece by piece
            for corner, piece in array.pieces():
                own = write_piece(own, piece, [seed, *corner][-own.ndim :]).block_until_ready()
        return own

    state = overlay(like, each_seed, "state")
    more = f", and {len(misfits) - 2} more" if len(misfits) > 2 else ""
    cause = "The observations, the actions or the network differ in size."
    require(not misfits, f"the agent in {source} does not fit: {', '.join(misfits[:2])}{more}.\n{cause}")
    return state


def describe_part(x: Any, has_seeds: bool = False) -> str:
    if x is None:
        return "absent"
    return str(getattr(x, "shape", ())[has_seeds:]) if is_leaf(x) else "a group of arrays"


@partial(jax.jit, donate_argnums=0)
def write_piece(array: Array, piece: Array, corner: list[int]) -> Array:
    return lax.dynamic_update_slice(array, lax.broadcast_to_rank(piece.astype(array.dtype), array.ndim), corner)


def read_parent(args: Any) -> tuple[Any, dict[str, Any]]:
    """The state that `--init-from` names for this seed, and its record for the child. None of its code is run."""
    place = args.init_from.replace(ANY_SEED, str(args.seed))
    folder = locate_run(place, ["config.json", "result.json", "script.py", "checkpoints/*"])
    flags = read_config(folder)["flags"]
    saved = read_checkpoint(checkpoint_path(folder, args.checkpoint))
    return saved["state"], {
        "run": place if place.startswith(HUB) else str(folder.resolve()),
        "checkpoint": args.checkpoint,
        "step": saved["step"],
        "agent": agent_hash(folder, vars(args)),
        "flags": flags,
    }


def is_optax_state(node: Any) -> bool:
    """Such as Adam's moments, or a chain of those. Lookahead's class holds the weights themselves."""
    if type(node) in (tuple, list):
        return bool(node) and all(map(is_optax_state, node))
    return type(node).__module__.partition(".")[0] == "optax" and type(node).__name__ != "LookaheadParams"


def only_training_needs(node: Any, path: str) -> bool:
    return path in (IN_BUFFER, "state/key") or path.endswith("opt_state") or is_optax_state(node) or is_typed_key(node)


def sort_parts(node: Any, path: str, skipped: Container[str]) -> tuple[list[str], list[str]]:
    """The paths of the largest parts that a child inherits, and of those that it initialises anew."""
    if path in skipped or only_training_needs(node, path):
        return [], [path]
    if is_leaf(node):
        return [path], []
    inherited, fresh = [], []
    children, _ = open_node(node, path)
    for name, child in children.items():
        own_inherited, own_fresh = sort_parts(child, f"{path}/{name}", skipped)
        inherited += own_inherited
        fresh += own_fresh
    return [path] if inherited and not fresh else inherited, fresh


def inherit_state(like: Any, each_seed: list[Any], source: Path) -> Any:
    """`like` with the weights and normalisers of other runs. A field that only one side has is passed over."""
    children, _ = open_node(like, "state")
    own, theirs = (
        {name for name in fields if not only_training_needs(children.get(name), f"state/{name}")}
        for fields in (children, each_seed[0])
    )
    require(own & theirs, f"the agent in {source} does not fit: it has {sorted(theirs)}, and this one {sorted(own)}")
    if theirs - own:
        say(f"warning: of the agent in {source}, {', '.join(sorted(theirs - own))} has no place in this one")
    unshared = [f"state/{name}" for name in children.keys() ^ each_seed[0]]
    inherited, fresh = sort_parts(like, "state", unshared)
    state = restore_state(like, each_seed, source, skipped=fresh + unshared)
    say(f"Inherited: {', '.join(inherited)}. Initialised anew: {', '.join(fresh) or 'nothing'}.".replace("state/", ""))
    return state
