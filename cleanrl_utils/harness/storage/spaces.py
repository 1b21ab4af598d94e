"""A run folder's `spaces.json`, by which its agent can act with no environment at hand."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.envs import Simulator, VectorEnvs
from cleanrl_utils.harness.pictures import parts_of, picture_scales
from cleanrl_utils.harness.storage.config import read, read_config


class Spaces(NamedTuple):
    observation: Any
    action: Any
    mask_source: str = ""  # as in `Simulator`


def spaces_to_json(simulator: Simulator) -> dict[str, Any]:
    observation = space_to_json(VectorEnvs(simulator).observation_space)
    if simulator.mask_source:
        observation["mask_source"] = simulator.mask_source
    return {"observation": observation, "action": space_to_json(simulator.pool.single_action_space)}


def read_spaces(folder: Path) -> Spaces | None:
    if not (folder / "spaces.json").exists():
        return None
    fields = read(folder / "spaces.json", json.loads)
    mask_source = fields["observation"].get("mask_source", "")
    return Spaces(space_from_json(fields["observation"]), space_from_json(fields["action"]), mask_source)


def only_gained_bounds(folder: Path, simulator: Simulator) -> bool:
    """Up to format 2, a JAX task's observations were stored without bounds. These matter to an image's scale alone."""

    def as_seen(space: gym.Space) -> Any:
        return [(type(part), gym.spaces.flatdim(part)) for part, _ in parts_of(space)], picture_scales(space)

    stored = read_spaces(folder)
    if not stored or simulator.backend != "jax" or read_config(folder)["format"] >= 3:
        return False
    return as_seen(stored.observation) == as_seen(simulator.pool.single_observation_space)


def space_to_json(space: Any) -> dict[str, Any]:
    def compact(x: np.ndarray) -> Any:
        return x.flat[0].item() if x.size and (x == x.flat[0]).all() else x.tolist()

    if isinstance(space, gym.spaces.Dict):
        return {"kind": "Dict", "parts": [[name, space_to_json(part)] for name, part in space.items()]}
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
            return gym.spaces.Dict([(name, space_from_json(part)) for name, part in fields["parts"]])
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
