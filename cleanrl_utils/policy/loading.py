"""Rebuilding a run's agent in this process, from its script and its checkpoint."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np

from cleanrl_utils.harness.envs import Simulator, SpacesOnly
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import saved_args
from cleanrl_utils.harness.simulators.override import overriding
from cleanrl_utils.harness.simulators.python.checks import stack_observations
from cleanrl_utils.harness.storage.checkpoints import checkpoint_path, read_checkpoint
from cleanrl_utils.harness.storage.config import read_config
from cleanrl_utils.harness.storage.older_formats import todays_script, with_installed_harness
from cleanrl_utils.harness.storage.pytrees import BUFFER
from cleanrl_utils.harness.storage.restoring import restore_state
from cleanrl_utils.harness.storage.source import code_hash
from cleanrl_utils.harness.storage.spaces import Spaces, read_spaces
from cleanrl_utils.harness.training.dry_run import build
from cleanrl_utils.harness.training.evaluation import Evaluator


class ActionSent(Exception):
    """Ends a step as soon as the script's `Envs` hands the action to the simulator."""

    def __init__(self, action: Any) -> None:
        self.action = action


class LoadedAgent(NamedTuple):
    args: Any
    evaluator: Evaluator
    state: Any
    spaces: Spaces
    envs_showing: Callable[[Any], Any]  # the script's `Envs`, on a simulator that shows these observations

    def decide(self, state: Any, obs: Any, key: Any, recurrent_state: Any) -> tuple[Any, Any]:
        """A batch of the environment's observations -> its actions, and the next recurrent state. It can be jitted."""
        envs = self.envs_showing(obs)
        act = partial(self.evaluator.act, self.args, envs, state, envs.first_obs, key)
        if self.evaluator.blank_memory:
            resetting = np.zeros(len(jax.tree.leaves(obs)[0]), bool)
            action, recurrent_state = act(recurrent_state, resetting)
        else:
            action = act()
        try:
            jax.eval_shape(envs.step, None, action)
        except ActionSent:
            try:
                envs.step(None, action)
            except ActionSent as sent:
                return sent.action, recurrent_state
        return action, recurrent_state  # This `Envs` steps in plain Python, and takes the action as it is.


def still_simulator(spaces: Spaces, obs: Any) -> Simulator:
    """It shows `obs`, and cannot be stepped."""

    def step(_: None, action: Any) -> Any:
        raise ActionSent(action)

    pool = SpacesOnly(spaces.observation, spaces.action)
    return Simulator("none", pool, obs, None, step, lambda _: None, mask_source=spaces.mask_source)


def sample_observations(space: gym.Space, count: int) -> Any:
    space.seed(count)
    return stack_observations(space, [space.sample() for _ in range(count)], [True] * count)


def import_script(path: Path) -> ModuleType:
    """It leaves no bytecode in the run folder."""
    source = path.read_bytes()
    module = ModuleType(f"script_{code_hash(source)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(with_installed_harness(source), path, "exec", dont_inherit=True), vars(module))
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
    changes = {"eval_only": True, "eval_greedy": greedy, "checkpoint": str(checkpoint), "deterministic": False}
    args = saved_args(script.Args, folder, run_dir=str(folder), **changes)
    saved = read_checkpoint(checkpoint_path(folder, str(checkpoint)))
    stored_spaces = read_spaces(folder)

    def open_still(seeds: list[int]) -> Simulator:
        assert stored_spaces
        return still_simulator(stored_spaces, sample_observations(stored_spaces.observation, len(seeds)))

    with overriding(open_still if stored_spaces else None):  # Without them, the environment has to be opened.
        built = build(script.train, args)
    state = restore_state(built.state, [saved["state"]], folder, skipped=[f"state/{BUFFER}"])
    if not (stored_spaces or hasattr(built.envs, "simulator")):
        return two_player_agent(args, built.evaluator._replace(act=script.act), state, built.envs)
    spaces = stored_spaces or Spaces(built.envs.observation_space, built.envs.action_space)

    def envs_showing(obs: Any) -> Any:
        with overriding(lambda _: still_simulator(spaces, obs)):
            return built.evaluator.make_envs(args, list(range(len(jax.tree.leaves(obs)[0]))))

    is_stateless = envs_showing(sample_observations(spaces.observation, 1)).handle is None
    fix = "move that into a recurrent state or a wrapper"
    require(is_stateless, f"the `Envs` of {path} keeps a state from step to step: {fix}")
    return LoadedAgent(args, built.evaluator, state, spaces, envs_showing)


def two_player_agent(args: Any, evaluator: Evaluator, state: Any, envs: Any) -> LoadedAgent:
    """For games that the script opens itself. The policy takes and gives what its `act` does, for one player."""
    example = envs.first_obs[0]

    def envs_showing(obs: Any) -> Any:
        return SimpleNamespace(first_obs=obs, num_actions=envs.num_actions, step=lambda *_: None)

    images = gym.spaces.Box(0, 255, example.shape, example.dtype)
    return LoadedAgent(args, evaluator, state, Spaces(images, gym.spaces.Discrete(envs.num_actions)), envs_showing)
