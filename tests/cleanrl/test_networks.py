"""The networks' sizes and first weights, and that each speed trick equals the plain formula."""

from functools import cache, partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scripts import KEY, Parts, each, has_replay, is_continuous, jitted
from selection import having

from cleanrl import c51_atari, dqn_atari, ppo, ppo_procgen
from cleanrl import ppo_atari_envpool_xla_jax as atari
from cleanrl import ppo_continuous_action as continuous
from cleanrl_utils.harness import convolutions
from cleanrl_utils.harness.device import jit_convolutions


@cache
def first_weights(script):
    return Parts(script, script.Args()).initialise()[0].params


def assert_uniform_as_in_pytorch(layers, tolerance):
    for part in ("kernel", "bias"):
        scaled = np.hstack([layer[part].ravel() * np.sqrt(layer["kernel"][..., 0].size) for layer in layers])
        assert (np.abs(scaled).max(), scaled.std()) == approx((1, 3**-0.5), rel=tolerance)


def assert_equal_with_gradients(network, plain, obs):
    params = jitted(network.init, KEY, obs[:1])

    def with_gradients(apply):
        outputs, backward = jax.vjp(lambda params: apply(params, obs), params)
        return jax.tree.leaves((outputs, backward(outputs)))

    fast = jit_convolutions(lambda: with_gradients(network.apply))()
    for ours, theirs in zip(fast, jitted(lambda: with_gradients(plain)), strict=True):
        assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def count(params):
    return sum(x.size for x in jax.tree.leaves(params))


def test_the_breakout_network_has_its_published_size_and_takes_bytes():
    obs = atari.Envs(atari.Args(), [1]).first_obs
    assert (count(first_weights(atari)), obs.shape, obs.dtype) == (1_686_693, (1, 4, 84, 84), np.uint8)


def test_the_impala_network_has_its_published_size_and_first_weights():
    assert count(jax.eval_shape(ppo_procgen.Agent(15).init, KEY, np.zeros((1, 64, 64, 3), np.uint8))) == 626_256
    variables = jitted(ppo_procgen.Impala().init, KEY, np.zeros((1, 8, 8, 3)))
    assert_uniform_as_in_pytorch(variables["params"].values(), 0.05)


@each([ppo, atari, continuous])
def test_weights_start_orthogonal_with_the_published_gains(script):
    gains, layers = [], dict(first_weights(script)["params"])
    if script is continuous:
        assert layers.pop("log_std").tolist() == [0] * 6
    for layer in layers.values():
        singular_values = np.linalg.svd(layer["kernel"].reshape(-1, len(layer["bias"])), compute_uv=False)
        assert_allclose(singular_values, singular_values[0], rtol=1e-3)
        assert not layer["bias"].any()
        gains.append(singular_values[0])
    assert sorted(gains) == approx([0.01, 1] + [2**0.5] * 4, rel=1e-3)


@each(x for x in having("linear") if has_replay(x) and x is not c51_atari)  # It has DQN's layers.
def test_weights_and_biases_start_uniform_as_in_pytorch(script):
    state, _ = Parts(script, script.Args(buffer_size=2), [0]).initialise()
    networks = [state.actor.params, *state.critics.params] if is_continuous(script) else [state.q.params]
    layers = [layer for params in jax.device_get(networks) for layer in params["params"].values()]
    assert_uniform_as_in_pytorch(layers, 0.07)
    assert len({layer["kernel"].tobytes() for layer in layers}) == len(layers)  # twin critics differ
    if script is dqn_atari:
        assert count(layers) == 1_686_180


@pytest.mark.parametrize("side, size, stride", [(84, 8, 4), (20, 4, 2), (9, 3, 1), (11, 4, 2), (12, 3, 2), (9, 2, 3)])
def test_cpu_convolve_has_the_gradients_of_the_plain_convolution(side, size, stride, rng):
    x, kernel = rng.normal(size=(3, side, side + 1, 4)), rng.normal(size=(size, size, 4, 5))
    dy = np.float32(rng.normal(size=jax.eval_shape(partial(convolutions.convolve, stride=stride), x, kernel).shape))

    def with_gradients(convolve):
        y, backward = jax.vjp(lambda *inputs: convolve(*inputs, stride, 0), x, kernel)
        return y, *backward(dy)

    fast, plain = (jitted(with_gradients, f) for f in (convolutions.cpu_convolve, convolutions.convolve))
    jax.tree.map(partial(assert_allclose, atol=1e-3), fast, plain)


@pytest.mark.parametrize("batch", [1, 70])
def test_the_atari_agent_equals_a_plain_nature_cnn_with_its_gradients(batch, rng):
    def plain(params, obs):
        layers, x = params["params"], obs.transpose(0, 2, 3, 1) / 255.0
        for i, (features, size, stride) in enumerate([(32, 8, 4), (64, 4, 2), (64, 3, 1)]):
            x = nn.relu(nn.Conv(features, (size, size), stride, "VALID").apply({"params": layers[f"Conv_{i}"]}, x))
        x = nn.relu(x.reshape(batch, -1) @ layers["Dense_0"]["kernel"] + layers["Dense_0"]["bias"])
        logits, value = (x @ layers[head]["kernel"] + layers[head]["bias"] for head in ("Dense_1", "Dense_2"))
        return logits, value[:, 0]

    assert_equal_with_gradients(atari.Agent(3), plain, rng.integers(256, size=(batch, 4, 44, 44), dtype=np.uint8))


@each(having("Impala"))
@pytest.mark.slow
def test_the_impala_network_equals_a_plain_one_with_its_gradients(script, rng):
    both_sides = ((1, 1), (1, 1))

    def plain(params, obs):
        def conv(x, name):
            layer = params["params"][name]
            return nn.Conv(len(layer["bias"]), (3, 3), padding=both_sides).apply({"params": layer}, x)

        x = obs / 255
        for stage in range(3):
            x = nn.max_pool(conv(x, f"entry_{stage}"), (3, 3), (2, 2), both_sides)
            for i in (0, 2):
                x += conv(nn.relu(conv(nn.relu(x), f"block_{stage}_{i}")), f"block_{stage}_{i + 1}")
        dense = params["params"]["dense"]
        return nn.relu(nn.relu(x.reshape(33, -1)) @ dense["kernel"] + dense["bias"])

    assert_equal_with_gradients(script.Impala(), plain, rng.integers(256, size=(33, 16, 16, 3), dtype=np.uint8))
