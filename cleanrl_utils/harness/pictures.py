"""Finding the images in an observation."""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.spaces import flatten


def is_image(space: gym.Space) -> bool:
    """A Box of 3 or 4 axes, or of 2 that are bytes or each at least 8 long."""
    if not isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        return False
    if len(space.shape) == 2:
        return min(space.shape) >= (3 if space.dtype == np.uint8 else 8)
    return len(space.shape) in (3, 4)


def is_table(space: gym.Space) -> bool:
    """Rows of real numbers, such as a window of readings. A grey image has bounds of 0 and 1, or of 0 and 255."""
    if not (isinstance(space, gym.spaces.Box) and len(space.shape) == 2 and space.low.dtype.kind == "f"):
        return False
    return not ((space.low == 0).all() and np.unique(space.high).tolist() in ([1], [255]))


def is_grid(space: Any) -> bool:
    """An image with channels, from 3 to 32 pixels a side."""
    if not (is_image(space) and len(space.shape) == 3):
        return False
    _, height, width, _ = jax.eval_shape(channels_last, np.zeros((1, *space.shape))).shape
    return 3 <= height <= 32 and 3 <= width <= 32


def channels_last(x: Any) -> Array:
    """A batch of images as [batch, height, width, channels]. A stack of coloured frames becomes more channels."""
    x = jnp.asarray(x)
    if x.ndim == 3:
        return x[..., None]
    first, middle, last = x.shape[-3:]
    # Two equal sides are the height and the width. Else the channels are at the shorter end.
    if first != middle and (middle == last or first < last):
        x = jnp.moveaxis(x, -3, -1)
    return x if x.ndim == 4 else jnp.moveaxis(x, 1, 3).reshape(len(x), *x.shape[2:4], -1)


def parts_of(space: gym.Space, obs: Any = None) -> list[tuple[Any, Any]]:
    """Each of its arrays' spaces, with that part of `obs`."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return [(space, obs)]
    keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
    return [part for key in keys for part in parts_of(space[key], None if obs is None else obs[key])]


def sort_out_pictures(space: gym.Space, obs: Any) -> tuple[list[Array], list[Array]]:
    """The images in a batch of observations, with their channels last, and its other parts as [batch, features]."""
    parts = parts_of(space, obs)
    images = [channels_last(x) for part, x in parts if is_image(part)]
    return images, [flatten(part, x) for part, x in parts if not is_image(part)]


def sort_out_parts(space: gym.Space, obs: Any) -> tuple[list[Array], list[Array], list[Array]]:
    """The images, the vectors, and the discrete parts, which are 0 or 1. A table counts as a vector."""
    images, vectors, one_hots = [], [], []
    for part, x in parts_of(space, obs):
        if is_image(part) and not is_table(part):
            images.append(channels_last(x))
        elif isinstance(part, gym.spaces.Box):
            vectors.append(flatten(part, x))
        else:
            one_hots.append(flatten(part, x))
    return images, vectors, one_hots


def picture_scales(space: gym.Space, tables: bool = True) -> tuple[float, ...]:
    """The greatest size of each image's values by its bounds, or 1 if it has none. `tables` counts those as images."""
    images = [part for part, _ in parts_of(space) if is_image(part) and (tables or not is_table(part))]
    bounds = [np.abs([getattr(part, "low", 0), getattr(part, "high", 1)], dtype=float).max().item() for part in images]
    return tuple(bound if 0 < bound < 1e9 else 1.0 for bound in bounds)


def differ_in_scale(space: gym.Space, other: gym.Space) -> bool:
    """Whether their parts are of the same kinds and sizes, and an image has other bounds."""

    def layout(space: gym.Space) -> Any:
        names = list(space.keys()) if isinstance(space, gym.spaces.Dict) else []
        return names, [(type(part), part.shape, gym.spaces.flatdim(part)) for part, _ in parts_of(space)]

    def scales(space: gym.Space) -> Any:
        return picture_scales(space), picture_scales(space, tables=False)

    return scales(space) != scales(other) and layout(space) == layout(other)


def large_images(space: gym.Space) -> list[tuple[int, ...]]:
    """Their shapes. A small grid of codes, such as MiniGrid's, does well enough as a vector."""
    return [part.shape for part, _ in parts_of(space) if is_image(part) and sorted(part.shape)[-2] >= 16]


def warn_of_flat_images(space: gym.Space, first_obs: Any) -> None:
    """For a script whose `first_obs` is flat."""
    for shape in large_images(space) if getattr(first_obs, "ndim", 0) == 2 else []:
        say(f"warning: this script flattens the image of {shape}, unscaled. ppo_cnn.py learns from images.")
