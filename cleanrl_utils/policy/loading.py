"""Rebuilding a run's agent in this process, from its script and its checkpoint."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np

from cleanrl_utils.harness.command import READING, MainCalled
from cleanrl_utils.harness.envs import NO_SIMULATOR, Simulator, SpacesOnly
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs, saved_args
from cleanrl_utils.harness.games import GameEnvs
from cleanrl_utils.harness.offline.source import wrappers_of
from cleanrl_utils.harness.projects.foreign_code import refuse_foreign_code
from cleanrl_utils.harness.projects.source import code_hash
from cleanrl_utils.harness.projects.stored_code import StoredModules, script_variables
from cleanrl_utils.harness.simulators.override import overriding
from cleanrl_utils.harness.simulators.python.checks import sample_observations
from cleanrl_utils.harness.simulators.python.hidden import PRIVILEGED
from cleanrl_utils.harness.spaces import has_privileged_state
from cleanrl_utils.harness.storage.checkpoints import checkpoint_path, read_checkpoint
from cleanrl_utils.harness.storage.config import read_config
from cleanrl_utils.harness.storage.older_formats import require_whole_script, todays_script, with_installed_harness
from cleanrl_utils.harness.storage.pytrees import BUFFER
from cleanrl_utils.harness.storage.restoring import restore_state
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
    own_modules: Callable = nullcontext  # Within this, the script's functions import what the run stored.
    is_game: bool = False  # Then the spaces are the joint ones of several agents.
    data_wrappers: tuple[str, ...] = ()  # those of the environment that its data set came from

    @property
    def env_wrappers(self) -> tuple[str, ...]:
        return *self.data_wrappers, *getattr(self.args, "env_wrappers", ())

    @property
    def wrapper_note(self) -> str:
        return f"This policy acts on the task inside these wrappers, innermost first: {', '.join(self.env_wrappers)}."

    def decide(self, state: Any, obs: Any, key: Any, recurrent_state: Any) -> tuple[Any, Any]:
        """A batch of the environment's observations -> its actions, and the next recurrent state. It can be jitted."""
        with self.own_modules():
            return self.act_and_send(state, obs, key, recurrent_state)

    def act_and_send(self, state: Any, obs: Any, key: Any, recurrent_state: Any) -> tuple[Any, Any]:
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
    return Simulator(NO_SIMULATOR, pool, obs, None, step, lambda _: None, mask_source=spaces.mask_source)


def import_script(path: Path, record: dict[str, Any]) -> Any:
    """One that ran as a command runs as far as `main`, to learn what it gives that. No bytecode is left behind."""
    source = path.read_bytes()
    module = sys.modules[f"script_{code_hash(source)}"] = ModuleType(f"script_{code_hash(source)}")
    vars(module).update(script_variables(path, record))
    if record.get("command"):
        module.__name__ = "__main__"
    token = READING.set(True)
    try:
        exec(compile(with_installed_harness(source), path, "exec", dont_inherit=True), vars(module))
    except MainCalled as called:
        return SimpleNamespace(**vars(module) | {"Args": called.args_class, "train": called.train})
    finally:
        READING.reset(token)
    return module


def script_of(folder: Path) -> Path:
    """The run's own. A script of format 1 has no harness to load it by, and today's version of it takes its place."""
    own = folder / "script.py"
    require(own.is_file(), f"{folder} is not one run's folder: it has no script.py")
    require_whole_script(folder, "pass your script as `script=` or --script")
    return own if read_config(folder)["format"] > 1 else todays_script(own)


def load_agent(folder: Path, checkpoint: str | int, greedy: bool, script_path: Path | None = None) -> LoadedAgent:
    """It calls the script's `train` as far as `run.start`, so that all is built just as it was in training."""
    if script_path:
        return build_agent(import_script(script_path, {}), folder, checkpoint, greedy, nullcontext)
    path = script_of(folder)
    own_modules = StoredModules(folder).in_place
    with own_modules():
        script = import_script(path, read_config(folder).get("script", {}))
        return build_agent(script, folder, checkpoint, greedy, own_modules)


