"""What a data set says of where it came from: its spaces, its environment and its reference scores."""

import json
import math
import pkgutil
import sys
from typing import Any, NamedTuple

import gymnasium as gym

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.offline.catalogue import PREFIX, TASK_FLAGS, fetch, library, read_metadata
from cleanrl_utils.harness.projects.imports import own_module
from cleanrl_utils.harness.simulators.python.hidden import PRIVILEGED, hidden_parts, seen_space

WITHOUT_EVALUATIONS = "train without evaluations, by --eval-episodes 0 --held-out-share 0.1"


class Source(NamedTuple):
    observation_space: Any  # without the parts that are `left_out`
    action_space: Any
    environment: dict[str, Any] | None  # Gymnasium's "spec" of it, or our "flags"
    reference_scores: list[float] | None  # the returns that count as 0 and as 100
    left_out: list[str]


def open_dataset(env_id: str) -> Any:
    """Minari's object for it. No episode is read yet."""
    metadata = read_metadata(fetch(env_id))
    if not {"observation_space", "action_space"} <= set(metadata):  # Minari makes the environment to learn them.
        check_code(env_id, {"spec": json.loads(metadata.get("env_spec", "{}"))})
    try:
        return library().load_dataset(env_id.removeprefix(PREFIX))
    except (ValueError, LookupError, OSError, ImportError, gym.error.Error) as error:
        raise UserError(f"Minari cannot open {env_id}: {error}") from error


def source_of(dataset: Any) -> Source:
    metadata = dataset.storage.metadata
    spec = metadata.get("eval_env_spec") or metadata.get("env_spec")
    environment = {"spec": json.loads(spec)} if spec else None
    if TASK_FLAGS in metadata:
        environment = {"flags": metadata[TASK_FLAGS]}
    low, high = (float(metadata.get(name) or 0) for name in ("ref_min_score", "ref_max_score"))
    has_scores = metadata.get("ref_max_score") is not None and math.isfinite(high - low) and high != low
    return Source(
        observation_space=seen_space(dataset.observation_space, [PRIVILEGED]),
        action_space=dataset.action_space,
        environment=environment,
        reference_scores=[low, high] if has_scores else None,
        left_out=hidden_parts(dataset.observation_space, [PRIVILEGED]),
    )


def wrappers_of(environment: dict[str, Any]) -> list[str]:
    """Their names, innermost first."""
    in_spec = environment.get("spec", {}).get("additional_wrappers", ())
    return [*(wrapper["entry_point"] for wrapper in in_spec), *environment.get("flags", {}).get("env_wrappers", ())]


def check_code(env_id: str, environment: dict[str, Any]) -> None:
    """A data set may come from anyone, and Gymnasium would call any function that it names, with any arguments."""
    spec = environment.get("spec", {})
    flags = environment.get("flags", {})
    names = [spec["entry_point"]] if spec.get("entry_point") else []
    names += wrappers_of(environment)
    if flags.get("env_backend") == "jax" and ":" in flags["env_id"]:
        names.append(flags["env_id"])
    sys.path.insert(0, "")  # for a module in the current folder
    for name in names:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            fix = f"install it, or {WITHOUT_EVALUATIONS}"
            raise UserError(f"the environment of {env_id} needs {name}, which is missing ({error}): {fix}") from error
        message = f"{env_id} names {name}, which is neither an environment, a wrapper's class, nor in your own files"
        require(is_harmless(name, found), f"{message}: {WITHOUT_EVALUATIONS}")


def is_harmless(name: str, found: Any) -> bool:
    is_env_class = isinstance(found, type) and issubclass(found, gym.Env)  # A wrapper's is one too.
    is_registered = any(spec.entry_point == name for spec in gym.registry.values())
    # An object without a name, such as a partial, was made in the module that has it.
    module = getattr(found, "__module__", None) if hasattr(found, "__name__") else name.partition(":")[0]
    return is_env_class or is_registered or own_module(str(module)) is not None
