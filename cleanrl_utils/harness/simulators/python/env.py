"""Making one copy of a Python environment, and resetting it when an episode ends."""

import copy
import inspect
import math
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.projects.imports import Module, loaded_modules, reachable_modules
from cleanrl_utils.harness.simulators.makers import find_maker
from cleanrl_utils.harness.simulators.python.hidden import WithoutHidden, hidden_parts
from cleanrl_utils.harness.simulators.python.masks import offered_mask

OLD_API = "which is the old API of Gym: port it, or wrap it with Shimmy (https://shimmy.farama.org)"
RUNNING_STATISTICS = (
    "keeps running statistics, which evaluations and checkpoints would lack: "
    "drop it, and use ppo_general.py or ppo_continuous_action.py, which normalise by themselves"
)
SEVERAL_AGENTS = (
    "is a PettingZoo environment, and this script trains one agent: "
    "use mappo.py, or for two-player Atari ppo_pettingzoo_ma_atari.py"
)
NO_ID = (
    "names a function, and no id that is registered with Gymnasium: "
    "for a PettingZoo environment use mappo.py, and for one written in JAX pass --env-backend jax"
)
OWN_RESETS = "asks for its own way of resetting: drop `vector_kwargs`, since every copy resets on the next step"


class Description(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    left_out: list[str]  # the parts of the observation that the agent does not see
    mask_source: str
    offered_mask: str
    time_limit: float


class ResettingEnv:
    """It resets on the step after an episode ends. Of each `info`, it keeps the numbers under `info_keys`."""

    def __init__(self, make: Callable[[], gym.Env], info_keys: Sequence[str]) -> None:
        self.env = make()
        self.info_keys = info_keys
        self.ended = False
        self.first_info: dict[str, Any] = {}

    def layers(self) -> list[gym.Env]:
        return layers_of(self.env)

    def modules(self, has_own_process: bool) -> list[Module]:
        if has_own_process:
            return loaded_modules()
        return reachable_modules(type(layer).__module__ for layer in self.layers())

    def describe(self) -> Description:
        layers = self.layers()
        own_layers = [layer for layer in layers if type(layer).__module__.startswith("cleanrl_utils.")]
        limits = [layer._max_episode_steps for layer in layers if isinstance(layer, gym.wrappers.TimeLimit)]
        return Description(
            observation_space=self.env.observation_space,
            action_space=self.env.action_space,
            left_out=[part for layer in own_layers for part in getattr(layer, "left_out", ())],
            mask_source="".join(getattr(layer, "mask_source", None) or "" for layer in own_layers),
            offered_mask=offered_mask(self.env, self.first_info),
            time_limit=min(limits, default=math.inf),
        )

    def has_attr(self, name: str) -> bool:
        return self.env.has_wrapper_attr(name)

    def get_attr(self, name: str) -> Any:
        require(self.has_attr(name), f"neither the environment nor a wrapper has the attribute {name!r}")
        return self.env.get_wrapper_attr(name)

    def set_attr(self, name: str, value: Any) -> None:
        self.get_attr(name)  # or a misspelt name would be set on the outermost wrapper, and change nothing
        self.env.set_wrapper_attr(name, copy.deepcopy(value))  # Copies in threads share no more than in processes.

    def call(self, name: str, arguments: tuple, named: dict[str, Any]) -> Any:
        return self.get_attr(name)(*arguments, **named)

    def reset(self, seed: int) -> Any:
        self.ended = False
        seed_spaces(self.layers(), seed)
        obs, self.first_info = self.env.reset(seed=seed)
        return obs

    def step(self, action: Any) -> tuple[Any, float, bool, bool, list[float]]:
        if self.ended:
            self.ended = False
            obs, info = self.env.reset()
            return obs, 0.0, False, False, self.pick(info)
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:  # Gymnasium's own wrappers may be the first to stumble over the answer.
            require("(expected 5, got 4)" not in str(error), f"the environment's `step` gives four values, {OLD_API}")
            raise
        except SystemExit as error:
            raise UserError(f"the environment asked to exit, with status {error.code}") from error
        self.ended = bool(terminated or truncated)
        return obs, one_number("the reward", reward), bool(terminated), bool(truncated), self.pick(info)

    def pick(self, info: dict[str, Any]) -> list[float]:
        return [one_number(f"info[{key!r}]", info.get(key, np.nan)) for key in self.info_keys]

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def layers_of(env: gym.Env) -> list[gym.Env]:
    """Its wrappers from the outside in, and then the bare environment."""
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper) else [env]


