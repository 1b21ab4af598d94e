"""Resetting only the copies that have ended."""

import jax
import numpy as np
import pytest

from cleanrl_utils.harness.simulators.jax.resets import MANY, with_resets


@pytest.mark.parametrize("copies", [1, 8, 9, 256, 1000])
def test_each_ended_copy_gets_its_own_start_at_a_cost_in_proportion(copies):
    computed = []

    def reset(seeds):
        jax.debug.callback(lambda seeds: computed.append(len(seeds)), seeds)
        return {"key": jax.vmap(jax.random.key)(seeds), "x": seeds[:, None] * np.ones(3)}

    seeds = 1 + np.arange(copies)
    stepped = {"key": jax.vmap(jax.random.key)(0 * seeds), "x": np.zeros((copies, 3))}
    step = jax.jit(lambda ended: with_resets(ended, reset, jax.numpy.asarray(seeds), stepped))
    rng = np.random.default_rng(0)
    for count in {min(n, copies) for n in (0, 1, 2, 5, 7, copies // MANY, copies // MANY + 1, copies)}:
        ended = rng.permutation(copies) < count
        computed.clear()
        after = step(ended)
        np.testing.assert_array_equal(after["x"], (seeds * ended)[:, None] * np.ones(3))
        np.testing.assert_array_equal(jax.random.key_data(after["key"])[:, 1], seeds * ended)
        jax.effects_barrier()
        assert count <= sum(computed) <= MANY * count
