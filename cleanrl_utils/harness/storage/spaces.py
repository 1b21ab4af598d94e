"""A run folder's `spaces.json`, by which its agent can act with no environment at hand."""

from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.storage.paths import read_json


class Spaces(NamedTuple):
    observation: Any
    action: Any
    mask_source: str = ""  # where the action mask came from, if an adapter moved it into the observation

    def as_json(self) -> dict[str, Any]:
        """Empty for games that a script opens itself."""
        if self.action is None:
            return {}
        source = {"mask_source": self.mask_source} if self.mask_source else {}
        return {"observation": space_to_json(self.observation) | source, "action": space_to_json(self.action)}


def read_spaces(folder: Path) -> Spaces | None:
    if not (folder / "spaces.json").exists():
        return None
    fields = read_json(folder / "spaces.json")
    mask_source = fields["observation"].pop("mask_source", "")
    return Spaces(space_from_json(**fields["observation"]), space_from_json(**fields["action"]), mask_source)


def space_to_json(space: Any) -> dict[str, Any]:
    def compact(x: np.ndarray) -> Any:
        return x.flat[0].item() if x.size and (x == x.flat[0]).all() else x.tolist()

    match space:
        case gym.spaces.Dict():
            return {"kind": "Dict", "parts": [[name, space_to_json(part)] for name, part in space.items()]}
        case gym.spaces.Tuple():
            return {"kind": "Tuple", "parts": list(map(space_to_json, space))}
        case gym.spaces.Discrete():
            return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
        case gym.spaces.MultiDiscrete():
            return {"kind": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case gym.spaces.MultiBinary():
            return {"kind": "MultiBinary", "n": list(space.shape)}
    bounds = {"low": compact(space.low), "high": compact(space.high)}
    return {"kind": "Box", "shape": list(space.shape), "dtype": space.dtype.name} | bounds


def space_from_json(kind: str, **fields: Any) -> gym.Space:
    if kind == "Dict":
        return gym.spaces.Dict([(name, space_from_json(**part)) for name, part in fields["parts"]])
    if kind == "Tuple":
        return gym.spaces.Tuple(space_from_json(**part) for part in fields["parts"])
    if kind == "Box":
        fields |= {bound: np.full(fields["shape"], fields[bound], fields["dtype"]) for bound in ("low", "high")}
    return getattr(gym.spaces, kind)(**fields)
