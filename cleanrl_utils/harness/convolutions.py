"""Convolutions and pooling that equal the plain ones, and are much faster on a CPU. Images are [batch, H, W, C]."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from cleanrl_utils.harness.system.device import use_cpu_tricks

# The 9 positions of a pooling window, in the 2 x 2 blocks of 2 x 2 pixels that it reaches. -1 is outside it.
POSITIONS = np.pad(np.arange(9, dtype=np.int8).reshape(3, 3), (1, 0), constant_values=-1).reshape(2, 2, 2, 2)


def conv(x: Array, kernel: Array, bias: Array, stride: int) -> Array:
    """A convolution without padding. On a CPU, the plain gradient is over 10 times slower in a compiled loop."""
    if not use_cpu_tricks():
        return convolve(x, kernel, stride) + bias
    is_grid = stride == 1 and max(x.shape[1:]) < 16
    return (convolve_patches(x, kernel) if is_grid else cpu_convolve(x, kernel, stride, 0)) + bias


def convolve_patches(x: Array, kernel: Array) -> Array:
    """`convolve` with stride 1, as one product of matrices. For a small grid, a CPU does that faster."""
    size, _, _, features = kernel.shape
    height, width = (side - size + 1 for side in x.shape[1:3])
    shifts = [x[:, row : row + height, col : col + width] for row, col in product(range(size), repeat=2)]
    patches = lax.collapse(jnp.concatenate(shifts, axis=-1), 0, 3)
    return (patches @ kernel.reshape(-1, features)).reshape(len(x), height, width, features)


def conv3x3(x: Array, kernel: Array, bias: Array) -> Array:
    """`conv` for a 3 x 3 kernel, with stride 1 and 1 pixel of padding on each side."""
    return (cpu_convolve if use_cpu_tricks() else convolve)(x, kernel, 1, 1) + bias


def convolve(x: Array, kernel: Array, stride: int, padding: int = 0, dilation: int = 1) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, None, (dilation, dilation), layout
    )


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def cpu_convolve(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """`convolve`, with both gradients computed as convolutions in the one layout that XLA runs fast on a CPU.

    `vmap` turns each of the three into a loop, since its grouped convolutions would be slow.
    """
    return sequential_vmap(partial(convolve, stride=stride, padding=padding))(x, kernel)


def convolve_gradients(stride: int, padding: int, inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    dx = sequential_vmap(partial(input_gradient, x.shape, stride, padding))(kernel, dy)
    dkernel = sequential_vmap(partial(kernel_gradient, stride, padding))(x, dy)
    return dx, dkernel[: len(kernel), : len(kernel)]


def kernel_gradient(stride: int, padding: int, x: Array, dy: Array) -> Array:
    """The batch takes the place of the channels. The barriers keep XLA from folding that back into a slow layout."""
    images, filters = lax.optimization_barrier((x.swapaxes(0, 3), dy.transpose(1, 2, 0, 3)))
    return lax.optimization_barrier(convolve(images, filters, 1, padding, dilation=stride)).transpose(1, 2, 0, 3)


def input_gradient(shape: tuple[int, ...], stride: int, padding: int, kernel: Array, dy: Array) -> Array:
    """Each stride x stride block of pixels counts as one deep pixel, so no work is spent on gaps."""
    size, _, channels, features = kernel.shape
    taps = math.ceil(size / stride)
    padded = jnp.pad(kernel, [(0, taps * stride - size)] * 2 + [(0, 0)] * 2)
    blocks = padded.reshape(taps, stride, taps, -1, features)
    flipped = blocks[::-1, :, ::-1].transpose(0, 2, 4, 1, 3).reshape(taps, taps, features, -1)
    deep = convolve(dy, lax.optimization_barrier(flipped), 1, taps - 1 - padding)
    batch, height, width, _ = deep.shape
    dx = deep.reshape(batch, height, width, stride, -1).swapaxes(2, 3).reshape(batch, height * stride, -1, channels)
    return lax.pad(dx, 0.0, [(0, wanted - got, 0) for wanted, got in zip(shape, dx.shape, strict=True)])


cpu_convolve.defvjp(lambda x, kernel, *sizes: (cpu_convolve(x, kernel, *sizes), (x, kernel)), convolve_gradients)


@jax.custom_vjp
def max_pool(x: Array) -> Array:
    """Over 3 x 3, with stride 2 and 1 of padding on both sides. On a CPU, `nn.max_pool` has a slow gradient."""
    maxima, _ = pool_with_argmax(x)
    return maxima


def materialise(tree: Any) -> Any:
    """The same arrays, kept from being fused on a CPU, which cannot vectorise a loop with padding fused into it."""
    return lax.optimization_barrier(tree) if use_cpu_tricks() else tree


def pool_with_argmax(x: Array) -> tuple[Array, Array]:
    """Each window's maximum, and the first of its 9 positions that has it, counted row by row."""
    _, height, width, _ = x.shape
    padded = materialise(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-jnp.inf))
    candidates = [padded[:, row : row + height : 2, col : col + width : 2] for row in range(3) for col in range(3)]
    maxima = materialise(reduce(jnp.maximum, candidates))
    positions = jnp.full(maxima.shape, 8, jnp.int8)
    for position in reversed(range(8)):
        positions = jnp.where(candidates[position] == maxima, position, positions)
    return maxima, positions


def pool_gradient(positions: Array, dy: Array) -> tuple[Array]:
    """Each block of 2 x 2 pixels lies in its own window, and in parts of those to its right and below it."""
    batch, height, width, channels = dy.shape
    dy, positions = materialise([jnp.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)]) for x in (dy, positions)])
    dx = jnp.zeros(())
    for down, right in product(range(2), repeat=2):
        own_positions = POSITIONS[1 - down, :, 1 - right]
        window = np.s_[:, down : down + height, None, right : right + width, None]
        dx += jnp.where(positions[window] == own_positions[:, None, :, None], dy[window], 0)
    return (materialise(dx).reshape(batch, 2 * height, 2 * width, channels),)


max_pool.defvjp(pool_with_argmax, pool_gradient)


def in_chunks(f: Callable[[Array], Array], batch: Array) -> Array:
    """`f(batch)` for an `f` that treats each sample alone. On a CPU, small parts stay in the cache."""
    parts = min(math.ceil(len(batch) / 32), 8) if use_cpu_tricks() else 1
    return jnp.concatenate([f(part) for part in jnp.array_split(batch, parts)])


def in_halves(f: Callable[[Array], Array], batch: Array) -> Array:
    """`f(batch)` for an `f` that treats each sample alone. A CPU's cores share two halves better than one whole."""
    parts = 2 if use_cpu_tricks() and len(batch) >= 32 else 1
    return jnp.concatenate([f(part) for part in jnp.array_split(batch, parts)])
