"""Calling a script's `train` only for what it builds before `run.start`, with nothing trained or written.

Loading a policy does that. So does the launcher, by $CLEANRL_DESCRIBE, to learn a seed's size and how many fit.
"""

import json
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import jax

from cleanrl_utils.harness.checks import most_seeds
from cleanrl_utils.harness.device import run_once
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.flags import MAX_SEEDS, RunArgs
from cleanrl_utils.harness.memory import size_in_bytes
from cleanrl_utils.harness.storage.pytrees import is_in_buffer
from cleanrl_utils.harness.training.evaluation import Evaluator, copies_per_seed

LOADING = ContextVar("loading", default=False)


class Built(BaseException):
    """Ends a dry run. It is no `Exception`, so that the script's own handlers let it pass."""

    def __init__(self, evaluator: Evaluator, state: Any, envs: Any) -> None:
        self.evaluator = evaluator
        self.state = state
        self.envs = envs


def is_dry_run() -> bool:
    return LOADING.get() or bool(os.environ.get("CLEANRL_DESCRIBE"))


def build(train: Callable, args: RunArgs) -> Built:
    """What `train(args)` has made when it calls `run.start`. The state has no buffer."""
    token = LOADING.set(True)
    try:
        train(args)
    except Built as built:
        return built
    finally:
        LOADING.reset(token)
    raise UserError("the script's `train` never calls `run.start`")


def end_dry_run(args: RunArgs, evaluator: Evaluator, state: Any, envs: Any) -> NoReturn:
    if LOADING.get():
        raise Built(evaluator, without_placeholders(state), envs)
    observations = size_in_bytes(envs.first_obs) * getattr(args, "num_steps", 1)  # of one iteration
    size = (size_in_bytes(state) + observations) // args.num_seeds
    fitting = most_seeds(args, envs.backend, copies_per_seed(envs, args.num_seeds))
    print(json.dumps({"bytes_per_seed": size, "most_seeds": min(fitting, MAX_SEEDS)}))
    sys.exit(0)


def run_without_buffer(f: Callable[[], Any]) -> Any:
    """`run_once(f)`, but the arrays of a state's buffer are never made. Their shapes stand in their places."""

    f = jax.jit(f)  # so that it is traced once
    shapes, structure = jax.tree.flatten_with_path(jax.eval_shape(f))
    wanted = [i for i, (keys, _) in enumerate(shapes) if not is_in_buffer(keys)]
    arrays = run_once(lambda: {i: x for i, x in enumerate(jax.tree.leaves(f())) if i in wanted})
    return jax.tree.unflatten(structure, [arrays.get(i, shape) for i, (_, shape) in enumerate(shapes)])


def without_placeholders(state: Any) -> Any:
    if not any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(state)):
        return state
    return jax.tree.map(lambda x: None if isinstance(x, jax.ShapeDtypeStruct) else x, state)
