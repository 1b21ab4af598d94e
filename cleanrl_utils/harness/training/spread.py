"""Sharing a run's seeds out among the cores of a CPU, or among GPUs. Each device trains its own seeds alone.

JAX splits an array only into equal parts. So if the seeds do not divide evenly, the last device also trains copies of
the last seed. Those are cut off after each call, which leaves the whole of each result on every device.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cleanrl_utils.harness.simulators.simulator import SEEDS_AXIS
from cleanrl_utils.harness.storage.pytrees import is_in_buffer
from cleanrl_utils.harness.system.device import is_cpu
from cleanrl_utils.harness.training.dataset import Dataset
from cleanrl_utils.harness.training.seeds import has_rows, is_marked

SMALL_BUFFER = 1_000_000  # bytes for each seed. Copying a larger one after each call costs more than a device gains.
ROWS = PartitionSpec(SEEDS_AXIS)
WHOLE = PartitionSpec()


class Spread:
    """The fewest of `devices` on which `num_seeds` finish as soon as on all."""

    def __init__(self, num_seeds: int, devices: list[Any], buffer_bytes: int = 0) -> None:
        self.num_seeds = num_seeds
        self.per_device = math.ceil(num_seeds / len(devices))
        while buffer_bytes > SMALL_BUFFER * num_seeds and num_seeds % self.per_device:
            self.per_device += 1
        self.is_even = num_seeds % self.per_device == 0
        self.mesh = Mesh(devices[: math.ceil(num_seeds / self.per_device)], (SEEDS_AXIS,))
        self.sharding = NamedSharding(self.mesh, ROWS if self.is_even else WHOLE)
        self.cut = jax.jit(lambda tree: jax.tree.map(lambda x: x[:num_seeds], tree), out_shardings=self.sharding)
        self.dataset: Dataset | None = None  # the last that was placed

    def place(self, x: Any) -> Any:
        """On the devices, or JAX would compile again for an array that arrives on others."""
        if isinstance(x, Dataset):
            if x is not self.dataset:  # Each GPU gets a copy, and a CPU's cores use the original.
                self.dataset = x
                arrays = jax.tree.map(np.asarray, x) if is_cpu() else x
                self.everywhere = jax.device_put(arrays, NamedSharding(self.mesh, WHOLE), may_alias=True)
            return self.everywhere
        is_placed = getattr(x, "sharding", None) == self.sharding
        return x if is_placed or not has_rows(x, self.num_seeds) else jax.device_put(x, self.sharding)

    def place_state(self, state: Any) -> Any:
        def move(keys: Any, x: Any) -> Array:
            moved = self.place(x).block_until_ready()
            if is_in_buffer(keys) and isinstance(x, Array) and self.is_even and moved is not x:
                x.delete()  # or the script's reference to it would double the memory
            return moved

        return jax.tree.map_with_path(move, state)

    def map(self, f: Callable) -> Callable:
        """For `f(stacked, shared)`. Each device does its own rows, padding included.

        In JAX 0.11, XLA crashes on an empty array that enters `shard_map`, as an argument or as a constant. So each
        device makes its own, and a `jit` keeps the constants inside.
        """
        rows = np.arange(self.mesh.size * self.per_device).clip(max=self.num_seeds - 1)

        def fill_in(like: Any, own: Any) -> Any:
            return np.zeros(like.shape, like.dtype) if own is None else own

        def on_all(stacked: Any, shared: Any) -> Any:
            like = jax.tree.map(lambda x: x[: self.per_device], stacked), shared
            on_one = jax.jit(lambda *own: f(*jax.tree.map(fill_in, like, own)))
            padded = stacked if self.is_even else jax.tree.map(lambda x: x[rows], stacked)
            on_each = jax.shard_map(on_one, mesh=self.mesh, in_specs=(ROWS, WHOLE), out_specs=ROWS, check_vma=False)
            return on_each(*jax.tree.map(lambda x: x if np.size(x) else None, (padded, shared)))

        return on_all

    def jit(self, jit: Callable, f: Callable, options: dict[str, Any]) -> Callable:
        # Padded results could not take the arguments' places.
        compiled = jit(f, **{name: x for name, x in options.items() if self.is_even or not name.startswith("donate_")})

        def call(*arguments: Any, **named: Any) -> Any:
            arguments, named = jax.tree.map(self.place, (arguments, named), is_leaf=is_marked)
            results = compiled(*arguments, **named)
            return results if self.is_even else self.cut(jax.block_until_ready(results))

        return call