def seed_spaces(layers: list[gym.Env], seed: int | None) -> None:
    """`reset` seeds no space, and many environments draw from one, as for a random opponent's moves."""
    spaces = []
    for layer in layers:
        for owner in type(layer).__mro__:  # All copies would share a space that their class has.
            shared = {name: x for name, x in vars(owner).items() if isinstance(x, gym.Space)}
            vars(layer).update({name: copy.deepcopy(x) for name, x in shared.items() if name not in vars(layer)})
        spaces += [value for value in vars(layer).values() if isinstance(value, gym.Space)]
    seeds = np.random.SeedSequence(seed, spawn_key=(1,)).generate_state(len(spaces))
    for space, own_seed in zip(spaces, seeds, strict=True):
        space.seed(int(own_seed))


def one_number(name: str, x: Any) -> float:
    try:
        return x if isinstance(x, float) else float(np.asarray(x).item())
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must be one number, and not {x!r}") from error


def make_python_env(
    env: Any, kwargs: dict[str, Any], wrappers: Sequence[str], last_wrapper: Callable | None, hidden: Sequence[str]
) -> gym.Env:
    """`env` is an id, or what Gymnasium has registered under it. A wrapper is named as my_module:wrap."""
    name = getattr(env, "id", env)
    sys.path.insert(0, "")  # for my_module in the current folder
    functions = [find_wrapper(wrapper) for wrapper in wrappers]
    try:
        made = gym.make(env, **kwargs)
    except (gym.error.Error, ImportError, TypeError) as error:
        require("vector_kwargs" not in kwargs and "'vector_kwargs'" not in str(error), f"{name} {OWN_RESETS}")
        if "gymnasium.Env" in str(error):
            refuse_other_api(name, env, kwargs)
        require(not name.startswith("pettingzoo"), f"{name} {SEVERAL_AGENTS}")
        if isinstance(error, TypeError) and "argument" not in str(error):  # a fault in the environment's own code
            raise
        is_unknown = isinstance(error, gym.error.UnregisteredEnv) and ":" in name
        require(not (is_unknown and inspect.isfunction(find_maker(name))), f"{name} {NO_ID}")
        raise UserError(f"Gymnasium cannot make {name}: {error}") from error
    require("vector_kwargs" not in getattr(made.spec, "kwargs", {}), f"{name} {OWN_RESETS}")
    refuse_old_api(name, made.unwrapped)
    for wrapper, function in zip(wrappers, functions, strict=True):
        made = function(made)
        require(isinstance(made, gym.Env), f"the wrapper {wrapper} returns {made!r}, and not an environment")
    for layer in layers_of(made):
        require(not getattr(layer, "update_running_mean", False), f"{type(layer).__name__} {RUNNING_STATISTICS}")
    made = WithoutHidden(made, hidden) if hidden_parts(made.observation_space, hidden) else made
    return last_wrapper(made) if last_wrapper else made


def find_wrapper(name: str) -> Callable:
    try:
        wrapper = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"--env-wrappers takes names like my_module:wrap, and cannot find {name}: {error}") from error
    try:
        inspect.signature(wrapper).bind(None)
    except TypeError as error:
        raise UserError(f"the wrapper {name} must take an environment and no more: {error}") from error
    return wrapper


def refuse_other_api(name: str, env: Any, kwargs: dict[str, Any]) -> None:
    """For what Gymnasium has made, and found to be none of its own."""
    spec: Any = gym.spec(name.rpartition(":")[2]) if isinstance(env, str) else env
    make = pkgutil.resolve_name(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    require(not hasattr(make(**spec.kwargs | kwargs), "possible_agents"), f"{name} {SEVERAL_AGENTS}")
    raise UserError(f"{name} is no gymnasium.Env, {OLD_API}")


def refuse_old_api(name: str, env: Any) -> None:
    try:
        inspect.signature(env.reset).bind(seed=0)
    except TypeError as error:
        raise UserError(f"the `reset` of {name} takes no seed, {OLD_API}") from error
