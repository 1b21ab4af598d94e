"""The parts of an observation that the agent does not see: text, and a privileged state."""

from functools import partial
from typing import Any

import gymnasium as gym

from cleanrl_utils.harness.errors import require

PRIVILEGED = "privileged_state"  # In MuJoCo Playground's convention, it holds what a real robot cannot sense.


def is_hidden(key: Any, space: gym.Space) -> bool:
    return key == PRIVILEGED or (space.dtype is not None and space.dtype.kind in "US")


def drop_hidden(space: Any, tree: Any) -> Any:
    """`tree`, an observation or the space itself, less those parts."""
    if isinstance(space, gym.spaces.Dict):
        named = {name: drop_hidden(part, tree[name]) for name, part in space.items() if not is_hidden(name, part)}
        return gym.spaces.Dict(list(named.items())) if tree is space else named
    if isinstance(space, gym.spaces.Tuple):
        parts = tuple(drop_hidden(part, x) for part, x in zip(space, tree, strict=True) if not is_hidden(None, part))
        return gym.spaces.Tuple(parts) if tree is space else parts
    return tree


def hidden_parts(space: gym.Space, name: str = "obs", key: Any = None) -> list[str]:
    if is_hidden(key, space):
        return [name]
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return [found for key, part in parts for found in hidden_parts(part, f"{name}[{key!r}]", key)]
    return []


class WithoutHidden(gym.wrappers.TransformObservation):
    def __init__(self, env: gym.Env) -> None:
        space = env.observation_space
        kept = drop_hidden(space, space)
        has_numbers = not is_hidden(None, space) and len(kept)
        require(has_numbers, "the observation is nothing but text or a privileged state: add a wrapper that gives more")
        super().__init__(env, partial(drop_hidden, space), kept)
        self.left_out = hidden_parts(space)
