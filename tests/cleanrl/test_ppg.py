"""Phasic Policy Gradient: its first weights, what each phase may change, and stopping inside a phase."""

from functools import cache, partial
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scripts import KEY, each, jitted, random_rollout, same, stopped_and_resumed

from cleanrl import ppg_procgen as ppg

OBS = np.random.default_rng(0).integers(256, size=(4, 8, 8, 8, 3), dtype=np.uint8)  # 4 rollouts of 8 steps


def first_state(args, agent, obs):
    return ppg.initialise(args, agent, SimpleNamespace(first_obs=obs))


@cache
def prepare(**flags):
    args = ppg.Args(num_envs=2, num_steps=8, n_iteration=2, num_aux_rollouts=2, num_minibatches=1, **flags)
    agent = ppg.Agent(3, args.dual_network)
    return args, agent, jitted(first_state, args, agent, OBS[0])


def test_the_weights_into_each_output_unit_have_the_published_norm():
    *_, state = prepare()
    heads = state.params["params"] | {"aux": state.aux_head}
    for name, layer in (heads.pop("trunk") | heads).items():
        expected = {"entry": 1, "block": 0.639, "dense": 1.4}.get(name.split("_")[0], 0.1)
        assert np.linalg.norm(layer["kernel"].reshape(-1, len(layer["bias"])), axis=0) == approx(expected, rel=1e-3)
        assert not layer["bias"].any()


@pytest.mark.parametrize("flags, reached", [({}, {"value"}), ({"dual_network": True}, {"value", "critic_trunk"})])
def test_the_value_heads_gradient_stays_out_of_the_policys_trunk(flags, reached):
    _, agent, state = prepare(**flags)
    grads = jitted(jax.grad(lambda params: agent.apply(params, OBS[0])[1].sum()), state.params)["params"]
    assert {name for name, part in grads.items() if any(map(np.any, jax.tree.leaves(part)))} == reached


@each([ppg])
def test_the_stored_targets_bootstrap_at_a_time_limit_alone(script, probe):
    args = probe("Endings", num_steps=4, gamma=0.9, gae_lambda=0.0, norm_reward=False)
    envs, agent = ppg.ScaledEnvs(args, [1, 2]), ppg.Agent(2, dual=False)
    state = jitted(ppg.initialise, args, agent, envs)
    state.params["params"]["value"] = {"kernel": np.zeros((256, 1)), "bias": np.full(1, 5.0)}
    stored = jitted(lambda *inputs: ppg.iterate(*inputs)[-1], args, agent, envs, state, envs.begin(state.moments), 1.0)
    assert stored.valid[:, 0].tolist() == [True, True, False, True]
    assert stored.target.T[stored.valid.T] == approx([0.9 * 5, 1 + 0.9 * 5, 1] * 2)


def test_the_auxiliary_loss_on_worked_numbers():
    policy, old = ppg.Policy(np.log([[0.5, 0.5], [0.9, 0.1]])), ppg.Policy(np.log([[0.8, 0.2], [0.1, 0.9]]) + 3)
    value, aux_value, target, valid = np.array([2.0, 9]), np.array([4.0, 9]), np.ones(2), np.array([True, False])
    loss, metrics = ppg.auxiliary_loss(ppg.Args(beta_clone=2.0), policy, value, aux_value, old, target, valid)
    kl = 0.8 * np.log(1.6) + 0.2 * np.log(0.4)
    assert [loss, *metrics.values()] == approx([5 + 2 * kl, kl, 4.5, 0.5], rel=1e-5)


@pytest.mark.slow
def test_the_auxiliary_phase_lowers_the_value_error_and_keeps_the_policy():
    args, agent, state = prepare(e_auxiliary=20, separate_optimisers=True)
    policy = state.params["params"]["policy"]
    policy["kernel"] = 10 * policy["kernel"]  # A sharper policy has more to lose.
    rollouts = ppg.Rollouts(OBS, np.float32(OBS[:, :, :4, :4].mean(axis=(2, 3, 4)) / 10 - 12), np.ones((4, 8), bool))
    after, metrics = ppg.AuxiliaryPhase(args, agent)(state, rollouts, 1e-3)
    at_first = 0.5 * np.mean(rollouts.target**2)
    assert metrics["losses/aux/aux_value_loss"] < 0.2 * at_first
    assert metrics["losses/aux/real_value_loss"] < 0.5 * at_first
    assert 0 < metrics["losses/aux/kl_loss"] < 0.02
    optimisers = after.opt_state, after.aux_opt_state, after.aux_head_opt_state
    assert [optax.tree.get(opt_state, "count") for opt_state in optimisers] == [0, 40, 40]

    # With momentum in its optimiser, the auxiliary head still stands still in a policy phase.
    rollout, advantage = random_rollout(8, 2)
    later, _ = jitted(ppg.update, args, agent, after, rollout._replace(obs=OBS[:2].swapaxes(0, 1)), advantage, 1.0, KEY)
    assert not same(later.params, after.params)
    assert same(later[-3:], after[-3:])


def test_accumulating_the_auxiliary_gradient_takes_less_memory():
    def memory(parts):
        args, agent = ppg.Args(n_aux_grad_accum=parts), ppg.Agent(3, dual=False)
        minibatch = ppg.Rollouts(np.zeros((2, 15, 64, 64, 3), np.uint8), np.zeros((2, 15)), np.ones((2, 15), bool))
        state = jax.eval_shape(partial(first_state, args, agent), minibatch.obs[0])
        step = ppg.AuxiliaryPhase(args, agent).step.lower(state, minibatch, np.zeros((2, 15, 3)), 0.1)
        return step.compile().memory_analysis().temp_size_in_bytes

    assert memory(10) < memory(1) / 3


def test_the_buffer_holds_whole_rollouts_of_bytes():
    rollouts = ppg.Rollouts.empty(prepare()[0], OBS[0])
    for i, obs in enumerate(np.split(OBS, 2)):
        rollouts.store(i, ppg.Rollouts(obs.swapaxes(0, 1), np.full((8, 2), i), np.ones((8, 2), bool)))
    assert (rollouts.obs.dtype, rollouts.target[:, 0].tolist()) == (np.uint8, [0, 0, 1, 1])
    assert np.array_equal(rollouts.obs, OBS)


@each([ppg])
def test_a_run_stopped_inside_a_phase_repeats_that_phase(script, probe, capsys):
    args = probe("Count", total_timesteps=170, anneal_lr=True, checkpoint_interval=0.0)
    run = stopped_and_resumed(ppg, args, 96)
    assert "Stopped at step 96. To go on from step 64" in capsys.readouterr().out
    assert "Resuming at step 64." in run.output
    rates = [[32 * (i + 1), args.learning_rate * (1 - i / 4)] for i in range(4)]  # over the run, not within a phase
    assert_allclose(run.curves["charts/learning_rate"], rates, rtol=1e-6)
    assert run.steps("losses/aux/kl_loss") == [64, 128]
