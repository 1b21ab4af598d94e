"""From one of Minari's episodes to flat arrays. A fault is refused with its step."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.pictures import parts_of
from cleanrl_utils.harness.simulators.python.checks import ARRAY_SPACES
from cleanrl_utils.harness.spaces import float32_bounds


class Episode(NamedTuple):
    obs: np.ndarray  # [steps + 1, features]
    action: np.ndarray  # [steps, actions], or if they are discrete [steps], counted from 0
    reward: np.ndarray  # [steps]
    terminated: bool  # Otherwise it was cut off, and the task would have gone on.


def count_features(space: gym.Space) -> int:
    for part, _ in parts_of(space):
        require(isinstance(part, ARRAY_SPACES), f"observations of {part} are not supported")
    return gym.spaces.flatdim(space)


def continuous_bounds(env_id: str, space: gym.Space) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest action, flat. For discrete actions, both are empty."""
    if isinstance(space, gym.spaces.Discrete):
        return np.zeros(0, np.float32), np.zeros(0, np.float32)
    if not (isinstance(space, gym.spaces.Box) and space.low.dtype.kind == "f"):
        raise UserError(f"{env_id} has {space} actions, and the offline scripts take Discrete or a Box of real numbers")
    return float32_bounds(space)


def flat_episode(episode: Any, observation_space: gym.Space, action_space: Any) -> Episode:
    steps = len(episode.rewards)
    try:
        parts = parts_of(observation_space, episode.observations)
    except KeyError as error:
        raise UserError(f"its observations lack the part {error}") from None
    obs = np.hstack([flat_part(part, x, steps + 1) for part, x in parts])
    reward = numbers("reward", episode.rewards, steps, ())
    terminated = end_flag("termination", episode.terminations, steps)
    end_flag("truncation", episode.truncations, steps)
    return Episode(obs, flat_actions(action_space, episode.actions, steps), reward[:, 0], terminated)


def refuse_any(bad: np.ndarray, values: np.ndarray, fault: str) -> None:
    """Both are [steps, numbers]. `fault` has {} for the value."""
    if bad.any():
        step, column = np.argwhere(bad)[0]
        raise UserError(f"at step {step}, {fault.replace('{}', str(values[step, column]), 1)}")


def numbers(name: str, given: Any, rows: int, shape: tuple[int, ...]) -> np.ndarray:
    """As [rows, numbers] of float32. An axis of length 1 may be missing, or be one too many."""
    given = np.asarray(given)
    hint = ": an episode has one more than it has steps, since its final one counts" if name == "observation" else ""
    require(len(given) == rows, f"it has {len(given)} {name}s, and not {rows}{hint}")
    fits = [n for n in given.shape[1:] if n != 1] == [n for n in shape if n != 1]
    require(fits, f"its {name}s have shape {given.shape[1:]}, and not {shape}")
    require(given.dtype.kind in "biuf", f"its {name}s are of type {given.dtype}, and not numbers")
    given = given.reshape(rows, -1)
    with np.errstate(over="ignore"):
        values = given.astype(np.float32)
    refuse_any(~np.isfinite(values), given, f"the {name} holds {{}}, which is no finite 32-bit number")
    return values


def choices(name: str, space: Any, given: Any, rows: int) -> np.ndarray:
    """Of a Discrete or MultiDiscrete space, as [rows, parts], counted from 0."""
    numbers(name, given, rows, space.shape)
    given = np.reshape(given, (rows, -1))
    index = given.astype(float) - np.ravel(space.start)
    outside = (index < 0) | (index >= choice_counts(space)) | (index % 1 != 0)
    refuse_any(outside, given, f"the {name} holds {{}}, outside its {space}")
    return index.astype(np.int32)


def choice_counts(space: Any) -> np.ndarray:
    return np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)


def flat_part(space: Any, given: Any, rows: int) -> np.ndarray:
    """What `spaces.flatten` gives. That would compile anew for each length of episode."""
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return numbers("observation", given, rows, space.shape)
    columns = choices("observation", space, given, rows).T
    return np.hstack([x[:, None] == np.arange(count) for x, count in zip(columns, choice_counts(space), strict=True)])


def flat_actions(space: Any, given: Any, steps: int) -> np.ndarray:
    if isinstance(space, gym.spaces.Discrete):
        return choices("action", space, given, steps)[:, 0]
    action = numbers("action", given, steps, space.shape)
    with np.errstate(over="ignore"):
        low, high = (bound.astype(np.float32).ravel() for bound in (space.low, space.high))
    refuse_any((action < low) | (action > high), action, f"the action holds {{}}, outside its {space}")
    return action


def end_flag(name: str, given: Any, steps: int) -> bool:
    """Its value at the last step. The observation after an earlier one could be another episode's."""
    flags = numbers(name, given, steps, ())
    refuse_any((flags != 0) & (flags != 1), flags, f"the {name} is {{}}, and neither true nor false")
    refuse_any(flags[:-1] != 0, flags, f"a {name} comes before the episode's last step: split the episode there")
    return bool(flags[-1, 0])