def build_agent(script: Any, folder: Path, checkpoint: str | int, greedy: bool, own_modules: Callable) -> LoadedAgent:
    path = Path(script.__file__)
    is_ours = hasattr(script, "train") and issubclass(getattr(script, "Args", object), RunArgs)
    require(is_ours, f"{path} has no `train` with a TrainingRun")
    changes = {"eval_only": True, "eval_greedy": greedy, "checkpoint": str(checkpoint), "deterministic": False}
    args = saved_args(script.Args, folder, run_dir=str(folder), **changes)
    saved = read_checkpoint(checkpoint_path(folder, str(checkpoint)))
    stored_spaces = read_spaces(folder)
    if not stored_spaces and own_modules is nullcontext:
        refuse_foreign_code(args, folder)

    def open_still(seeds: list[int]) -> Simulator:
        assert stored_spaces
        return still_simulator(stored_spaces, sample_observations(stored_spaces.observation, len(seeds)))

    with overriding(open_still if stored_spaces else None):  # Without them, the environment has to be opened.
        built = build(script.train, args)
    state = restore_state(built.state, [saved["state"]], folder, skipped=[f"state/{BUFFER}"])
    if not (stored_spaces or hasattr(built.envs, "simulator")):
        return two_player_agent(args, built.evaluator._replace(act=script.act), state, built.envs, own_modules)
    spaces = stored_spaces or Spaces(built.envs.observation_space, built.envs.action_space)

    def envs_showing(obs: Any) -> Any:
        with own_modules(), overriding(lambda _: still_simulator(spaces, obs)):
            return built.evaluator.make_envs(args, list(range(len(jax.tree.leaves(obs)[0]))))

    is_stateless = envs_showing(sample_observations(spaces.observation, 1)).handle is None
    fix = "move that into a recurrent state or a wrapper"
    require(is_stateless, f"the `Envs` of {path} keeps a state from step to step: {fix}")
    is_game = isinstance(built.envs, GameEnvs)
    agent = LoadedAgent(args, built.evaluator, state, spaces, envs_showing, own_modules, is_game)
    if environment := read_config(folder).get("dataset", {}).get("environment"):
        agent = agent._replace(data_wrappers=tuple(wrappers_of(environment)))
    return without_privileged_input(agent) if has_privileged_state(spaces.observation) else agent


def acts_alike(agent: LoadedAgent, obs: Any, other_obs: Any) -> bool:
    """On these two batches of observations."""
    blank_memory = agent.evaluator.blank_memory
    recurrent_state = blank_memory(len(jax.tree.leaves(obs)[0])) if blank_memory else None
    decide = partial(jax.jit(agent.decide), agent.state, key=jax.random.key(0), recurrent_state=recurrent_state)
    return jax.tree.all(jax.tree.map(np.array_equal, decide(obs), decide(other_obs)))


def without_privileged_input(agent: LoadedAgent) -> LoadedAgent:
    """The agent as a function of the other parts, unless it acts on the privileged state, as a teacher does."""
    whole = agent.spaces.observation
    sensed = gym.spaces.Dict([(name, part) for name, part in whole.items() if name != PRIVILEGED])

    def padded(obs: Any, value: float) -> Any:
        copies = len(jax.tree.leaves(obs)[0])
        example = sample_observations(whole[PRIVILEGED], copies)
        return obs | {PRIVILEGED: jax.tree.map(lambda x: np.full_like(x, value if x.dtype.kind == "f" else 0), example)}

    obs = sample_observations(whole, 16)
    if not acts_alike(agent, obs, padded(obs, np.nan)):
        return agent
    spaces = agent.spaces._replace(observation=sensed)
    return agent._replace(spaces=spaces, envs_showing=lambda obs: agent.envs_showing(padded(obs, 0.0)))


def two_player_agent(args: Any, evaluator: Evaluator, state: Any, envs: Any, own_modules: Callable) -> LoadedAgent:
    """For games that the script opens itself. The policy takes and gives what its `act` does, for one player."""
    example = envs.first_obs[0]

    def envs_showing(obs: Any) -> Any:
        return SimpleNamespace(first_obs=obs, num_actions=envs.num_actions, step=lambda *_: None)

    images = gym.spaces.Box(0, 255, example.shape, example.dtype)
    spaces = Spaces(images, gym.spaces.Discrete(envs.num_actions))
    return LoadedAgent(args, evaluator, state, spaces, envs_showing, own_modules)
