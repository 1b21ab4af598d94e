"""A Minari data set: its episodes as checked arrays, and the environment that it says they came from."""

import dataclasses
import importlib.metadata
import json
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from packaging.requirements import InvalidRequirement, Requirement

from cleanrl_utils.harness.simulators.spaces import (
    BadValue,
    checked,
    features_of,
    first_choice,
    float32_bounds,
    is_real,
    parts_of,
)
from cleanrl_utils.harness.simulators.task import Task
from cleanrl_utils.harness.system.errors import UserError, refusing, require
from cleanrl_utils.harness.system.modules import is_users_own, resolve

WITHOUT_EVALUATIONS = "train without evaluations, by --eval-episodes 0 --held-out-share 0.1"
NUMBER = gym.spaces.Box(-np.inf, np.inf, ())
FLAG: Any = gym.spaces.Discrete(2)
# D4RL's kitchen, mazes and hands are in this package, whose release 1.4 fails an assertion on later MuJoCos.
ROBOTICS = "gymnasium_robotics"
FOR_ROBOTICS = "Run pip install gymnasium-robotics 'mujoco==3.3.*'"


class Episode(NamedTuple):
    obs: Any  # one more than it has steps
    action: Any
    reward: np.ndarray
    terminated: bool  # Otherwise it was cut off, and the task would have gone on.


def continuous_bounds(env_id: str, space: gym.Space) -> Any:
    """The least and greatest action, flat. For discrete actions, both are empty."""
    if isinstance(space, gym.spaces.Discrete):
        return np.zeros((2, 0), np.float32)
    message = "the offline scripts take Discrete or a Box of real numbers"
    require(is_real(space), f"{env_id} has {space} actions, and {message}")
    return float32_bounds(space)


def flat_episode(episode: Any, observation_space: gym.Space, action_space: Any) -> Episode:
    """The observations are what `spaces.flatten` gives, which would compile for each length. Choices count from 0."""
    steps = len(episode.rewards)
    with refusing("its observation", BadValue):
        parts = parts_of(observation_space, episode.observations)
    obs = [x for part, given in parts for x in features_of(part, rows_of("observation", part, given, steps + 1))]
    action = rows_of("action", action_space, episode.actions, steps) - first_choice(action_space)
    endings = {"termination": episode.terminations, "truncation": episode.truncations}
    for name, given in endings.items():  # The observation after one could be another episode's.
        for step in np.flatnonzero(rows_of(name, FLAG, given, steps)[:-1]):
            raise UserError(f"at step {step}, a {name} comes before the episode's last step: split the episode there")
    reward = rows_of("reward", NUMBER, episode.rewards, steps)
    return Episode(np.hstack(obs), action.reshape(steps, -1), reward, bool(np.any(episode.terminations)))


def rows_of(name: str, space: Any, given: Any, count: int) -> np.ndarray:
    """As [count, *space.shape]. An axis of length 1 may be missing, or be one too many."""
    given = np.asarray(given)
    hint = ": an episode has one more than it has steps, since its final one counts" if name == "observation" else ""
    require(len(given) == count, f"it has {len(given)} {name}s, and not {count}{hint}")
    fits = [n for n in given.shape[1:] if n != 1] == [n for n in space.shape if n != 1]
    require(fits, f"its {name}s have shape {given.shape[1:]}, and not {space.shape}")
    require(given.dtype.kind in "biuf", f"its {name}s are of type {given.dtype}, and not numbers")
    try:
        return checked(space, given.reshape(count, *space.shape))
    except BadValue as error:
        raise UserError(f"at step {error.row}, the {name} {error}") from None


def wrappers_of(environment: dict[str, Any]) -> list[str]:
    """Their names, innermost first. An environment is Gymnasium's "spec" of it, or our "flags"."""
    in_spec = environment.get("spec", {}).get("additional_wrappers", ())
    return [*(wrapper["entry_point"] for wrapper in in_spec), *environment.get("flags", {}).get("env_wrappers", ())]


def is_met(requirement: str) -> bool:
    with suppress(InvalidRequirement, importlib.metadata.PackageNotFoundError):
        wanted = Requirement(requirement)
        return importlib.metadata.version(wanted.name) in wanted.specifier
    return False


def check_code(env_id: str, environment: dict[str, Any]) -> None:
    """A data set may come from anyone, and Gymnasium would call any function that it names, with any arguments."""
    flags = environment.get("flags", {})
    maker: Any = flags.get("env_backend") == "jax" and ":" in flags["env_id"] and flags["env_id"]
    for name in filter(None, [environment.get("spec", {}).get("entry_point"), *wrappers_of(environment), maker]):
        missing = f"the environment of {env_id} needs {name}, which is missing"
        fix = f"{FOR_ROBOTICS if ROBOTICS in name else 'Install it'}, or {WITHOUT_EVALUATIONS}."
        with refusing(missing, ImportError, AttributeError, ValueError, fix=fix):
            found = resolve(name)
        is_env_class = isinstance(found, type) and issubclass(found, gym.Env)  # A wrapper's is one too.
        is_registered = any(spec.entry_point == name for spec in gym.registry.values())
        message = f"{env_id} names {name}, which is neither an environment, a wrapper's class, nor in your own files"
        require(is_env_class or is_registered or is_users_own(name), f"{message}: {WITHOUT_EVALUATIONS}")


def recorded_task(task: Task, environment: dict[str, Any]) -> Task:
    """The task's options go over the data set's, and its wrappers around the data set's own."""
    if flags := environment.get("flags"):
        return task.replace(
            env_id=flags["env_id"],
            kwargs=flags.get("env_kwargs", {}) | task.kwargs,
            wrappers=(*flags.get("env_wrappers", ()), *task.wrappers),
            backend=flags.get("env_backend", "auto") if task.backend == "auto" else task.backend,
        )
    require(
        task.backend not in ("envpool", "jax"), f"Gymnasium makes the task, so --env-backend cannot be {task.backend}"
    )
    fields = environment["spec"]
    known = {field.name for field in dataclasses.fields(EnvSpec) if field.init}  # Earlier releases of it had more.
    spec = EnvSpec.from_json(json.dumps({name: fields[name] for name in known & set(fields)}))
    for wrapper in spec.additional_wrappers:
        fix = "let it inherit gymnasium.utils.RecordConstructorArgs, and write the data set again"
        require(wrapper.kwargs is not None, f"the arguments of the wrapper {wrapper.name} were not recorded: {fix}")
    if spec.kwargs.get("render_mode") == "human":  # or each copy would open a window
        spec.kwargs = spec.kwargs | {"render_mode": None}
    return task.replace(env_id=spec, backend="gymnasium" if task.backend == "auto" else task.backend)
