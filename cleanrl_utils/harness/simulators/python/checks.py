"""Between batches and single Python environments. Observations are checked against their space."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.errors import UserError

ARRAY_SPACES = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
BLOWN_UP = 1e12  # A loss that squares a larger number may overflow, and 0 times infinity is NaN.


class BadObservation(UserError):
    def __init__(self, copy: int, message: str) -> None:
        super().__init__(message)
        self.copy = copy


def array_type(space: Any) -> np.dtype:
    """JAX has 32 bits, in which a wide integer would wrap around."""
    is_wide = space.dtype.itemsize == 8 and isinstance(space, gym.spaces.Box)
    return np.dtype(np.float32) if is_wide else space.dtype


def stack_observations(space: Any, rows: Sequence, unused: Sequence[bool], name: str = "the observation") -> Any:
    """An `unused` row follows a termination, so nothing is learned from it. Its bad values are replaced."""
    if isinstance(space, ARRAY_SPACES):
        return stack_arrays(space, rows, unused, name)
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        raise UserError(f"observations of {space} are not supported: add a wrapper that turns them into arrays")

    def stack_part(key: Any) -> Any:
        try:
            parts = [row[key] for row in rows]
        except (LookupError, TypeError) as error:
            raise BadObservation(0, f"{name} has no part {key!r}, which its space has") from error
        return stack_observations(space[key], parts, unused, f"{name}'s part {key!r}")

    if isinstance(space, gym.spaces.Dict):
        return {key: stack_part(key) for key in space}
    return tuple(map(stack_part, range(len(space))))


def sample_observations(space: gym.Space, count: int) -> Any:
    space.seed(count)
    return stack_observations(space, [space.sample() for _ in range(count)], [True] * count)


def stack_arrays(space: Any, rows: Sequence, unused: Sequence[bool], name: str) -> np.ndarray:
    try:
        given = np.array(rows)
    except ValueError:  # They differ in shape.
        given = np.zeros(())
    if given.shape != (len(rows), *space.shape):
        copy = next(i for i, row in enumerate(rows) if np.shape(row) != space.shape)
        raise BadObservation(copy, f"{name} has shape {np.shape(rows[copy])}, where its space has {space.shape}")
    batch = given
    if given.dtype != array_type(space):
        with np.errstate(invalid="ignore", over="ignore"):
            batch = given.astype(array_type(space))
    if batch.dtype.kind == "f" and any(unused):
        final = batch[np.array(unused)]
        batch[np.array(unused)] = np.where(np.abs(final) < np.float64(BLOWN_UP), final, 0)
    good = allowed_values(space, given, batch)
    if np.count_nonzero(good) == good.size:  # which is faster than `all` on small arrays
        return batch
    for copy in np.flatnonzero(~good.reshape(len(rows), -1).all(axis=1)).tolist():
        if not unused[copy]:
            value = given[copy][~good[copy]].flat[0] if space.shape else given[copy]
            fault = f"is not finite ({value})" if batch.dtype.kind == "f" else f"holds {value}, outside its {space}"
            raise BadObservation(copy, f"{name} {fault}")
    return np.where(good, batch, getattr(space, "start", 0)).astype(batch.dtype)


def allowed_values(space: Any, given: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """Where they would be learned from as they were meant. A Box's bounds do not matter to that."""
    if batch.dtype.kind == "f":
        return np.isfinite(batch)
    good = np.array([True]) if given is batch else given == batch
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        count: Any = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
        return good & (space.start <= batch) & (batch < space.start + count)
    return good


def unstack_actions(space: Any, batch: Any) -> Any:
    """An action for each copy, of the space's own dtypes."""
    if isinstance(space, gym.spaces.Dict):
        columns = [unstack_actions(part, batch[name]) for name, part in space.items()]
        return [dict(zip(space, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, gym.spaces.Tuple):
        return list(zip(*map(unstack_actions, space, batch), strict=True))
    rows = np.array(batch, space.dtype)
    is_scalar_box = isinstance(space, gym.spaces.Box) and not space.shape
    return [np.array(row) for row in rows] if is_scalar_box else rows
