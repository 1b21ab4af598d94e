"""Rainbow's mathematics, and its priorities. test_replay.py has its n-step transitions."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats
from scripts import KEY, jitted

from cleanrl import rainbow_atari as rainbow


def test_draws_follow_the_priorities(rng):
    priority = np.float32(rng.uniform(0.1, 3, 50) * (rng.random(50) < 0.8))
    tree = rainbow.SumTree.empty(50).set(np.arange(50), priority[::-1]).set(np.arange(50), priority)
    slots, told = jitted(jax.vmap(partial(tree.draw, count=4)), jax.random.split(KEY, 5000))
    counts = np.bincount(slots.ravel(), minlength=50)
    assert np.array_equal(told, priority[slots])
    assert not counts[priority == 0].any()

    def fit(weights):
        own = np.float64(weights[priority > 0])
        return stats.chisquare(counts[priority > 0], counts.sum() * own / own.sum()).pvalue

    assert fit(priority) > 0.05 > 1e-6 > fit(priority**0.8)


def test_a_new_step_gets_the_largest_priority_so_far():
    obs = np.zeros((1, 4, 1, 1), np.uint8)
    step = rainbow.Experience(obs, np.zeros(1, int), np.zeros(1), obs, np.zeros(1, bool))
    add = jax.jit(lambda buffer: buffer.add(step, np.ones(1, bool)))
    buffer = add(add(add(rainbow.PrioritisedBuffer.empty(rainbow.Args(buffer_size=24), obs))))
    buffer = add(buffer.prioritise(np.array([0]), np.array([7.0])).prioritise(np.array([0]), np.array([2.0])))
    assert buffer.priorities.nodes[buffer.priorities.leaves :][:3].tolist() == [2, 7, 0]


def test_worked_importance_weights():
    assert rainbow.importance_weights(np.array([1.0, 4, 16]), 0.5).tolist() == [1, 0.5, 0.25]


def test_the_network_picks_the_next_action_and_the_target_network_evaluates_it():
    atoms = np.float32([0, 1, 2])
    own = np.float32([[[0.25, 0.5, 0.25], [0.1, 0.1, 0.8]]])  # It prefers action 1, and the target action 0.
    target = np.float32([[[0, 0, 1], [1, 0, 0]]])
    network = SimpleNamespace(atoms=atoms, apply=lambda probs, _, __, method=None: probs if method else probs @ atoms)
    batch = rainbow.NStepTransition(
        None, np.array([0]), reward=np.array([0.5]), next_obs=None, discount=np.array([0.9])
    )
    params = jax.device_put([own, target])
    loss, (errors, _) = rainbow.rainbow_loss(*params, network, batch, np.array([0.1]), KEY)
    assert [errors.item(), 10 * loss] == approx([-0.5 * np.log(0.25) - 0.5 * np.log(0.5)] * 2)


def test_a_noisy_layer_has_the_plain_formulas_mean_and_variance():
    layer, x = rainbow.NoisyLinear(4), np.linspace(-1, 2, 16, dtype=np.float32)[None]
    params = layer.init(KEY, x, None)
    drawn = jitted(jax.vmap(partial(layer.apply, params, x)), jax.random.split(jax.random.key(1), 40_000))
    square = np.sqrt(2 / np.pi)  # the mean of the square of one factor of the noise
    assert_allclose(drawn.mean(axis=0), layer.apply(params, x, None), atol=0.02)
    assert_allclose(drawn.var(axis=0), (0.5**2 / 16 * (x**2).sum() * square + 0.5**2 / 4) * square, rtol=0.05)
