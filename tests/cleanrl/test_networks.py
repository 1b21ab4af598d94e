"""The networks' sizes and first weights, and that each speed trick equals the plain formula."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scripts import SCRIPTS, each, is_continuous

from cleanrl import c51_atari, dqn_atari, ppo
from cleanrl import ppo_atari_envpool_xla_jax as atari
from cleanrl import ppo_continuous_action as continuous
from cleanrl_utils.harness import convolutions
from cleanrl_utils.harness.device import jit_convolutions, run_once


def first_weights(script):
    args = script.Args()
    envs = script.Envs(args, list(range(args.num_envs)))
    return envs, jax.jit(lambda: script.initialise(args, script.make_network(args, envs), envs)[0].params)()


def test_the_breakout_network_has_its_published_size_and_takes_bytes():
    envs, params = first_weights(atari)
    assert sum(x.size for x in jax.tree.leaves(params)) == 1_686_693
    assert (envs.first_obs.shape, envs.first_obs.dtype) == ((8, 4, 84, 84), np.uint8)


@each([ppo, atari, continuous])
def test_weights_start_orthogonal_with_the_published_gains(script):
    gains, layers = [], first_weights(script)[1]["params"]
    if script is continuous:
        assert layers.pop("log_std").tolist() == [0] * 6
    for layer in layers.values():
        singular_values = np.linalg.svd(layer["kernel"].reshape(-1, len(layer["bias"])), compute_uv=False)
        np.testing.assert_allclose(singular_values, singular_values[0], rtol=1e-3)
        assert not layer["bias"].any()
        gains.append(singular_values[0])
    assert sorted(gains) == pytest.approx([0.01, 1] + [2**0.5] * 4, rel=1e-3)


@each(script for script in SCRIPTS if hasattr(script, "linear") and script is not c51_atari)  # It has DQN's layers.
def test_weights_and_biases_start_uniform_as_in_pytorch(script):
    args = script.Args(buffer_size=2)
    envs = script.Envs(args, [0])
    state, _ = run_once(lambda: script.initialise(args, script.make_network(args, envs), envs))
    networks = [state.actor.params, *state.critics.params] if is_continuous(script) else [state.q.params]
    layers = [layer for params in jax.device_get(networks) for layer in params["params"].values()]
    for part in ("kernel", "bias"):
        scaled = np.hstack([layer[part].ravel() * np.sqrt(layer["kernel"][..., 0].size) for layer in layers])
        assert (np.abs(scaled).max(), scaled.std()) == pytest.approx((1, 3**-0.5), rel=0.07)
    assert len({layer["kernel"].tobytes() for layer in layers}) == len(layers)  # twin critics differ
    if script is dqn_atari:
        assert sum(x.size for x in jax.tree.leaves(layers)) == 1_686_180


@pytest.mark.parametrize(
    ("side", "size", "stride"), [(84, 8, 4), (20, 4, 2), (9, 3, 1), (11, 4, 2), (12, 3, 2), (9, 2, 3)]
)
def test_cpu_convolve_has_the_gradients_of_the_plain_convolution(side, size, stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(3, side, side + 1, 4)), rng.normal(size=(size, size, 4, 5))
    y, plain = jax.vjp(lambda *inputs: convolutions.convolve(*inputs, stride), x, kernel)
    same_y, fast = jax.vjp(lambda *inputs: convolutions.cpu_convolve(*inputs, stride), x, kernel)
    dy = rng.normal(size=y.shape).astype(np.float32)
    for ours, theirs in zip((same_y, *fast(dy)), (y, *plain(dy)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("batch", [1, 70])
def test_the_atari_agent_equals_a_plain_nature_cnn_with_its_gradients(batch):
    obs = np.random.default_rng(0).integers(256, size=(batch, 4, 44, 44), dtype=np.uint8)
    agent = atari.Agent(3)
    params = jax.jit(agent.init)(jax.random.key(0), obs)

    def plain(params, obs):
        layers, x = params["params"], obs.transpose(0, 2, 3, 1) / 255.0
        for i, (features, size, stride) in enumerate([(32, 8, 4), (64, 4, 2), (64, 3, 1)]):
            x = nn.relu(nn.Conv(features, (size, size), stride, "VALID").apply({"params": layers[f"Conv_{i}"]}, x))
        x = nn.relu(x.reshape(batch, -1) @ layers["Dense_0"]["kernel"] + layers["Dense_0"]["bias"])
        logits, value = (x @ layers[head]["kernel"] + layers[head]["bias"] for head in ("Dense_1", "Dense_2"))
        return logits, value[:, 0]

    def with_gradients(network):
        outputs, backward = jax.vjp(lambda params: network(params, obs), params)
        return jax.tree.leaves((outputs, backward(outputs)))

    fast = jit_convolutions(lambda: with_gradients(agent.apply))()
    for ours, theirs in zip(fast, jax.jit(lambda: with_gradients(plain))(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
