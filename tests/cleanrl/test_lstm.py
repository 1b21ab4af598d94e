"""What the recurrent scripts remember, and when they forget."""

import flax.linen as nn
import jax
import numpy as np
import optax
from pytest import approx
from scripts import KEY, Parts, assert_close, jitted
from selection import each_slow_except, having

from cleanrl import ppo_atari_lstm as lstm
from cleanrl import ppo_general, ppo_lstm


def test_a_step_equals_flaxs_lstm(rng):
    inputs, kernel, (cell, hidden) = rng.normal(size=(2, 12)), rng.normal(size=(3, 12)), rng.normal(size=(2, 2, 3))
    gates = list(zip("ifgo", np.split(np.eye(12), 4, axis=1), np.split(kernel, 4, axis=1), strict=True))
    params = {f"i{gate}": {"kernel": chooser} for gate, chooser, _ in gates}
    params |= {f"h{gate}": {"kernel": own, "bias": np.zeros(3)} for gate, _, own in gates}
    state, output = lstm.lstm_step(kernel, lstm.LSTMState(cell, hidden), (inputs, np.zeros(2, bool)))
    assert_close((tuple(state), output), nn.LSTMCell(3).apply({"params": params}, (cell, hidden), inputs))


@each_slow_except(having("LSTMState"), quick=[ppo_lstm])
def test_the_recurrent_state_spans_rollouts_and_the_final_observation_but_no_two_episodes(script, probe):
    # Each episode has 3 rows: A, B, and the final B that only resets. The rollouts of 4 rows cut through them.
    flags = {"num_steps": 4, "num_minibatches": 1, "learning_rate": 0.0, "gamma": 0.9, "gae_lambda": 0.0}
    is_general = script is ppo_general
    flags |= {"lstm_size": 64, "norm_obs": False, "norm_reward": False} if is_general else {}
    parts = Parts(script, probe("AB", norm_adv=False, **flags))
    state, start = parts.initialise()
    state = state._replace(params=optax.tree.scale(3, state.params))  # so that the past weighs on the values
    collect, values = parts.jit(script.collect), []
    for _ in range(4):
        start, (rollout, *_) = collect(state if is_general else state.params, start, state.key)
        values += rollout.value[:, 0].tolist()
    a, b, final_b = values[:3]
    assert values == approx([a, b, final_b] * 5 + [a], abs=1e-6)
    zeros = jax.tree.map(np.zeros_like, start[1])
    obs = start[0].obs if is_general else start[0].obs[None]
    fresh_b = jitted(parts.network.apply, state.params, obs, np.zeros((1, 2), bool), zeros)[1][0]
    assert min(abs(final_b - b), abs(final_b - fresh_b), abs(b - fresh_b)) > 1e-3

    # The next rollout is B, final B, A, B. Replayed from its first recurrent state, every probability ratio is 1.
    metrics = parts.jit(script.iterate)(state, start, 1.0)[3]
    assert abs(metrics["losses/old_approx_kl"]) < 1e-7
    errors = np.array([1 + 0.9 * final_b - b, 0.9 * b - a, 1 + 0.9 * final_b - b])
    assert metrics["losses/value_loss"] == approx(0.5 * np.mean(errors**2), rel=1e-5)


def test_one_frame_goes_in_and_no_convolution_is_in_the_loop_over_time():
    obs, agent = lstm.Envs(lstm.Args(), [1]).first_obs, lstm.Agent(4)
    assert obs.shape == (1, 1, 84, 84)
    inputs = np.stack([obs] * 5), np.zeros((5, 1), bool), lstm.LSTMState.initial(1)
    program = jax.make_jaxpr(agent.apply)(jax.eval_shape(agent.init, KEY, *inputs), *inputs)
    (loop,) = (str(equation) for equation in program.eqns if equation.primitive.name == "scan")
    assert "conv_general" in str(program)
    assert "conv_general" not in loop
