"""The harness's loops and speed tricks, each against the plain way of doing the same."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scripts import assert_close
from toy_runs import ITERATED, Run

from cleanrl_utils.harness import convolutions
from cleanrl_utils.harness.loops import every, for_range, scan_until
from cleanrl_utils.harness.sampling import uniform_and_randint
from cleanrl_utils.harness.shuffling import permutation

SHAPE = (500, 200)


@pytest.mark.parametrize("stop, total, logged", [(8, 9, {"all": 4.5, "thirds": 4.5}), (3, 0, {"all": 2}), (1, 0, {})])
def test_loops_log_the_mean_of_what_ran(stop, total, logged):
    def turn(state, i):
        state, metrics = every(3, i, lambda state: (state + i, {"thirds": 1.0 * i}), state)
        return state, metrics | {"all": 1.0 * i}

    state, metrics = for_range(2, stop, turn, jnp.int32(0))
    curves = Run().edit({ITERATED: f"    metrics = OWN\n{ITERATED}"}, OWN=metrics).train(env_id="wild:Coin-v0").curves
    assert (state, {tag: curves[tag][0, 1] for tag in metrics if tag in curves}) == (total, logged)


def test_a_scan_that_stops_early_has_the_mean_of_the_turns_that_ran():
    state, outputs = scan_until(lambda x: x > 2, lambda state, x: (state + x, x), 0.0, jnp.array([1.0, 5, 7, 9]))
    assert (state, outputs.mean()) == (6, 3)


@pytest.mark.parametrize("size", [1, 512, 2048])
def test_the_permutation_is_jaxs(size):
    keys = jax.random.split(jax.random.PRNGKey(0), 3)
    np.testing.assert_array_equal(
        *(jax.jit(jax.vmap(f, (0, None)), static_argnums=1)(keys, size) for f in (permutation, jax.random.permutation))
    )


def test_convolutions_of_several_seeds_have_the_plain_gradients(rng):
    x, kernel = rng.normal(size=(2, 3, 6, 6, 2)), rng.normal(size=(2, 3, 3, 2, 4))
    ours = partial(convolutions.conv3x3, bias=0)
    plain = partial(convolutions.convolve, stride=1, padding=1)
    gradients = [jax.grad(lambda *both, f=f: (f(*both) ** 2).sum(), (0, 1)) for f in (ours, plain)]
    assert_close(*(jax.jit(jax.vmap(gradient))(x, kernel) for gradient in gradients))


def joint_counts(uniform, integer):
    """How often each pair of a tenth of [0, 1] and an integer below 3 was drawn."""
    return np.histogram2d(np.ravel(uniform), np.ravel(integer), bins=(10, 3), range=[(0, 1), (0, 3)])[0].ravel()


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey], ids=["typed", "raw"])
@pytest.mark.parametrize("split", [False, True], ids=["one key", "a key each"])
def test_the_draws_are_distributed_as_the_plain_independent_ones(make_key, split):
    uniform, integer = uniform_and_randint(jax.random.split(make_key(0), SHAPE) if split else make_key(0), SHAPE, 3)
    plain = jax.random.uniform(make_key(1), SHAPE), jax.random.randint(make_key(2), SHAPE, 0, 3)
    assert [(x.shape, x.dtype) for x in (uniform, integer)] == [(x.shape, x.dtype) for x in plain]
    assert joint_counts(uniform, integer).sum() == uniform.size
    assert stats.chi2_contingency([joint_counts(uniform, integer), joint_counts(*plain)]).pvalue > 0.01


def test_keys_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"draws of shape \(4,\) need one key or keys of that shape, not of \(3,\)"):
        uniform_and_randint(jax.random.split(jax.random.key(0), 3), (4,), 2)
