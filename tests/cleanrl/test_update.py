"""What the flags of the update do. Scripts share its source, so it is tested once."""

from functools import cache, partial

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from pytest import approx
from scripts import AGENT, KEY, first_state, jitted, random_rollout, train, updates

from cleanrl import ppo


@cache
def iterate(remaining=1.0, **flags):
    """The weights, Adam's step count and the metrics after one update."""
    args = ppo.Args(**{"learning_rate": 0.01, "num_steps": 16} | flags)
    state, metrics = jitted(ppo.update, args, AGENT, first_state(args), *random_rollout(16, 4), remaining, KEY)
    return ravel_pytree(state.params)[0], updates(state), metrics


def test_target_kl_skips_the_remaining_epochs():
    assert iterate()[1] == iterate(target_kl=100.0)[1] == 16
    _, steps, metrics = iterate(target_kl=1e-9)
    assert steps == 4
    assert metrics["losses/entropy"] == approx(np.log(3), abs=0.1)  # skipped epochs are not averaged in


def test_annealing_scales_the_learning_rate_and_the_clip_range():
    assert_allclose(iterate(0.5, anneal_clip_coef=True, learning_rate=0.02, clip_coef=0.4)[0], iterate()[0], atol=1e-5)
    assert_allclose(iterate(0.5, anneal_lr=False)[0], iterate()[0], atol=1e-5)


@pytest.mark.parametrize("flag", [{"clip_vloss": False}, {"norm_adv": False}, {"max_grad_norm": 99.0}], ids=str)
def test_the_flag_changes_the_weights(flag):
    assert np.abs(iterate(**flag)[0] - iterate()[0]).max() > 1e-3


def test_the_learning_rate_falls_linearly_over_a_run():
    run = train(ppo, learning_rate=0.4, total_timesteps=150)
    assert_allclose(run.curves["charts/learning_rate"], [[32, 0.4], [64, 0.3], [96, 0.2], [128, 0.1]])


def test_the_flattened_optimiser_equals_the_plain_one(rng):
    grads = [{"a": rng.normal(size=3), "b": rng.normal(size=(2, 2)) * scale} for scale in (1e-4, 1, 9)]
    grads = jax.tree.map(np.float32, grads)

    def changes(optimiser):
        state = optimiser.init(grads[0])
        for grad in grads:
            change, state = optimiser.update(grad, state)
            yield change

    plain = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.1, eps=1e-5))
    same = partial(assert_allclose, rtol=1e-5)
    jax.tree.map(same, list(changes(ppo.make_optimiser(ppo.Args(), 0.1))), list(changes(plain)))
