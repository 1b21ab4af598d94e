"""A task with gymnax's calls, which Craftax has too."""

import dataclasses
import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.simulators.jax_env import (
    Changes,
    JaxEnv,
    action_space,
    is_termination,
    layers_of,
    library_of,
    plain_observation,
    play_trial,
    with_steady_types,
)
from cleanrl_utils.harness.simulators.simulator import NO_LOGS, Outcome
from cleanrl_utils.harness.system.errors import import_extra, require

DONE = 3  # its place in what a step returns
TRIAL_STEPS = 32
LIMITS = ("max_steps_in_episode", "max_timesteps")
OTHER_FINAL_OBSERVATION = "a wrapper must change info['final_observation'] as it changes the observation. They differ"


class LateModule(ModuleType):
    """Imports the real module when one of its names is first used. Python's `LazyLoader` would at the `import`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self.__name__), name)


def open_gymnax(name: str, kwargs: dict[str, Any]) -> JaxEnv:
    late = {"seaborn", "matplotlib.pyplot"} - set(sys.modules)  # They take a second, and only drawing needs them.
    sys.modules.update({module: LateModule(module) for module in late})
    try:
        gymnax = import_extra("gymnax", "gymnax")
    finally:
        for module in late:
            del sys.modules[module]
    _, options = with_options(gymnax.make(name)[1], kwargs)
    env, params = gymnax.make(name, **options)
    return gymnax_env(env, with_options(params, kwargs)[0])


def open_craftax(name: str, kwargs: dict[str, Any]) -> JaxEnv:
    env = import_extra("craftax.craftax_env", "craftax").make_craftax_env_from_name(name, auto_reset=False)
    params, unknown = with_options(env.default_params, kwargs)
    require(not unknown, f"Craftax's parameters have no {', '.join(unknown)}")
    return gymnax_env(env, params)


def with_options(params: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """`params` with those of `kwargs` that are its fields, and the rest of them."""
    rest = dict(kwargs)
    for name in vars(params).keys() & kwargs:
        value = rest.pop(name)
        is_real = type(value) is int and isinstance(getattr(params, name), float)  # JAX may refuse to mix the two.
        params = replace(params, {name: float(value) if is_real else value})
    return params, rest


def replace(params: Any, changes: Changes) -> Any:
    if not changes:
        return params
    return params._replace(**changes) if hasattr(params, "_replace") else dataclasses.replace(params, **changes)


def gymnax_env(env: Any, defaults: Any) -> JaxEnv:
    bare = layers_of(env)[-1]
    limit = next((name for name in LIMITS if hasattr(defaults, name)), "")
    # Whether `step` only adds a reset to `step_env`. A wrapper, or a class that overrides it, may do more.
    has_step_env = hasattr(type(env), "step_env")
    is_plain = has_step_env and library_of(env, "step") in ("", "gymnax", "craftax")

    def parameter(name: str) -> Any:
        require(hasattr(defaults, name), f"the task's {type(defaults).__name__} has no field {name}")
        return getattr(defaults, name)

    def reset(key: Array, changes: Changes) -> tuple[Any, Any]:
        obs, state = env.reset(key, replace(defaults, changes))
        return plain_observation(obs), state

    def step(key: Array, state: Any, action: Any, number: Array, changes: Changes) -> tuple[Any, Outcome]:
        params = replace(defaults, changes)
        call = partial(env.step_env if is_plain else env.step, key, state, action)
        results = call(params)
        if len(results) == 5 and not is_plain and resets_by_step_env(env):
            call = partial(env.step_env, key, state, action)
            results = call(params)
        if call.func == getattr(env, "step_env", None):
            obs, after, reward, done, info = results
            is_late = number >= getattr(params, limit, np.inf)
            truncated = env.is_truncated(after, params) if hasattr(env, "is_truncated") else is_late
            outcome = Outcome(plain_observation(obs), reward, done, truncated, info)
        else:
            after, outcome = from_wrapped_step(results)
        if not limit or library_of(bare, "step_env") == "gymnax":  # whose `done` leaves out the time limit
            return after, outcome
        ends_anyway = hasattr(env, "is_truncated")
        with suppress(TypeError, ValueError):  # The limit may set the shape of an array, which an episode keeps.
            ends_anyway = call(replace(params, {limit: getattr(params, limit) + 1}))[DONE]
        return after, outcome._replace(terminated=is_termination(outcome.terminated, outcome.truncated, ends_anyway))

    draw = drawing(bare, defaults)
    made = JaxEnv(
        reset=reset,
        step=step,
        parameter=parameter,
        action_space=action_space(env.action_space(defaults)),
        declared_space=env.observation_space(defaults),
        time_limit=float(getattr(defaults, limit, np.inf)),
        draw=(lambda states: [draw(bare_state(state)) for state in states]) if draw else None,
    )
    made = with_steady_types(made)
    if not is_plain:  # What this misses stops the run when it happens.
        faults = play_trial(made, TRIAL_STEPS, {}, lambda _, outcome: outcome.logs.faults)
        require(not any(map(np.any, faults.values())), f"{OTHER_FINAL_OBSERVATION} in `step`")
    return made


def resets_by_step_env(env: Any) -> bool:
    """Whether its `step` is from a copy of the base class from before gymnax 1, which has a `step_env` too."""
    return "step_env" in next((vars(owner) for owner in type(env).__mro__ if "step" in vars(owner)), ())


def from_wrapped_step(results: tuple) -> tuple[Any, Outcome]:
    fix = "return `terminated`, `truncated` and info['final_observation'], as gymnax 1 does"
    require(len(results) == 6 and "final_observation" in results[-1], f"`step` may lose an episode's end: {fix}")
    obs, after, reward, done, truncated, info = results
    obs, final_obs = plain_observation((obs, info["final_observation"]))
    require(jax.tree.map(np.shape, obs) == jax.tree.map(np.shape, final_obs), f"{OTHER_FINAL_OBSERVATION} in `step`")
    is_same = jax.tree.map(partial(jnp.allclose, equal_nan=True), obs, final_obs)
    differs = ~jnp.array(jax.tree.leaves(is_same)).all() & ~jnp.logical_or(done, truncated)
    logs = NO_LOGS.with_faults({OTHER_FINAL_OBSERVATION: differs})
    return after, Outcome(final_obs, reward, done, truncated, info, logs)


# ---- Videos ----


def drawing(env: Any, params: Any) -> Callable | None:
    """From a state of this bare environment to its image."""
    module = type(env).__module__
    if hasattr(env, "render"):
        return lambda state: as_image(env.render(state, params))
    if module.startswith("gymnax.environments.minatar"):
        return lambda state: colour_channels(np.asarray(env.observe(jax.random.key(0), state, None, params)) > 0)
    if module.startswith("gymnax.environments.classic_control"):
        return lambda state: importlib.import_module("gymnax.visualize.vis_gym").render_gym_frame(
            env.name, jax.device_get(state), params
        )
    if module.startswith("craftax."):
        return lambda state: enlarged(craftax_renderer(module.partition(".envs")[0])(state), 2)
    return None


def bare_state(state: Any) -> Any:
    return bare_state(state.env_state) if hasattr(state, "env_state") else state


def as_image(drawn: Any) -> np.ndarray:
    """`render` gives an image, or as in gymnax a figure and its axes."""
    if not isinstance(drawn, tuple):
        return np.asarray(drawn)
    figure, _ = drawn
    figure.canvas.draw()
    importlib.import_module("matplotlib.pyplot").close(figure)
    return np.array(figure.canvas.buffer_rgba())[..., :3]


def colour_channels(grid: np.ndarray) -> np.ndarray:
    """A colour for each kind of object, on black."""
    topmost = np.max(grid * np.arange(1, grid.shape[-1] + 1), axis=-1)
    colours = 255 * np.array([(0, 0, 0), *importlib.import_module("matplotlib").colormaps["tab10"].colors])
    return enlarged(colours[topmost], 24)


def enlarged(image: Any, times: int) -> np.ndarray:
    return np.asarray(image).astype(np.uint8).repeat(times, axis=0).repeat(times, axis=1)


@cache
def craftax_renderer(package: str) -> Callable:
    return jax.jit(importlib.import_module(f"{package}.renderer").make_craftax_pixel_renderer(16))
