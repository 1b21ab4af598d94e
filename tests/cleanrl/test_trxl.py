"""What the transformer attends to, in play and in an update, against attention written out step by step."""

import json
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy.special import expit, log_softmax, softmax
from scripts import Parts, among_seeds, assert_close, exported, jitted, quick, same, stopped_and_resumed, train
from selection import slow

from cleanrl import ppo_trxl as trxl
from cleanrl_utils import load_policy

# Episodes terminate or are cut off, outlast the window, and cross the ends of rollouts.
TASK = {"env_id": "benchmark.memory_tasks:proof_of_memory", "env_backend": "jax"}
TASK |= {"env_kwargs": {"max_steps_in_episode": 9}}
SMALL = {"num_envs": 6, "num_steps": 12, "trxl_dim": 8, "trxl_num_heads": 2, "trxl_num_layers": 2}
SMALL |= {"trxl_memory_length": 5, "num_minibatches": 1, "gamma": 0.9, "gae_lambda": 0.0}
KINDS = [("absolute", False), slow("relative", True), slow("learned", False)]
each_kind = pytest.mark.parametrize("encoding, gate", KINDS)


class Played:
    """Three rollouts, by weights so far from their first values that every one of them matters."""

    def __init__(self, encoding, gate):
        self.args = quick(trxl, "", trxl_positional_encoding=encoding, trxl_gate=gate, **TASK, **SMALL)
        self.parts = Parts(trxl, self.args, range(6))
        state, start = self.parts.initialise()
        rng = np.random.default_rng(0)
        self.params = jax.tree.map(lambda x: np.float32(np.array(x) + rng.normal(0, 0.3, x.shape)), state.params)
        self.state = state._replace(params=self.params)
        collect = self.parts.jit(trxl.collect)
        self.starts, self.rollouts, self.memories = [], [], []
        for key in np.uint32([[0, 1], [0, 2], [0, 3]]):
            self.starts.append(start)
            start, (rollout, memory, _) = jax.device_get(collect(self.params, start, key))
            self.rollouts.append(rollout)
            self.memories.append(memory)
        self.whole = jax.tree.map(lambda *x: np.concatenate(x), *self.rollouts)
        assert (self.whole.truncated & ~self.whole.terminated).any()
        assert self.whole.terminated.any()


played = cache(Played)


def standardised(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-6)


def sinusoid(position, dim):
    angles = [position / 10_000 ** (i / dim) for i in range(0, dim, 2)]
    return np.r_[np.sin(angles), np.cos(angles)]


def linear(weights, x):
    return x @ weights["kernel"] + weights.get("bias", 0)


def layer_norm(weights, x):
    return standardised(x) * weights["scale"] + weights["bias"]


def plain_attention(args, weights, x, window):
    """Each row of the window, oldest first, gets a key and a value in each head."""
    heads = []
    for head, part in enumerate(np.split(np.arange(len(x)), args.trxl_num_heads)):
        rows = [row[part] * weights["scale"][head] for row in window]
        scores = np.array([(x[part] @ weights["query"]) @ (row @ weights["key"]) for row in rows])
        if args.trxl_positional_encoding == "relative":
            query = linear(weights["Dense_0"], x)[part]
            scores += [query @ sinusoid(distance, len(x))[part] for distance in range(len(rows), 0, -1)]
        values = np.array([row @ weights["value"] for row in rows])
        heads.append(softmax(scores / np.sqrt(len(x))) @ values if rows else np.zeros(len(part)))
    return linear(weights.get("Dense_1", weights["Dense_0"]), np.hstack(heads))


def plain_gate(weights, x, y):
    w1, u1, w2, u2, w3, u3 = (weights[f"Dense_{i}"]["kernel"] for i in range(6))
    r, z = expit(y @ w1 + x @ u1), expit(y @ w2 + x @ u2 - weights["bias"])
    return (1 - z) * x + z * np.tanh(y @ w3 + (r * x) @ u3)


