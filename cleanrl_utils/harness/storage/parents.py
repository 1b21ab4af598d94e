"""Starting from the agent of another run, which `--init-from` names."""

from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.sharing.hub import HUB, locate_run
from cleanrl_utils.harness.storage.checkpoints import checkpoint_path, read_checkpoint
from cleanrl_utils.harness.storage.config import read_config
from cleanrl_utils.harness.storage.experiment import agent_hash
from cleanrl_utils.harness.storage.paths import ANY_SEED
from cleanrl_utils.harness.storage.pytrees import BUFFER, is_leaf, is_typed_key, open_node
from cleanrl_utils.harness.storage.restoring import restore_state


class Parent(NamedTuple):
    folder: Path
    state: dict[str, Any]
    record: dict[str, Any]  # for the child's config.json


def read_parent(args: RunArgs, seed: int) -> Parent:
    """No code of its folder is run."""
    place = str(args.init_from).replace(ANY_SEED, str(seed))
    folder = locate_run(place, ["config.json", "result.json", "script.py", "checkpoints/*"])
    flags = read_config(folder)["flags"]
    saved = read_checkpoint(checkpoint_path(folder, str(args.checkpoint)))
    record = {
        "run": place if place.startswith(HUB) else str(folder.resolve()),
        "checkpoint": args.checkpoint,
        "step": saved["step"],
        "agent": agent_hash(folder, str(args.init_from), str(args.checkpoint)),
        "flags": flags,
    }
    return Parent(folder, saved["state"], record)


def is_optax_state(node: Any) -> bool:
    """Such as Adam's moments, or a chain of those. Lookahead's class holds the weights themselves."""
    if type(node) in (tuple, list):
        return bool(node) and all(map(is_optax_state, node))
    return type(node).__module__.partition(".")[0] == "optax" and type(node).__name__ != "LookaheadParams"


def only_training_needs(node: Any, path: str) -> bool:
    is_named_so = path in (f"state/{BUFFER}", "state/key") or path.endswith("opt_state")
    return is_named_so or is_optax_state(node) or is_typed_key(node)


def sort_parts(node: Any, path: str, skipped: Container[str] = ()) -> tuple[list[str], list[str]]:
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
    own = {name for name, child in children.items() if not only_training_needs(child, f"state/{name}")}
    theirs = {name for name in each_seed[0] if not only_training_needs(children.get(name), f"state/{name}")}
    require(own & theirs, f"the agent in {source} does not fit: it has {sorted(theirs)}, and this one {sorted(own)}")
    if theirs - own:
        say(f"warning: of the agent in {source}, {', '.join(sorted(theirs - own))} has no place in this one")
    unshared = [f"state/{name}" for name in set(children) ^ set(each_seed[0])]
    inherited, fresh = sort_parts(like, "state", unshared)
    state = restore_state(like, each_seed, source, skipped=fresh + unshared)
    say(f"Inherited: {list_paths(inherited)}. Initialised anew: {list_paths(fresh) or 'nothing'}.")
    return state


def list_paths(paths: list[str]) -> str:
    return ", ".join(path.removeprefix("state/") for path in paths)
