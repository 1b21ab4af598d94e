"""Compiling a script's functions for all of a run's seeds, and for the devices that they are on."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from cleanrl_utils.harness.datasets import Dataset
from cleanrl_utils.harness.device import jit_convolutions
from cleanrl_utils.harness.envs import VectorEnvs
from cleanrl_utils.harness.flags import RunArgs, with_flags
from cleanrl_utils.harness.memory import size_in_bytes
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.storage.pytrees import data_to_key, is_in_buffer, key_to_data
from cleanrl_utils.harness.system.lapack import without_batched_lapack
from cleanrl_utils.harness.training.seeds import check_arguments, for_each_seed, has_axes, looks_stacked, mark_stacked
from cleanrl_utils.harness.training.spread import Spread


class Compiler:
    def __init__(self, num_seeds: int) -> None:
        self.num_seeds = num_seeds
        self.spread: Spread | None = None  # if the seeds are on several devices
        self.has_compiled = False
        self.last_num_steps = 0  # of an iteration that the budget ends inside
        self.runs_ahead = False  # whether Python goes on while the devices work

    def choose_devices(self, state: Any, envs: Any, is_offline: bool) -> None:
        """Python environments would only take turns, so they get one."""
        can_spread = is_offline or (isinstance(envs, VectorEnvs) and envs.simulator.can_spread())
        if self.has_compiled or not can_spread:
            return
        buffer = [x for keys, x in jax.tree.leaves_with_path(state) if is_in_buffer(keys)]
        spread = Spread(self.num_seeds, jax.local_devices(), size_in_bytes(buffer))
        self.spread = spread if spread.mesh.size > 1 else None

    def place_state(self, state: Any) -> Any:
        spread = self.spread
        if not spread:
            return state
        say(f"The {self.num_seeds} seeds train on {spread.mesh.size} devices.")

        def move(keys: Any, x: Any) -> Array:
            moved = spread.place(x).block_until_ready()
            if is_in_buffer(keys) and isinstance(x, Array) and spread.is_even and moved is not x:
                x.delete()  # or the script's reference to it would double the memory
            return moved

        return jax.tree.map_with_path(move, state)

    def agent_on_one_device(self, state: Any) -> Any:
        """For an evaluation, which needs no buffer."""
        if not self.spread:
            return state

        def fetch(keys: Any, x: Any) -> Any:
            """By way of NumPy, or JAX would keep the devices in the array's type."""
            return None if is_in_buffer(keys) else data_to_key(x, jax.device_put(np.asarray(key_to_data(x))))

        return jax.tree.map_with_path(fetch, state)

    def jit(self, f: Callable, fixed: tuple[Any, ...], convolutions: bool, options: dict[str, Any]) -> Callable:
        compiled: dict[int, Callable] = {}

        def call(*arguments: Any, **named: Any) -> Any:
            steps = self.last_num_steps
            if not compiled:
                check_arguments(f, fixed, [*arguments, *named.values()], self.num_seeds)
            if steps not in compiled:
                own = [with_flags(x, num_steps=steps) if steps and isinstance(x, RunArgs) else x for x in fixed]
                compiled[steps] = self.compile(f, own, jit_convolutions if convolutions else jax.jit, options)
            return mark_stacked(compiled[steps](*arguments, **named), self.num_seeds)

        return call

    def compile(self, f: Callable, fixed: list[Any], jit: Callable, options: dict[str, Any]) -> Callable:
        self.has_compiled = True
        spread = self.spread
        if spread and not spread.is_even:  # The padded results could not take the arguments' places.
            options = {name: value for name, value in options.items() if not name.startswith("donate_")}
        compiled = jit(without_batched_lapack(for_each_seed(self.num_seeds, f, *fixed, spread=spread)), **options)
        if not spread:
            return compiled

        def place(argument: Any) -> Any:
            """JAX would compile again for an array that arrives on other devices."""
            if isinstance(argument, Dataset):
                return spread.share(argument)
            if not looks_stacked(argument, self.num_seeds):
                return argument
            return jax.tree.map(lambda x: spread.place(x) if has_axes(x) else x, argument)

        def call(*arguments: Any, **named: Any) -> Any:
            results = compiled(*map(place, arguments), **{name: place(x) for name, x in named.items()})
            results = spread.without_padding(results)
            # After a long iteration, the script's own mean over the seeds could make one device wait too long.
            return results if self.runs_ahead else jax.block_until_ready(results)

        return call
