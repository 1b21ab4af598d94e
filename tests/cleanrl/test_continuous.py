"""What continuous actions add: the Gaussian, the bounds, the normalisers and the MuJoCo backends."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from scripts import KEY, checkpoint, play, same, train

from cleanrl import ppo_continuous_action as ppo


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its warnings to a file in the current folder.


def test_the_gaussian_equals_scipys(rng):
    mean, action = rng.normal(size=(2, 4, 3))
    policy, plain = ppo.Policy(mean, np.log([0.1, 1, 3])), norm(mean, [0.1, 1, 3])
    assert_allclose(policy.log_prob(action), plain.logpdf(action).sum(-1), rtol=1e-5)
    assert_allclose(policy.entropy(), plain.entropy().sum(-1), rtol=1e-5)
    draws = policy.sample(policy.noise(KEY, (20_000, 4, 3)))
    assert_allclose([draws.mean(0), draws.std(0)], [plain.mean(), plain.std()], atol=0.08)


def test_a_range_is_rescaled_if_the_policy_would_start_near_one_of_its_bounds():
    lopsided = [(0, 4), (0, 1), (-10, 0), (-1, 5), (0, np.inf)]
    central = [(-1, 1), (-3, 3), (-0.4, 0.4), (-1, 1.1), (-np.inf, np.inf), (-3.4e38, 3.4e38)]
    assert ppo.needs_rescaling(*np.float32(lopsided + central).T).tolist() == [True] * 5 + [False] * 6


@pytest.mark.parametrize("shape", [(3, 4, 2), (5_000_000, 1)])
def test_running_moments_equal_numpys_and_do_not_drift(shape, optimised, rng):
    data = np.float32(rng.normal(size=shape).T + np.linspace(10, 11, shape[0])).T
    mask = rng.random(shape[:2]) < 0.9
    moments = lax.scan(lambda m, x: (m.merge(*x), None), ppo.Moments.initial(shape[2:]), (data, mask))[0]
    kept = data[mask].astype(float)
    mean = kept.sum(0) / (len(kept) + 1e-4)
    var = (((kept - mean) ** 2).sum(0) + 1e-4 * (1 + mean**2)) / (len(kept) + 1e-4)
    assert moments.seen == len(kept)
    assert_allclose([moments.mean[0], moments.var[0]], [mean, var], rtol=2e-5)


def test_normalisation_equals_a_loop_that_skips_reset_steps():
    args = ppo.Args(env_id="Pendulum-v1", env_kwargs={"max_episode_steps": 5}, gamma=0.9)
    raw_envs, envs, actions = ppo.Envs(args, [1, 2]), ppo.NormalisedEnvs(args, [1, 2]), np.zeros((20, 2, 1))
    raw = play(raw_envs, None, actions)[1]
    seen = play(envs, envs.begin(ppo.Normaliser.initial(3))[0], actions)[1]
    observations, returns, discounted = [*raw_envs.first_obs], [], 0
    for t in range(20):
        observations += [*raw.obs[t]]
        discounted = 0 if t % 6 == 5 else 0.9 * discounted + raw.reward[t]
        returns += [] if t % 6 == 5 else [*discounted]
        expected = (raw.obs[t] - np.mean(observations, 0)) / np.std(observations, 0)
        assert_allclose(seen.obs[t], expected, atol=0.02)
        assert_allclose(seen.reward[t], raw.reward[t] / np.std(returns), rtol=0.01)
    assert_array_equal(seen.raw_reward, raw.reward)


@pytest.mark.parametrize(
    "env_id, flags, backend, features, limit",
    [
        ("HalfCheetah-v4", {}, "envpool", 17, 1000),
        ("HalfCheetah-v5", {"env_kwargs": {"ctrl_cost_weight": 0.2}}, "gymnasium", 17, 1000),
        ("dm_control/cheetah-run-v0", {}, "envpool", 17, 1000),
        ("BallInCupCatch-v1", {}, "envpool", 8, 1000),
        ("Pendulum-v1", {}, "jax", 3, 200),
        ("Pendulum-v1", {"env_backend": "envpool"}, "envpool", 3, 200),
    ],
)
def test_real_tasks_end_by_their_time_limit_and_reset_on_the_next_step(env_id, flags, backend, features, limit, rng):
    envs = ppo.Envs(ppo.Args(env_id=env_id, **flags), [1, 2])
    steps = play(envs, envs.handle, rng.normal(size=(limit + 2, 2, envs.num_actions)))[1]
    assert (envs.backend, steps.obs.shape[-1], steps.obs.dtype) == (backend, features, np.float32)
    assert np.nonzero(steps.truncated)[0].tolist() == [limit - 1] * 2
    assert not steps.terminated.any()
    assert not steps.reward[limit].any()
    assert steps.obs.std(axis=0).all()


def test_both_backends_pay_alike_for_the_same_actions():
    costs = []
    for backend in ("envpool", "gymnasium"):
        envs = ppo.Envs(ppo.Args(env_backend=backend, env_kwargs={"forward_reward_weight": 0.0}), [1])
        costs.append(play(envs, envs.handle, np.float32([[[0.5] * 6], [[7.0] * 6]]))[1].reward.ravel())
    assert_allclose(costs, [[-0.15, -0.6]] * 2, rtol=1e-6)


def test_a_skewed_box_is_never_left_and_is_rescaled():
    run = train(ppo, env_id="probes:Skew-v0")
    assert "actions from -1 to 1" in run.output
    rewards = play(ppo.Envs(run.args, [1, 2]), None, np.float32([[[-999, 999], [999, -999]]]))[1].reward
    assert_allclose(rewards, [[-(1.5**2) - 1.5**2, -(0.6**2) - 0.5**2]], rtol=1e-5)


def test_the_normaliser_is_saved_and_used():
    run = train(ppo)
    assert "actions from -1 to 1" not in run.output
    assert checkpoint(run.folder)["state"]["normaliser"]["obs"]["seen"] == 128 + 2
    envs = ppo.Envs(run.args, [1])
    act = jax.jit(partial(ppo.act, run.args, envs))
    fresh = run.state._replace(normaliser=ppo.Normaliser.initial(17))
    assert not same(act(run.state, envs.first_obs, KEY), act(fresh, envs.first_obs, KEY))
