"""Images of the states of a task written in JAX, for videos."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cleanrl_utils.harness.simulators.jax.task import Draw


def brax_drawing(env: Any) -> Draw | None:
    """Brax draws the physics in its states, and MuJoCo Playground the states themselves."""
    if not hasattr(env, "render"):
        return None
    return lambda states: env.render([getattr(state, "pipeline_state", state) for state in states])


def gymnax_drawing(env: Any, params: Any) -> Draw | None:
    """For a bare environment with gymnax's calls."""
    module = type(env).__module__
    if hasattr(env, "render"):
        draw = partial(draw_by_method, env, params)
    elif module.startswith("gymnax.environments.minatar"):
        draw = partial(draw_channels, env, params)
    elif module.startswith("gymnax.environments.classic_control"):
        draw = partial(draw_by_gymnasium, env, params)
    elif module.startswith("craftax."):
        draw = partial(draw_craftax, module.partition(".envs")[0])
    else:
        return None
    return lambda states: [draw(bare_state(state)) for state in states]


def bare_state(state: Any) -> Any:
    return bare_state(state.env_state) if hasattr(state, "env_state") else state


def draw_by_method(env: Any, params: Any, state: Any) -> np.ndarray:
    """`render` gives an image, or as in gymnax a figure and its axes."""
    drawn = env.render(jax.tree.map(jnp.asarray, state), params)
    if not isinstance(drawn, tuple):
        return np.asarray(drawn)
    figure, _ = drawn
    figure.canvas.draw()
    image = np.array(figure.canvas.buffer_rgba())[..., :3]
    importlib.import_module("matplotlib.pyplot").close(figure)
    return image


def draw_channels(env: Any, params: Any, state: Any) -> np.ndarray:
    """A colour for each kind of object, on black."""
    grid = np.asarray(env.observe(jax.random.key(0), jax.tree.map(jnp.asarray, state), None, params)) > 0
    topmost = np.max(grid * np.arange(1, grid.shape[-1] + 1), axis=-1)
    colours = 255 * np.array([(0, 0, 0), *importlib.import_module("matplotlib").colormaps["tab10"].colors])
    return colours[topmost].astype(np.uint8).repeat(24, axis=0).repeat(24, axis=1)


def draw_by_gymnasium(env: Any, params: Any, state: Any) -> np.ndarray:
    return importlib.import_module("gymnax.visualize.vis_gym").render_gym_frame(env.name, state, params)


@cache
def craftax_renderer(package: str) -> Callable:
    return jax.jit(importlib.import_module(f"{package}.renderer").make_craftax_pixel_renderer(16))


def draw_craftax(package: str, state: Any) -> np.ndarray:
    return np.asarray(craftax_renderer(package)(state)).astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
