"""Giving each script of `cleanrl` the names that it was released with."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from cleanrl_utils.harness import atari, backends, convolutions, envs, processes, procgen, spaces
from cleanrl_utils.harness.checkpoints import checksums
from cleanrl_utils.harness.config import read
from cleanrl_utils.harness.device import jit_convolutions, run_once
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.evaluation import CannotOpen
from cleanrl_utils.harness.files import write_atomically
from cleanrl_utils.harness.flags import JsonObject, RunArgs, parse_flags
from cleanrl_utils.harness.loops import Metrics
from cleanrl_utils.harness.memory import check_memory
from cleanrl_utils.harness.python_envs import call_host
from cleanrl_utils.harness.seeds import env_seeds
from cleanrl_utils.released import functions
from cleanrl_utils.released.hashes import RELEASED_SCRIPTS
from cleanrl_utils.released.run import player_of, run_class

MOVED: list[Callable] = [
    *(UserError, require, check_memory, read, checksums, write_atomically),
    *(env_seeds, run_once, jit_convolutions, envs.Timestep, envs.EnvState, envs.Episodes),
    *(spaces.flatten, spaces.action_bounds, backends.locate, backends.is_mujoco, atari.open_game),
    *(convolutions.convolve, convolutions.convolve_gradients, convolutions.conv3x3_gradients),
    *(processes.make_mesh, processes.require_same_flags, processes.spread, processes.lead, processes.follow),
    *(functions.open_envpool, functions.open_gymnasium, functions.is_procgen, functions.check_run_args),
    *(call_host, functions.repeat, functions.means, functions.abandon_phase_if_signalled),
]
SHARED: dict[str, Any] = {f.__name__: f for f in MOVED} | {
    "cpu_convolve": convolutions.cpu_convolve,
    "cpu_conv3x3": convolutions.cpu_conv3x3,
    "JsonObject": JsonObject,
    "LEVELS": procgen.LEVELS,
    "Totals": Metrics,
}
RENAMED = {  # script -> the released name -> today's
    "ppo_atari_lstm": {f"{name}_lstm": name for name in ("collect", "update", "iterate", "initialise")},
    "ppo_atari_multigpu": {"update_together": "update", "iterate_together": "iterate"},
    "ppo_procgen": {"update_ppo": "update", "iterate_ppo": "iterate"},
    "ppg_procgen": {"update_policy": "update", "iterate_policy": "iterate", "adam_step": "apply_gradient"},
}
LATER_FLAGS = ["hidden_sizes"]
FIRST_FLAGS = "env_id distribution_mode num_levels start_level env_kwargs env_backend seed".split()
LAST_FLAGS = """exp_name run_dir save_model checkpoint_interval eval_episodes eval_frequency eval_max_steps eval_only
capture_video track wandb_project_name wandb_entity cuda deterministic""".split()


def restore_names(script: ModuleType) -> None:
    is_ours = issubclass(getattr(script, "Args", object), RunArgs)  # and not a user's copy of a released script
    if not is_ours or script.__name__.removeprefix("cleanrl.") not in RELEASED_SCRIPTS.values():
        return
    for name, value in (SHARED | own_names(script)).items():
        vars(script).setdefault(name, value)
    vars(script)["check_replay_args"] = functions.check_replay_args  # Today's takes an argument less.
    allow_positions(script.Args)


def own_names(script: ModuleType) -> dict[str, Any]:
    """Those that depend on the script's other definitions."""

    def parse_args(argv: list[str]) -> Any:
        return parse_flags(script.Args, argv)

    def evaluate(
        args: Any, state: Any, step: int = 0, video: Path | None = None, each_step: Callable = lambda: None
    ) -> list[float]:
        try:
            scores = player_of(script).evaluate(args, state, step, [video] if video else [], each_step)
        except CannotOpen as error:
            raise error.__cause__ or error from None
        return scores.returns.ravel().tolist()

    def first_state(args: Any, agent: Any, obs: Any) -> Any:
        return script.initialise(args, agent, SimpleNamespace(first_obs=obs))

    def act(envs: Any, state: Any, now: tuple, key: Any) -> Any:
        obs, resetting, memory = now
        return script.act_with_memory(script.Args(), envs, state, obs, key, memory, resetting)

    name = script.__name__.removeprefix("cleanrl.")
    names = {old: getattr(script, new) for old, new in RENAMED.get(name, {}).items()}
    names |= {"parse_args": parse_args, "evaluate": evaluate, "Run": run_class(script)}
    if hasattr(script, "play_and_learn"):
        names["begin"] = script.initialise
    if name == "ppo_atari_lstm":
        names["act"] = act
    if name.endswith("_procgen"):
        names |= {"first_state": first_state, "first_phasic_state": first_state}
        names["ProcgenRun"] = run_class(script, with_held_out=True)
    return names


def allow_positions(args_class: Any) -> None:
    """Let `Args` take its flags by position, in their released order."""
    parameters = dict(inspect.signature(args_class).parameters)
    parameters |= {name: p.replace(kind=p.KEYWORD_ONLY) for name, p in parameters.items() if name in LATER_FLAGS}
    own = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD and name not in LAST_FLAGS]
    order = [name for name in dict.fromkeys([*FIRST_FLAGS, *own, *LAST_FLAGS]) if name in parameters]
    positional = [parameters.pop(name).replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in order]
    signature = inspect.Signature([*positional, *parameters.values()])
    by_name = args_class.__init__

    @wraps(by_name)
    def by_position_too(self: Any, *values: Any, **flags: Any) -> None:
        by_name(self, **signature.bind(*values, **flags).arguments)

    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(by_position_too)["__signature__"] = signature.replace(parameters=[this, *signature.parameters.values()])
    args_class.__init__ = by_position_too