def plain_episode(args, params, observations):
    """The log-probabilities and the value at each step of one episode."""
    weights, dim, length = params["params"], args.trxl_dim, args.trxl_memory_length
    pasts = [[] for _ in range(args.trxl_num_layers)]
    for t, obs in enumerate(observations):
        dense = (weights[f"Dense_{i}"] for i in range(99))
        x = linear(next(dense), np.float64(obs))
        learned = weights["positions"][(t + 1) % length].ravel() if args.trxl_positional_encoding == "learned" else 0
        absolute = sinusoid(-t, dim) if args.trxl_positional_encoding == "absolute" else 0
        for i, past in enumerate(pasts):
            window = past[-(length - 1) :]
            past.append(standardised(x + absolute) + learned)
            y = plain_attention(args, weights[f"Attention_{i}"], layer_norm(weights[f"LayerNorm_{2 * i}"], x), window)
            x = plain_gate(weights[f"Gate_{2 * i}"], x, y.clip(0)) if args.trxl_gate else x + y
            y = linear(next(dense), layer_norm(weights[f"LayerNorm_{2 * i + 1}"], x)).clip(0)
            x = plain_gate(weights[f"Gate_{2 * i + 1}"], x, y) if args.trxl_gate else x + y
        hidden = linear(next(dense), x).clip(0)
        yield log_softmax(linear(next(dense), hidden)), linear(next(dense), hidden).item()


def plain_rollout(args, params, obs, valid):
    """The log-probabilities [steps, envs, actions] and the values. A final observation goes with its episode."""
    columns = []
    for env in range(obs.shape[1]):
        episodes = np.split(obs[:, env], np.flatnonzero(~valid[:, env]) + 1)
        columns.append([step for episode in episodes for step in plain_episode(args, params, episode)])
    return (np.array([[step[i] for step in column] for column in columns]).swapaxes(0, 1) for i in range(2))


@each_kind
def test_play_equals_plain_attention_over_the_window_of_the_episode(encoding, gate):
    game = played(encoding, gate)
    whole = game.whole
    log_probs, values = plain_rollout(game.args, game.params, whole.obs.vectors[0], whole.valid)
    assert_allclose(whole.log_prob, np.take_along_axis(log_probs, whole.action, axis=2)[..., 0], atol=1e-3)
    assert_allclose(whole.value, values, atol=1e-3)


def recompute(agent, params, rollout, memory, steps):
    """The log-probabilities and the values [2, steps, envs], as an update gets them."""
    old = jax.tree.map(lambda x: jax.lax.collapse(x[steps], 0, 2), rollout)
    output = agent.apply(params, old.obs, memory, steps)
    return jnp.stack([output.policy.log_prob(old.action), output.value]).reshape(2, len(steps), -1)


@each_kind
def test_an_update_recomputes_the_rollouts_log_probabilities_and_values(encoding, gate, rng):
    game, steps = played(encoding, gate), rng.permutation(12)
    again = jax.jit(partial(recompute, game.parts.network))
    for rollout, memory in zip(game.rollouts, game.memories, strict=True):
        expected = [rollout.log_prob[steps], rollout.value[steps]]
        assert_allclose(again(game.params, rollout, memory, steps), expected, atol=1e-4)


def test_a_step_depends_on_no_later_observation_and_on_no_earlier_episode(rng):
    game = played("absolute", False)
    rollout, (_, first) = game.rollouts[0], game.starts[0]
    resetting = np.tile(np.arange(12)[:, None] == 3, 6)  # So the second episode starts at step 4.

    @jax.jit
    def outputs(vectors):
        def step(memory, given):
            output, memory = trxl.step_agent(game.parts.network, game.params, *given, memory)
            return memory, (output.value, output.inputs, memory.length[:, -1])

        obs = rollout.obs._replace(vectors=[vectors])
        _, (in_play, *rows) = jax.lax.scan(step, first, (obs, resetting))
        memory = first.extended(*rows)
        in_update = recompute(game.parts.network, game.params, rollout._replace(obs=obs), memory, np.arange(12))
        return jnp.vstack([in_play[None], in_update])

    vectors = np.float32(rng.normal(size=(12, 6, 3)))
    for changed in range(12):
        others = vectors + np.float32(np.arange(12) == changed)[:, None, None]
        differs = (np.array(outputs(others)) != np.array(outputs(vectors))).any(axis=2)
        # Each of the two layers reaches four steps further back.
        reached = [changed <= t <= changed + 8 and (t <= 3) == (changed <= 3) for t in range(12)]
        assert differs.tolist() == [reached] * 3


def test_a_time_limit_and_a_rollouts_end_bootstrap_with_the_episodes_memory(monkeypatch):
    game = played("absolute", False)
    rollout, following = game.rollouts[1:]
    played_again = jax.device_put((game.starts[2], (rollout, game.memories[1], None)))
    monkeypatch.setattr(trxl, "collect", lambda *_: played_again)
    metrics = game.parts.jit(trxl.iterate)(game.state, game.starts[1], 1.0)[3]
    _, values = plain_rollout(game.args, game.params, game.whole.obs.vectors[0], game.whole.valid)
    errors = rollout.reward + 0.9 * ~rollout.terminated * values[13:25] - values[12:24]
    assert (rollout.truncated & ~rollout.terminated).any()
    assert following.valid[0].any()
    assert abs(metrics["losses/approx_kl"]) < 1e-7
    assert metrics["losses/value_loss"] == approx(np.mean(errors**2, where=rollout.valid), rel=1e-4)


