"""The parts of an observation that the agent does not see: text, and those whose names are `hidden`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym

from cleanrl_utils.harness.errors import require

PRIVILEGED = "privileged_state"  # In MuJoCo Playground's convention, it holds what a real robot cannot sense.


def is_hidden(key: Any, space: gym.Space, hidden: Sequence[str]) -> bool:
    return key in hidden or (space.dtype is not None and space.dtype.kind in "US")


def drop_hidden(space: Any, hidden: Sequence[str], tree: Any) -> Any:
    """`tree`, an observation or the space itself, less those parts."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return tree
    seen = [(key, part) for key, part in keyed_parts(space) if not is_hidden(key, part, hidden)]
    kept = {key: drop_hidden(part, hidden, tree[key]) for key, part in seen}
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict(list(kept.items())) if tree is space else kept
    return gym.spaces.Tuple(kept.values()) if tree is space else tuple(kept.values())


def keyed_parts(space: Any) -> list[tuple[Any, gym.Space]]:
    if isinstance(space, gym.spaces.Dict):
        return list(space.items())
    return list(enumerate(space)) if isinstance(space, gym.spaces.Tuple) else []


def hidden_parts(space: gym.Space, hidden: Sequence[str], name: str = "obs", key: Any = None) -> list[str]:
    if is_hidden(key, space, hidden):
        return [name]
    return [found for key, part in keyed_parts(space) for found in hidden_parts(part, hidden, f"{name}[{key!r}]", key)]


def seen_space(space: gym.Space, hidden: Sequence[str]) -> Any:
    kept = drop_hidden(space, hidden, space)
    has_numbers = not is_hidden(None, space, hidden) and (kept is space or len(kept))
    require(has_numbers, "the observation is nothing but text or a privileged state: add a wrapper that gives more")
    return kept


class WithoutHidden(gym.wrappers.TransformObservation):
    def __init__(self, env: gym.Env, hidden: Sequence[str]) -> None:
        space = env.observation_space
        super().__init__(env, partial(drop_hidden, space, hidden), seen_space(space, hidden))
        self.left_out = hidden_parts(space, hidden)
