"""Convolutions and pooling that equal the plain ones, and are much faster on a CPU. Images are [batch, H, W, C]."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from cleanrl_utils.harness.system.device import use_cpu_tricks

LAYOUT = ("NHWC", "HWIO", "NHWC")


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
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, None, (dilation, dilation), LAYOUT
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
    """The flipped kernel passes over `dy`, which is spread out by the stride and padded to the input's size."""
    flipped = lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3))
    unread = [(side + 2 * padding - len(kernel)) % stride for side in shape[1:3]]  # the last rows, and columns
    margin = len(kernel) - 1 - padding
    margins = [(margin, margin + more) for more in unread]
    return lax.conv_general_dilated(dy, flipped, (1, 1), margins, (stride, stride), None, LAYOUT)


cpu_convolve.defvjp(lambda x, kernel, *sizes: (cpu_convolve(x, kernel, *sizes), (x, kernel)), convolve_gradients)


def max_pool(x: Array) -> Array:
    """Over 3 x 3, with stride 2 and 1 of padding, for even sides. On a CPU, `nn.max_pool` has a slow gradient."""

    def greater(first: Array, second: Array) -> Array:
        return jnp.where(first >= second, first, second)  # `jnp.maximum` would split the gradient of a tie.

    for axis in (2, 1):
        pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        even, odd = jnp.unstack(pairs, axis=axis + 1)
        padded = lax.pad(odd, -jnp.inf, [(int(i == axis), 0, 0) for i in range(4)])
        previous_odd = lax.slice_in_dim(padded, 0, -1, axis=axis)
        x = greater(previous_odd, greater(even, odd))
    return x


def in_chunks(f: Callable[[Array], Array], batch: Array) -> Array:
    """`f(batch)` for an `f` that treats each sample alone. On a CPU, small parts stay in the cache."""
    parts = min(math.ceil(len(batch) / 32), 8) if use_cpu_tricks() else 1
    return jnp.concatenate([f(part) for part in jnp.array_split(batch, parts)])


def in_halves(f: Callable[[Array], Array], batch: Array) -> Array:
    """`f(batch)` for an `f` that treats each sample alone. A CPU's cores share two halves better than one whole."""
    parts = 2 if use_cpu_tricks() and len(batch) >= 32 else 1
    return jnp.concatenate([f(part) for part in jnp.array_split(batch, parts)])
