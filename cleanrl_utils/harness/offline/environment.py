"""Opening the environment in which an agent that learns from a data set is evaluated."""

import dataclasses
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from cleanrl_utils.harness.backends import env_options, open_simulator, prepare_mujoco
from cleanrl_utils.harness.envs import NO_SIMULATOR, Simulator, SpacesOnly, with_info
from cleanrl_utils.harness.errors import UserError, flag, require
from cleanrl_utils.harness.flags import TaskArgs, with_flags
from cleanrl_utils.harness.offline.catalogue import is_dataset
from cleanrl_utils.harness.offline.episodes import choice_counts
from cleanrl_utils.harness.offline.source import WITHOUT_EVALUATIONS, Source, check_code, open_dataset, source_of
from cleanrl_utils.harness.python_envs import python_simulator
from cleanrl_utils.harness.simulators.override import overridable
from cleanrl_utils.harness.simulators.python.checks import sample_observations
from cleanrl_utils.harness.simulators.python.env import make_python_env
from cleanrl_utils.harness.simulators.python.hidden import PRIVILEGED, keyed_parts
from cleanrl_utils.harness.storage.config import read_config
from cleanrl_utils.harness.storage.paths import run_folders
from cleanrl_utils.harness.storage.spaces import read_spaces

FOR_EVALUATIONS = ("eval_only", "capture_video", "keep_checkpoints", "log_info", "eval_env_kwargs")
CHANGING_THE_TASK = ("env_kwargs", "env_wrappers", "eval_env_kwargs")


def replayed_source(args: TaskArgs) -> Source:
    """A replay keeps the spaces that the agent was trained with."""
    folder = run_folders(args)[0]
    config = read_config(folder)
    spaces = read_spaces(folder)
    if not (spaces and "dataset" in config):
        raise UserError(f"{folder} was not trained on a data set")
    # Who runs a folder's own script trusts that folder, and needs no data set to replay it.
    is_own_script = args.script.path.parent.resolve() == folder.resolve()
    known: dict[str, Any]
    if not is_dataset(args.env_id):
        known = {"environment": {"flags": {"env_id": args.env_id}}, "reference_scores": None}
    elif is_own_script and args.env_id == config["flags"]["env_id"]:
        known = config["dataset"]
    else:
        known = source_of(open_dataset(args.env_id))._asdict()
    return Source(spaces.observation, spaces.action, known["environment"], known["reference_scores"], left_out=[])


@overridable
def open_environment(args: TaskArgs, seeds: list[int]) -> Simulator:
    """The agent goes by the data's observation space, in which a dictionary's parts may have another order."""
    source = replayed_source(args) if args.eval_only else source_of(open_dataset(args.env_id))
    if not source.environment:
        for name in dict.fromkeys([*FOR_EVALUATIONS, *CHANGING_THE_TASK]):
            require(not getattr(args, name), f"{flag(name)} needs an environment, and {args.env_id} has none")
    if not (source.environment and args.eval_episodes):
        return without_simulator(source, len(seeds))
    check_code(args.env_id, source.environment)
    try:
        simulator = open_task(args, source.environment, seeds)
    except UserError as error:
        fix = "" if args.eval_only else f"\nYou can still {WITHOUT_EVALUATIONS}."
        raise UserError(f"in the environment of {args.env_id}, {error}{fix}") from error
    if fault := misfit(simulator, source.observation_space, source.action_space):
        simulator.pool.close()
        raise UserError(f"the environment of {args.env_id} has {fault}")
    is_changed = any(getattr(args, name) for name in CHANGING_THE_TASK)
    reference_scores = None if is_changed else source.reference_scores
    return simulator._replace(seen_space=source.observation_space, reference_scores=reference_scores)


def without_simulator(source: Source, copies: int) -> Simulator:
    def step(*_: Any) -> Any:
        raise UserError("this data set's environment is not open: it has none, or --eval-episodes is 0")

    pool = SpacesOnly(source.observation_space, source.action_space)
    first_obs = sample_observations(source.observation_space, copies)
    return Simulator(NO_SIMULATOR, pool, first_obs, None, step, lambda _: None, left_out=source.left_out)


def open_task(args: TaskArgs, environment: dict[str, Any], seeds: list[int]) -> Simulator:
    """The flags' options go over the data set's, and their wrappers around its own."""
    if "spec" in environment:
        return open_spec(args, environment["spec"], seeds)
    recorded = environment["flags"]
    flags = {
        "env_id": recorded["env_id"],
        "env_kwargs": recorded.get("env_kwargs", {}) | args.env_kwargs,
        "env_wrappers": (*recorded.get("env_wrappers", ()), *args.env_wrappers),
        "env_backend": recorded.get("env_backend", "auto") if args.env_backend == "auto" else args.env_backend,
    }
    return open_simulator(with_flags(args, **flags), seeds)


def open_spec(args: TaskArgs, fields: dict[str, Any], seeds: list[int]) -> Simulator:
    is_python = args.env_backend in ("auto", "gymnasium", "subprocess")
    require(is_python, f"Gymnasium makes the task, so --env-backend cannot be {args.env_backend}")
    known = {field.name for field in dataclasses.fields(EnvSpec) if field.init}  # Earlier releases of it had more.
    spec = EnvSpec(**{name: value for name, value in fields.items() if name in known})
    spec.additional_wrappers = tuple(WrapperSpec(**wrapper) for wrapper in fields.get("additional_wrappers", ()))
    for wrapper in spec.additional_wrappers:
        fix = "let it inherit gymnasium.utils.RecordConstructorArgs, and write the data set again"
        require(wrapper.kwargs is not None, f"the arguments of the wrapper {wrapper.name} were not recorded: {fix}")
    if spec.kwargs.get("render_mode") == "human":  # or each copy would open a window
        spec.kwargs = spec.kwargs | {"render_mode": None}
    prepare_mujoco(spec.id, args.capture_video)
    make = partial(make_python_env, spec, env_options(args), args.env_wrappers, None, [PRIVILEGED])
    in_processes = args.env_backend == "subprocess"
    return with_info(python_simulator(make, seeds, args.log_info, in_processes, args.envs_per_process), args.log_info)


def misfit(simulator: Simulator, observation_space: gym.Space, action_space: gym.Space) -> str | None:
    """How its spaces differ from these, in a way that matters to an agent."""
    observations = simulator.pool.single_observation_space
    actions = simulator.pool.single_action_space
    if layout(observations) != layout(observation_space):
        return f"observations of {observations}, where the data have {observation_space}"
    if layout(actions) != layout(action_space) or not np.array_equal(bounds(actions), bounds(action_space)):
        return f"actions of {actions}, where the data have {action_space}"
    return None


def layout(space: gym.Space) -> Any:
    """All but a Box's bounds, the dtypes, and the order of a dictionary."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {key: layout(part) for key, part in keyed_parts(space)}
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return space.shape, np.ravel(space.start).tolist(), choice_counts(space).tolist()
    return space.shape


def bounds(space: gym.Space) -> np.ndarray:
    return np.array([space.low, space.high] if isinstance(space, gym.spaces.Box) else [], np.float32)
