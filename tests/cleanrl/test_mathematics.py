"""The pure functions. Scripts share their source, so each is tested once."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytest import approx
from scripts import KEY, generators, jitted

from cleanrl import ppo
from cleanrl_utils.harness.training.seeds import env_seeds


def transitions(**fields):
    return ppo.Transition(**dict.fromkeys(ppo.Transition._fields) | fields)


def minibatch(rng, size=12):
    valid = np.r_[True, True, rng.random(size - 2) < 0.8]
    old = transitions(
        action=rng.integers(3, size=size), log_prob=-2 * rng.random(size), value=rng.normal(size=size), valid=valid
    )
    return rng.normal(size=(size, 3)), rng.normal(size=size), old, rng.normal(size=size)


@pytest.mark.parametrize("ending, expected", [("truncated", [1.985, 2.3, 0.95]), ("terminated", [1.175, 0.5, 0.95])])
def test_gae_on_worked_numbers(ending, expected):
    endings = {"terminated": False, "truncated": False, ending: np.arange(3) == 1}
    rollout = transitions(reward=1.0, value=0.5, **endings)
    assert ppo.gae(rollout, np.array([0.5, 2.0, 0.5]), 0.9, 0.5).tolist() == approx(expected)


@given(generators, st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_errors_to_the_episodes_end(rng, gamma, gae_lambda):
    (reward, value, next_value), (terminated, truncated) = rng.normal(size=(3, 9, 2)), rng.random((2, 9, 2)) < 0.2
    expected = np.zeros((9, 2))
    for t, env in np.ndindex(9, 2):
        for later in range(t, 9):
            at = later, env
            error = reward[at] + (0 if terminated[at] else gamma * next_value[at]) - value[at]
            expected[t, env] += (gamma * gae_lambda) ** (later - t) * error
            if terminated[at] or truncated[at]:
                break
    rollout = transitions(reward=reward, value=value, terminated=terminated, truncated=truncated)
    assert_allclose(jax.jit(ppo.gae)(rollout, next_value, gamma, gae_lambda), expected, atol=1e-4)


@given(generators, st.booleans(), st.booleans())
def test_the_loss_equals_a_loop_over_the_valid_samples(rng, norm_adv, clip_vloss):
    logits, value, old, advantage = minibatch(rng)
    kept, rows = advantage[old.valid], []
    for i in np.flatnonzero(old.valid):
        p = np.exp(logits[i]) / np.exp(logits[i]).sum()
        ratio = p[old.action[i]] / np.exp(old.log_prob[i])
        a = (advantage[i] - kept.mean()) / kept.std(ddof=1) if norm_adv else advantage[i]
        values = [value[i], np.clip(value[i], old.value[i] - 0.2, old.value[i] + 0.2)][: 1 + clip_vloss]
        row = {
            "policy_loss": -a * (min(ratio, 1.2) if a > 0 else max(ratio, 0.8)),
            "value_loss": max((v - old.value[i] - advantage[i]) ** 2 for v in values) / 2,
            "entropy": -p @ np.log(p),
            "old_approx_kl": -np.log(ratio),
            "approx_kl": ratio - 1 - np.log(ratio),
            "clipfrac": not 0.8 <= ratio <= 1.2,
        }
        rows.append(row | {"loss": row["policy_loss"] + 0.3 * row["value_loss"] - 0.07 * row["entropy"]})
    args = ppo.Args(clip_vloss=clip_vloss, vf_coef=0.3, ent_coef=0.07)
    scaled = ppo.standardise(advantage, old.valid) if norm_adv else advantage
    loss, metrics = ppo.ppo_loss(args, ppo.Policy(logits), value, old, scaled, old.value + advantage, 0.2)
    expected = {f"losses/{tag}": np.mean([row[tag] for row in rows]) for tag in rows[0]}
    assert {tag: float(x) for tag, x in metrics.items()} == approx(expected, abs=1e-4)
    assert loss == metrics["losses/loss"]


@pytest.mark.parametrize("valid", [0, 1, 5])
def test_reset_steps_get_no_gradient_and_few_valid_samples_no_nan(valid, rng):
    logits, value, old, advantage = minibatch(rng)
    old = old._replace(valid=np.arange(12) < valid)
    args, scaled = ppo.Args(clip_vloss=False), ppo.standardise(advantage, old.valid)
    gradient = jax.grad(lambda out: ppo.ppo_loss(args, *out, old, scaled, old.value + advantage, 0.2)[0])
    grads = jitted(gradient, (ppo.Policy(logits), value))
    for grad in jax.tree.leaves(grads):
        assert np.isfinite(grad).all()
        assert grad[:valid].all()
        assert not grad[valid:].any()


def test_samples_follow_the_policy():
    policy = ppo.Policy(np.log([[0.1, 0.2, 0.7]]))
    actions = policy.sample(policy.noise(KEY, (20_000, 3)))
    assert np.bincount(actions) / 20_000 == approx([0.1, 0.2, 0.7], abs=0.01)


def test_explained_variance():
    target, mask = np.array([1.0, 2.0, 3.0, 99.0]), np.arange(4) < 3
    assert ppo.explained_variance(target * mask, target, mask) == 1
    assert ppo.explained_variance(np.zeros(4), target, mask) == 0
    assert ppo.explained_variance(target / 2, target, mask) == approx(0.75)
    assert np.isnan(ppo.explained_variance(target, np.ones(4), mask))


def test_runs_resumes_and_evaluations_share_no_environment_seed():
    occasions = [(seed, use, step) for seed in range(1, 11) for use in ("train", "eval") for step in (0, 1, 512)]
    seeds = [seed for occasion in occasions for seed in env_seeds(*occasion, 8)]
    assert len(set(seeds)) == 8 * len(occasions)
    assert 0 <= min(seeds) < max(seeds) < 2**31
