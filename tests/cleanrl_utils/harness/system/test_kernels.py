"""A loop of small operations is compiled as one kernel, and computes the same."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cleanrl import ppo
from cleanrl_utils.harness.system.jaxprs import applies, rewritten_for_cpu
from cleanrl_utils.harness.system.kernels import as_one_kernel, is_small


def loop(step):
    return lambda x, w: lax.scan(lambda x, i: (jnp.tanh(step(x, w, i)), x), x, jnp.arange(3))


def noisy_layer(x, w, i):
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), i), x.shape)
    return lax.cond(i == 1, jnp.sin, jax.nn.relu, x @ w + noise)


def kernels_if_equal(f, *shapes):
    inputs = [np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32) for shape in shapes]
    compiled = jax.jit(rewritten_for_cpu(f, as_one_kernel)).lower(*inputs).compile()
    for ours, plain in zip(compiled(*inputs), jax.jit(f)(*inputs), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5)
    return len(re.findall(r' call\(.*inlineable="false"', compiled.as_text()))


@pytest.mark.parametrize("rows, width", [(16, 64), (1, 256)])
def test_a_loop_with_a_small_layer_is_one_kernel(rows, width):
    assert kernels_if_equal(loop(noisy_layer), (rows, width), (width, width)) == 1


def test_so_is_that_of_several_seeds():
    assert kernels_if_equal(jax.vmap(loop(noisy_layer)), (20, 4, 64), (20, 64, 64)) == 1


def test_an_input_that_the_compiler_finds_unused_does_no_harm():
    assert kernels_if_equal(loop(lambda x, w, i: x + w.astype(int) * 0), (4,), (4,)) == 1


@pytest.mark.parametrize(
    "step, x, w",
    [
        (lambda x, w, i: x @ w, (17, 8), (8, 8)),
        (lambda x, w, i: x @ w, (2, 256), (256, 256)),
        (lambda x, w, i: jnp.einsum("ij,kj->ik", x, w), (8, 8), (8, 8)),
        (lambda x, w, i: jnp.einsum("ijk,jl->ikl", x, w), (8, 8, 8), (8, 8)),
        (lambda x, w, i: x + w.sum(axis=0), (64,), (64, 64)),
        (lambda x, w, i: jnp.sort(x), (8,), (8,)),
    ],
    ids=["many rows", "wide", "transposed", "other axes", "long sum", "sort"],
)
def test_a_loop_that_a_library_serves_is_left_alone(step, x, w):
    assert not applies(as_one_kernel, jax.make_jaxpr(loop(step))(np.zeros(x), np.zeros(w)).jaxpr)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "gymnax/CartPole-v1"])
def test_the_default_rollout_is_small(env_id):
    args = ppo.Args(env_id=env_id)
    envs = ppo.Envs(args, list(range(args.num_envs)))
    fixed = args, ppo.make_network(args, envs), envs
    state, env_state = jax.eval_shape(lambda: ppo.initialise(*fixed))
    program = jax.make_jaxpr(lambda *inputs: ppo.collect(*fixed, *inputs))(state.params, env_state, state.key)
    assert [is_small(eqn) for eqn in program.eqns if eqn.primitive.name == "scan"] == [True]
