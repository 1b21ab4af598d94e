"""A run folder's `spaces.json`, by which its agent can act with no environment at hand."""

from typing import Any

import gymnasium as gym
import numpy as np


def space_to_json(space: Any) -> dict[str, Any]:
    def compact(x: np.ndarray) -> Any:
        return x.flat[0].item() if x.size and (x == x.flat[0]).all() else x.tolist()

    if isinstance(space, gym.spaces.Dict):
        notes = {"mask_source": space.mask_source} if hasattr(space, "mask_source") else {}
        return {"kind": "Dict", "parts": [[name, space_to_json(part)] for name, part in space.items()]} | notes
    if isinstance(space, gym.spaces.Tuple):
        return {"kind": "Tuple", "parts": list(map(space_to_json, space))}
    if isinstance(space, gym.spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, gym.spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": list(map(int, space.shape))}
    bounds = {"low": compact(space.low), "high": compact(space.high)}
    return {"kind": "Box", "shape": list(map(int, space.shape)), "dtype": space.dtype.name} | bounds


def space_from_json(fields: dict[str, Any]) -> gym.Space:
    match fields["kind"]:
        case "Dict":
            space = gym.spaces.Dict([(name, space_from_json(part)) for name, part in fields["parts"]])
            vars(space).update({key: value for key, value in fields.items() if key == "mask_source"})
            return space
        case "Tuple":
            return gym.spaces.Tuple(map(space_from_json, fields["parts"]))
        case "Discrete":
            return gym.spaces.Discrete(fields["n"], start=fields["start"])
        case "MultiDiscrete":
            return gym.spaces.MultiDiscrete(fields["nvec"], start=fields["start"])
        case "MultiBinary":
            return gym.spaces.MultiBinary(fields["n"])
    low, high = (np.full(fields["shape"], fields[bound], fields["dtype"]) for bound in ("low", "high"))
    return gym.spaces.Box(low, high, dtype=fields["dtype"])
