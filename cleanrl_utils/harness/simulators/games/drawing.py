"""Images of the states of JaxMARL's games, for videos. Its MPE and SMAX have no `render`, and are drawn as discs."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.simulators.jax.gymnax import library_of
from cleanrl_utils.harness.simulators.jax.task import Draw

SIDE = 480  # pixels
MPE_WIDTH = 4.0  # of the view, around the origin
ALLY, ENEMY = np.array([40, 90, 220]), np.array([220, 60, 40])


def jaxmarl_drawing(env: Any) -> Draw | None:
    if library_of(env, "render") not in ("", "jaxmarl"):  # Its own print text, or fail with today's Matplotlib.
        draw = partial(draw_by_method, env)
    elif hasattr(env, "unit_type_radiuses"):
        draw = partial(draw_smax, env)
    elif hasattr(env, "rad") and hasattr(env, "colour"):
        draw = partial(draw_mpe, env)
    else:
        return None
    return lambda states: [draw(state.own) for state in states]


def draw_by_method(env: Any, state: Any) -> np.ndarray:
    image = np.asarray(env.render(jax.tree.map(jnp.asarray, state)))
    require(image.ndim in (2, 3), "this game cannot be recorded on video, since its `render` returns no image")
    return image


def smax_state(state: Any) -> Any:
    """SMAX's own, which may lie inside that of its scripted enemy. None for any other game."""
    inner = getattr(state, "state", state)
    return inner if type(inner).__module__ == "jaxmarl.environments.smax.smax_env" else None


def draw_mpe(env: Any, state: Any) -> np.ndarray:
    """The agents come first in a state, and are drawn last, over the landmarks."""
    centres = state.p_pos / MPE_WIDTH + 0.5
    return draw_discs(centres[::-1], np.asarray(env.rad)[::-1] / MPE_WIDTH, np.array(env.colour)[::-1])


def draw_smax(env: Any, state: Any) -> np.ndarray:
    """A unit fades with its health."""
    battle = smax_state(state)
    alive = battle.unit_alive
    health = battle.unit_health / np.asarray(env.unit_type_health)[battle.unit_types]
    colours = np.where(battle.unit_teams[:, None] == 0, ALLY, ENEMY)
    faded = 255 - (255 - colours) * (0.25 + 0.75 * health[:, None])
    radii = np.asarray(env.unit_type_radiuses)[battle.unit_types]
    width = max(env.map_width, env.map_height)
    return draw_discs(battle.unit_positions[alive] / width, radii[alive] / width, faded[alive])


def draw_discs(centres: np.ndarray, radii: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """On white, from (0, 0) at the lower left to (1, 1)."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)
    for (x, y), radius, colour in zip(centres, radii, colours, strict=True):
        corners = SIDE * np.array([x - radius, 1 - y - radius, x + radius, 1 - y + radius])
        pen.ellipse(corners.tolist(), fill=tuple(map(int, colour)))
    return np.asarray(image)
