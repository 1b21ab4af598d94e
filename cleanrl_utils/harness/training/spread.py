"""Sharing a run's seeds out among the cores of a CPU, or among GPUs. Each device trains its own seeds alone.

JAX splits an array only into equal parts. So if the seeds do not divide evenly, the last device also trains copies of
the last seed. Those are cut off after each call, which leaves the whole of each result on every device.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cleanrl_utils.harness.envs import SEEDS_AXIS

SMALL_BUFFER = 1_000_000  # bytes for each seed. Copying a larger one after each call costs more than a device gains.
ROWS = PartitionSpec(SEEDS_AXIS)


class Spread:
    """The fewest of `devices` on which `num_seeds` finish as soon as on all."""

    def __init__(self, num_seeds: int, devices: list[Any], buffer_bytes: int = 0) -> None:
        self.num_seeds = num_seeds
        self.per_device = math.ceil(num_seeds / len(devices))
        while buffer_bytes > SMALL_BUFFER * num_seeds and not self.is_even:
            self.per_device += 1
        self.mesh = Mesh(devices[: math.ceil(num_seeds / self.per_device)], (SEEDS_AXIS,))
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.sharding = NamedSharding(self.mesh, ROWS) if self.is_even else self.everywhere
        self.shared: dict[int, tuple[Array, Array]] = {}  # by its id: an array, and the same on every device

    @property
    def is_even(self) -> bool:
        return self.num_seeds % self.per_device == 0

    def place(self, stacked: Any) -> Any:
        """An array with a row for each seed, on the devices."""
        is_placed = isinstance(stacked, Array) and stacked.sharding == self.sharding
        return stacked if is_placed else jax.device_put(stacked, self.sharding)

    def share(self, arrays: Any) -> Any:
        """For all seeds to read. Each GPU gets a copy, and a CPU's cores use the original. A next call reuses them."""
        earlier, self.shared = self.shared, {}

        def share_one(x: Any) -> Any:
            if not isinstance(x, Array):
                return x
            if id(x) not in earlier:
                original = np.asarray(x) if jax.default_backend() == "cpu" else x
                earlier[id(x)] = x, jax.device_put(original, self.everywhere, may_alias=True)
            _, everywhere = self.shared[id(x)] = earlier[id(x)]
            return everywhere

        return jax.tree.map(share_one, arrays)

    def map(self, f: Callable, stacked: Any, shared: Any) -> Any:
        """`f` of each row of `stacked` and all of `shared`. Each device does its own rows, padding included."""
        if not self.is_even:
            rows = np.arange(self.mesh.size * self.per_device).clip(max=self.num_seeds - 1)
            stacked = jax.tree.map(lambda x: x[rows], stacked)
        places: dict[str, Any] = {"mesh": self.mesh, "in_specs": (ROWS, PartitionSpec()), "out_specs": ROWS}
        return jax.shard_map(jax.vmap(f, (0, None)), **places, check_vma=False)(stacked, shared)

    def without_padding(self, results: Any) -> Any:
        # XLA ends the process if one CPU device waits 40 seconds for another's data. So all finish first.
        return results if self.is_even else self.cut(jax.block_until_ready(results))

    @cached_property
    def cut(self) -> Callable:
        return jax.jit(lambda tree: jax.tree.map(lambda x: x[: self.num_seeds], tree), out_shardings=self.sharding)


def row_of(stacked: Any, index: int) -> np.ndarray:
    """`stacked[index]`, without fetching the rows that other devices hold."""
    for shard in stacked.addressable_shards if isinstance(stacked, Array) else []:
        rows = range(len(stacked))[shard.index[0]]
        if index in rows and shard.data.shape[1:] == stacked.shape[1:]:
            return np.asarray(shard.data)[rows.index(index)]
    return np.asarray(stacked)[index]
