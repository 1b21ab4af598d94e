"""What the recurrent scripts remember, and when they forget."""

import flax.linen as nn
import jax
import numpy as np
import optax
from pytest import approx
from scripts import KEY, Parts, assert_close, each, jitted
from selection import each_slow_except, having

from cleanrl import mappo, ppo_general, ppo_lstm
from cleanrl import ppo_atari_lstm as lstm
from cleanrl import pqn_atari_envpool_lstm as pqn


def test_a_step_equals_flaxs_lstm(rng):
    inputs, kernel, (cell, hidden) = rng.normal(size=(2, 12)), rng.normal(size=(3, 12)), rng.normal(size=(2, 2, 3))
    gates = list(zip("ifgo", np.split(np.eye(12), 4, axis=1), np.split(kernel, 4, axis=1), strict=True))
    params = {f"i{gate}": {"kernel": chooser} for gate, chooser, _ in gates}
    params |= {f"h{gate}": {"kernel": own, "bias": np.zeros(3)} for gate, _, own in gates}
    state, output = lstm.lstm_step(kernel, lstm.LSTMState(cell, hidden), (inputs, np.zeros(2, bool)))
    assert_close((tuple(state), output), nn.LSTMCell(3).apply({"params": params}, (cell, hidden), inputs))


# PQN's test is the next, and MAPPO's are in test_mappo_inputs.py.
@each_slow_except([script for script in having("LSTMState") if script not in (pqn, mappo)], quick=[ppo_lstm])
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


@each([pqn])
def test_pqn_recomputes_the_rollouts_values_and_bootstraps_with_the_ended_episodes_memory(script, probe):
    # As above. The agent is greedy, so the value of the action taken is the rollout's.
    flags = {"num_steps": 4, "num_minibatches": 1, "learning_rate": 0.0, "gamma": 0.9, "q_lambda": 0.0}
    parts = Parts(script, probe("AB", start_e=0.0, end_e=0.0, **flags))
    state, start = parts.initialise()
    frames = np.stack([start[0].obs, *[start[0].obs[..., ::-1]] * 2])
    q, _ = jitted(parts.network.apply, state.params, frames, np.zeros((3, 2), bool), start[1])
    a, b, final_b = q[::2].max(axis=1)
    assert abs(final_b - b) > 1e-3
    squared_errors = np.resize([(0.9 * b - a) ** 2, (1 + 0.9 * final_b - b) ** 2, np.nan], (4, 4))
    iterate = parts.jit(script.iterate)
    for expected in np.nanmean(squared_errors, axis=1):
        state, start, _, metrics = iterate(state, start, 0, 1.0)
        assert metrics["losses/td_loss"] == approx(expected, rel=1e-5)


def test_in_pqn_a_frame_reaches_the_rest_of_its_episode_and_no_other_step(rng):
    network, frames = pqn.RecurrentQNetwork(2), rng.integers(256, size=(9, 2, 1, 36, 36), dtype=np.uint8)
    inputs = np.tile(np.arange(9)[:, None] % 3 == 2, 2), pqn.LSTMState.initial(2)  # three episodes in each copy
    shapes = jax.eval_shape(network.init, KEY, frames, *inputs)
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.1, x.shape)), shapes)
    apply, changed = jax.jit(network.apply), frames.copy()
    changed[4, 1] = 0
    (before, _), (after, _) = apply(params, frames, *inputs), apply(params, changed, *inputs)
    assert np.argwhere(np.any(before != after, axis=1).reshape(9, 2)).tolist() == [[4, 1], [5, 1]]


@each([lstm, pqn])
def test_one_frame_goes_in_and_no_convolution_is_in_the_loop_over_time(script):
    parts = Parts(script, script.Args(), [1])
    obs, agent = parts.envs.first_obs, parts.network
    assert obs.shape == (1, 1, 84, 84)
    inputs = np.stack([obs] * 5), np.zeros((5, 1), bool), script.LSTMState.initial(1)
    program = jax.make_jaxpr(agent.apply)(jax.eval_shape(agent.init, KEY, *inputs), *inputs)
    (loop,) = (str(equation) for equation in program.eqns if equation.primitive.name == "scan")
    assert "conv_general" in str(program)
    assert "conv_general" not in loop
