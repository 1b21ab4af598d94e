"""Putting what checkpoints hold into a script's first state: all of it, or with `--init-from` a parent's agent."""

from collections.abc import Container, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.storage.checkpoints import read_checkpoint
from cleanrl_utils.harness.storage.experiment import agent_hash, checkpoint_path, parent_place, read_config
from cleanrl_utils.harness.storage.older_formats import upgrade_fields
from cleanrl_utils.harness.storage.paths import HUB, locate_run
from cleanrl_utils.harness.storage.pytrees import (
    BUFFER,
    StoredArray,
    data_to_key,
    flat_pieces,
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

    def overlay(own: Any, saved: list[Any], path: str) -> Any:
        if path in skipped or (saved[0] is None and (own is None or path == IN_BUFFER)):
            return own
        if own is not None and not is_leaf(own) and isinstance(saved[0], dict):
            children, structure = open_node(own, path)
            saved = [upgrade_fields(children, fields) for fields in saved]
            restored = {
                name: overlay(children.get(name), [fields.get(name) for fields in saved], f"{path}/{name}")
                for name in children | saved[0]
            }
            return structure.unflatten(map(restored.get, children))
        stored = describe_part(saved[0])
        needed = describe_part(key_to_data(own), has_seeds=len(saved) > 1)
        message = f"the agent in {source} does not fit: {path} is {stored} there and {needed} here."
        require(stored == needed, f"{message}\nThe observations, the actions or the network differ in size.")
        if isinstance(saved[0], StoredArray) and isinstance(own, Array):
            return fill_in(own, saved)
        return data_to_key(own, np.stack(saved) if len(saved) > 1 else np.asarray(saved[0]))

    return overlay(like, each_seed, "state")


def describe_part(x: Any, has_seeds: bool = False) -> str:
    if x is None:
        return "absent"
    shape = getattr(x, "shape", ())
    return str(shape[1:] if has_seeds else shape) if is_leaf(x) else "a group of arrays"


def fill_in(array: Array, each_seed: list[StoredArray]) -> Array:
    """In place, and piece by piece."""
    start = 0
    for stored in each_seed:
        for piece in flat_pieces(stored):
            with jax.enable_x64():  # A buffer of frames has more elements than 32 bits can count.
                array = write_piece(array, piece, start).block_until_ready()
            start += piece.size
    return array


@partial(jax.jit, donate_argnums=0)
def write_piece(array: Array, piece: Array, start: int) -> Array:
    return lax.dynamic_update_slice(array.ravel(), piece.astype(array.dtype), [start]).reshape(array.shape)


def read_parent(args: Any) -> tuple[Any, dict[str, Any]]:
    """The state that `--init-from` names for this seed, and its record for the child. None of its code is run."""
    place = parent_place(vars(args))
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


def fresh_parts(node: Any, path: str) -> list[str]:
    """The paths of those that only training needs, which a child initialises anew."""
    if path in (IN_BUFFER, "state/key") or path.endswith("opt_state") or is_optax_state(node) or is_typed_key(node):
        return [path]
    if is_leaf(node):
        return []
    children, _ = open_node(node, path)
    return [part for name, child in children.items() for part in fresh_parts(child, f"{path}/{name}")]


def inherit_state(like: Any, each_seed: list[Any], source: Path) -> Any:
    """`like` with the weights and normalisers of other runs. A field that only one side has is passed over."""
    children, _ = open_node(like, "state")
    own = {f"state/{name}" for name in children}
    theirs = {f"state/{name}" for name in each_seed[0]}
    fresh = set(fresh_parts(like, "state")) | (own - theirs)
    require(own - fresh, f"the agent in {source} does not fit: it has {listed(theirs)}, and this one {listed(own)}")
    if unused := [path for path in theirs - own if not fresh_parts(None, path)]:
        say(f"warning: of the agent in {source}, {listed(unused)} has no place in this one")
    state = restore_state(like, each_seed, source, skipped=fresh | (theirs - own))
    say(f"Inherited: {listed(own - fresh)}. Initialised anew: {listed(fresh)}.")
    return state


def listed(paths: Iterable[str]) -> str:
    return ", ".join(sorted(path.removeprefix("state/") for path in paths)) or "nothing"
