"""Rebuilding a run's agent in this process, from its script and its checkpoint."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np

from cleanrl_utils.harness import standins
from cleanrl_utils.harness.batching import stack_observations
from cleanrl_utils.harness.config import read, read_config
from cleanrl_utils.harness.envs import Simulator
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import saved_args
from cleanrl_utils.harness.identity import code_hash
from cleanrl_utils.harness.space_files import space_from_json
from cleanrl_utils.released.hashes import todays_script


class Sent(Exception):
    """Ends a step at the simulator's door."""

    def __init__(self, action: Any) -> None:
        self.action = action


class LoadedAgent(NamedTuple):
    args: Any
    player: Any
    state: Any
    observation_space: Any
    action_space: Any
    envs_showing: Callable[[Any], Any]  # the script's `Envs`, on a simulator that shows these observations

    def decide(self, state: Any, obs: Any, key: Any, memory: Any) -> tuple[Any, Any]:
        """A batch of the environment's observations -> its actions, and the next memory. It can be jitted."""
        envs = self.envs_showing(obs)
        if self.player.blank_memory:
            resetting = np.zeros(len(jax.tree.leaves(obs)[0]), bool)
            action, memory = self.player.act(self.args, envs, state, envs.first_obs, key, memory, resetting)
        else:
            action = self.player.act(self.args, envs, state, envs.first_obs, key)
        try:
            jax.eval_shape(envs.step, None, action)
        except Sent:
            try:
                envs.step(None, action)
            except Sent as sent:
                return sent.action, memory
        return action, memory  # This `Envs` steps in plain Python, and takes the action as it is.


def stand_in(observation_space: gym.Space, action_space: gym.Space, obs: Any) -> Simulator:
    def step(_: None, action: Any) -> Any:
        raise Sent(action)

    pool = SimpleNamespace(
        single_observation_space=observation_space, single_action_space=action_space, close=lambda: None
    )
    return Simulator("none", pool, obs, None, step, lambda _: None)


def sample_observations(space: gym.Space, count: int) -> Any:
    space.seed(count)
    return stack_observations(space, [space.sample() for _ in range(count)], [True] * count)


def import_script(path: Path) -> ModuleType:
    """It leaves no bytecode in the run folder."""
    source = path.read_bytes()
    module = ModuleType(f"script_{code_hash(source)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def script_of(folder: Path) -> Path:
    """The run's own. A script of format 1 has no harness to load it by, and today's version of it takes its place."""
    own = folder / "script.py"
    require(own.is_file(), f"{folder} is not one run's folder: it has no script.py")
    return own if read_config(folder)["format"] > 1 else todays_script(own)


def load_agent(folder: Path, checkpoint: str | int, greedy: bool, script_path: Path | None = None) -> LoadedAgent:
    """It calls the script's `train` as far as `run.start`, so that all is built just as it was in training."""
    path = script_path or script_of(folder)
    script: Any = import_script(path)
    require(hasattr(script, "train") and hasattr(script, "TrainingRun"), f"{path} has no `train` with a TrainingRun")
    harness = vars(script).get("HARNESS") or vars(standins)  # A standalone script has its own.
    changes = {"eval_only": True, "eval_greedy": greedy, "checkpoint": str(checkpoint), "deterministic": False}
    args = saved_args(script.Args, folder, run_dir=str(folder), **changes)

    spaces = []
    if (folder / "spaces.json").exists():
        fields = read(folder / "spaces.json", json.loads)
        spaces = [space_from_json(fields["observation"]), space_from_json(fields["action"])]
    copies = getattr(args, "num_envs", 1)
    simulator = stand_in(spaces[0], spaces[1], sample_observations(spaces[0], copies)) if spaces else None
    with harness["standing_in"](simulator):
        loaded = script.TrainingRun.load(script.train, args)
    if not spaces:  # The environment was opened, as it must be for format 1.
        if not hasattr(loaded.envs, "simulator"):
            return two_player_agent(script, args, loaded)
        spaces = [loaded.envs.observation_space, loaded.envs.action_space]
    observation_space, action_space = spaces

    def envs_showing(obs: Any) -> Any:
        with harness["standing_in"](stand_in(observation_space, action_space, obs)):
            return loaded.player.make_envs(args, list(range(len(jax.tree.leaves(obs)[0]))))

    is_stateless = envs_showing(sample_observations(observation_space, 1)).handle is None
    require(is_stateless, f"the `Envs` of {path} keeps a state from step to step: move that into a memory or a wrapper")
    return LoadedAgent(args, loaded.player, loaded.state, observation_space, action_space, envs_showing)


def two_player_agent(script: Any, args: Any, loaded: Any) -> LoadedAgent:
    """For games that the script opens itself. The policy takes and gives what its `act` does, for one player."""
    example = loaded.envs.first_obs[0]
    num_actions = loaded.envs.num_actions

    def envs_showing(obs: Any) -> Any:
        return SimpleNamespace(first_obs=obs, num_actions=num_actions, step=lambda *_: None)

    pictures = gym.spaces.Box(0, 255, example.shape, example.dtype)
    player = loaded.player._replace(act=script.act)
    return LoadedAgent(args, player, loaded.state, pictures, gym.spaces.Discrete(num_actions), envs_showing)