@pytest.mark.slow
def test_the_defaults_copy_no_window_for_each_sample():
    def temporary_bytes(length):
        parts = Parts(trxl, trxl.Args(trxl_memory_length=length, **TASK), range(32))
        inputs = jax.eval_shape(parts.initialise)
        return parts.jit(trxl.iterate).lower(*inputs, 1.0).compile().memory_analysis().temp_size_in_bytes

    windows_of_one_minibatch = 2048 * 118 * 3 * 384 * 4
    assert temporary_bytes(119) < 0.75 * windows_of_one_minibatch


@pytest.mark.slow
def test_the_rate_and_the_entropy_bonus_fall_linearly_and_then_stay():
    flags = {"init_lr": 0.5, "final_lr": 0.1, "init_ent_coef": 0.0, "final_ent_coef": 2.0, "anneal_steps": 64}
    run = train(trxl, total_timesteps=150, **flags, **TASK)
    assert run.values("charts/learning_rate") == approx([0.5, 0.3, 0.1, 0.1])
    assert run.values("charts/entropy_coefficient") == approx([0, 1, 2, 2])
    parts = [run.values(f"losses/{tag}") for tag in ("policy_loss", "value_loss", "entropy")]
    assert run.values("losses/loss") == approx(parts[0] + 0.5 * parts[1] - parts[2] * [0, 1, 2, 2], rel=1e-4)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_memory_and_ends_as_an_unbroken_one(tmp_path):
    resumed = stopped_and_resumed(trxl, quick(trxl, tmp_path, **TASK), 64)
    assert same(resumed.state, train(trxl, **TASK).state)


@pytest.mark.slow
def test_a_seed_learns_among_others_as_it_does_alone():
    among_seeds(trxl, eval_episodes=2, **TASK)


@pytest.mark.slow
def test_the_decoder_learns_to_redraw_the_image():
    flags = {"env_id": "wild:Square-v0", "env_kwargs": {"side": 18}, "total_timesteps": 1600, "init_lr": 3e-3}
    errors = train(trxl, reconstruction_coef=1.0, **flags).values("losses/reconstruction_loss")
    assert errors[-1] < errors[0] / 4


@pytest.mark.slow
@pytest.mark.parametrize("encoding, gate", [("relative", True), ("learned", False)])
def test_a_loaded_policy_and_its_onnx_file_keep_the_same_memory_until_it_is_reset(encoding, gate, rng):
    flags = SMALL | {"trxl_positional_encoding": encoding, "trxl_gate": gate, "total_timesteps": 72}
    folder = train(trxl, **flags, **TASK).folder
    policy, session = load_policy(folder, greedy=True), exported(folder)
    for _ in range(2):
        policy.reset()
        memory = json.loads(session.get_modelmeta().custom_metadata_map["initial_memory"])
        for obs in np.float32(rng.uniform(-1, 1, (7, 1, 3))):
            action, *after = session.run(None, {"obs": obs} | memory)
            memory = dict(zip(memory, after, strict=True))
            assert action == policy(obs)
            assert_close(after, jax.tree.leaves(policy.memory))
        assert policy.memory.length.tolist() == [[4, 5, 6, 7]]


@pytest.mark.slow
def test_each_part_of_a_multidiscrete_action_takes_the_best_choice_that_its_mask_allows():
    flags = {"env_kwargs": {"actions": "MultiDiscrete"}, "total_timesteps": 1600, "init_lr": 3e-3}
    policy = load_policy(train(trxl, env_id="wild:Doors-v0", **flags).folder, greedy=True)
    for mask, best in [([1, 1, 1, 1, 1, 1], [1, 3]), ([1, 0, 1, 1, 1, 0], [0, 2])]:
        policy.reset()
        assert policy(np.zeros(1), mask).tolist() == best


def test_the_gate_starts_near_the_identity(rng):
    x, y = np.float32(rng.normal(0, 0.1, (2, 5, 16)))
    gated = jitted(lambda x, y: trxl.Gate().init_with_output(jax.random.key(0), x, y)[0], x, y)
    assert np.sum(gated * x) / np.sum(x * x) == approx(expit(2), abs=0.05)
