"""The replay buffers, and the loop that fills them and learns from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_array_equal
from scripts import (
    KEY,
    REPLAYING_STEPS,
    SMALL_FRAMES,
    Parts,
    each,
    generators,
    is_atari,
    is_continuous,
    jitted,
    name,
    offered,
    play,
    quick,
    same,
    train,
    updates,
)
from selection import distinct, each_slow_except, having

from cleanrl import dqn, dqn_atari, rainbow_atari
from cleanrl import td3_continuous_action as td3
from cleanrl_utils.harness.loops import for_range, updates_before


def fill(buffer, steps, valid, count):
    """With the first `count` steps."""
    return lax.fori_loop(0, count, lambda t, b: b.add(*jax.tree.map(lambda x: x[t], (steps, valid))), buffer)


@jax.jit
def fill_and_sample(*arguments):
    return fill(*arguments).sample(KEY, 8000)


def assert_uniform_over(kept, batch, steps):
    batch = jax.device_get(batch)
    drawn = batch.action
    numbers, counts = np.unique(drawn, return_counts=True)
    assert numbers.tolist() == kept.tolist()
    assert np.abs(counts - counts.mean()).max() < 5 * np.sqrt(counts.mean())
    for sampled, played in zip(batch, steps, strict=True):
        assert_array_equal(sampled, played.reshape(-1, *played.shape[2:])[drawn])


def numbered(obs, terminated):
    """The steps between these observations. Each one's action and reward are its number."""
    number = np.arange(terminated.size).reshape(terminated.shape)
    return dqn.Experience(obs[:-1], number, np.float32(number), obs[1:], terminated)


def random_game(rng, shades):
    """40 steps of 2 games with frames of one pixel, and which of them are valid. Half of the endings terminate."""
    frames = rng.integers(shades, size=(41, 2, 1, 1, 1), dtype=np.uint8)
    obs, valid = [frames[0].repeat(4, axis=1)], [np.ones(2, bool)]
    for frame in frames[1:]:
        new_game = ~valid[-1] & (rng.random(2) < 0.5)  # or else a lost life
        obs.append(np.where(new_game[:, None, None, None], frame, np.hstack([obs[-1][:, 1:], frame])))
        valid.append(~valid[-1] | (rng.random(2) > 0.3))
    valid = np.array(valid)
    return numbered(np.array(obs), ~valid[1:] & (rng.random((40, 2)) < 0.5)), valid[:-1]


@given(generators, st.integers(1, 20))
def test_the_buffer_holds_the_latest_valid_transitions(rng, count):
    steps, valid = numbered(rng.random((21, 3, 2), np.float32), rng.random((20, 3)) < 0.5), rng.random((20, 3)) < 0.7
    valid[0] = True
    buffer = dqn.ReplayBuffer.empty(dqn.Args(buffer_size=10), steps.obs[0, 0], jnp.int32(0))
    assert_uniform_over(np.flatnonzero(valid[:count])[-10:], fill_and_sample(buffer, steps, valid, count), steps)


@given(generators, st.integers(1, 40), st.sampled_from([2, 256]))
def test_rebuilt_stacks_are_what_the_agent_saw(rng, count, shades):
    steps, valid = random_game(rng, shades)  # With 2 shades, frames often repeat by chance.
    buffer = dqn_atari.FrameBuffer.empty(dqn_atari.Args(buffer_size=14), steps.obs[0])
    kept = np.flatnonzero(valid[:count])
    assert_uniform_over(kept[kept >= 2 * count - 14], fill_and_sample(buffer, steps, valid, count), steps)


@jax.jit
def n_step_transitions(steps, valid, count):
    """The priorities and the transitions of all slots."""
    args = rainbow_atari.Args(buffer_size=24, gamma=0.5)
    buffer = fill(rainbow_atari.PrioritisedBuffer.empty(args, steps.obs[0]), steps, valid, count)
    slots = jnp.arange(buffer.frames.valid.size)
    return buffer.priorities.nodes[buffer.priorities.leaves + slots], buffer.n_step_transitions(args, slots)


@given(generators, st.integers(1, 40))
def test_an_n_step_transition_stops_at_a_termination_and_bootstraps_at_a_time_limit(rng, count):
    steps, valid = random_game(rng, 256)
    priority, found = jax.device_get(n_step_transitions(steps, valid, count))
    slots = np.flatnonzero(priority)
    assert sorted(found.action[slots]) == [n for n in np.flatnonzero(valid) if count - 12 <= n // 2 < count - 2]
    for slot in slots:
        t, env = divmod(found.action[slot], 2)
        length = next(n for n in (1, 2, 3) if n == 3 or not valid[t + n, env])
        last = t + length - 1, env
        assert same((found.obs[slot], found.next_obs[slot]), (steps.obs[t, env], steps.next_obs[last]))
        assert found.reward[slot] == steps.reward[t : t + length, env] @ 0.5 ** np.arange(length)
        assert found.discount[slot] == (0 if steps.terminated[last] else 0.5**length)


@pytest.mark.parametrize("kwargs", [{}, {"max_episode_steps": 40}], ids=["lives and game ends", "time limits"])
def test_rebuilt_stacks_are_what_the_emulator_showed(kwargs, rng):
    args = dqn_atari.Args(env_kwargs=kwargs | SMALL_FRAMES, buffer_size=500)
    envs, actions = dqn_atari.Envs(args, [1, 2]), rng.integers(4, size=(400, 2))
    seen = play(envs, envs.handle, actions)[1]
    valid = np.vstack([[True, True], ~(seen.terminated | seen.truncated)[:-1]])
    assert (seen.truncated if kwargs else seen.episode_over & seen.terminated)[150:].any()
    assert (seen.terminated & ~seen.episode_over)[150:].any()
    steps = numbered(np.concatenate([envs.first_obs[None], seen.obs]), seen.terminated)
    batch = fill_and_sample(dqn_atari.FrameBuffer.empty(args, envs.first_obs), steps, valid, 400)
    assert_uniform_over(300 + np.flatnonzero(valid[150:]), batch, steps)


@each_slow_except(REPLAYING_STEPS, quick=[dqn])
def test_four_copies_update_in_place_as_often_as_one_and_explore_apart(script, tmp_path):
    flags = dict.fromkeys(["policy_frequency", "train_frequency", "update_frequency"], 3)
    flags = offered(script, flags | {"updates_per_step": 1, "learning_starts": 21, "buffer_size": 10**5})
    args = quick(script, tmp_path, num_envs=4, env_kwargs=SMALL_FRAMES if is_atari(script) else {}, **flags)
    parts = Parts(script, args, [7] * 4)
    state, env_state = parts.initialise()
    if is_atari(script):
        state = state._replace(
            buffer=getattr(script, "PrioritisedBuffer", script.FrameBuffer).empty(args, parts.envs.first_obs)
        )
    compiled = parts.jit(script.play_and_learn, donate_argnums=0).lower(state, env_state, 0).compile()
    largest, memory = max(x.nbytes for x in jax.tree.leaves(state.buffer)), compiled.memory_analysis()
    assert memory.temp_size_in_bytes < largest / 2
    assert memory.alias_size_in_bytes > largest
    state = jax.device_get(compiled(state, env_state, 0)[0])

    every, thirds = 42, 14  # of the steps 22 to 63
    if is_continuous(script):
        assert updates(state.critics) == every
        delayed = 3 * thirds if "sac" in name(script) else thirds
        assert updates(state.actor) == (delayed if "policy_frequency" in flags else every)
        keys, steps = jax.random.split(state.key, 4), np.array([20, 20, 21, 21])  # two random, and two by the actor
        actions = jitted(script.explore, args, parts.network, state, parts.envs.first_obs, steps, keys)
        assert len(np.unique(actions, axis=0)) == 4
    else:
        assert updates(state[0]) == thirds
        rows = getattr(state.buffer, "frames", state.buffer) if is_atari(script) else state.buffer.rows
        actions = rows.action.reshape(-1, 4)[:5]
        assert len(np.unique(actions, axis=1).T) > 2


def test_the_target_is_copied_on_its_own_schedule():
    args = dqn.Args(target_network_frequency=501, train_frequency=10, batch_size=2)
    module, obs = dqn.QNetwork(2, (8,)), jnp.ones((1, 4))

    def one(state, step):
        after, _ = dqn.learn(args, module, state, step, state.key)
        first = [jax.tree.leaves(params)[0] for params in (state.q.target, after.q.target, after.q.params)]
        return after, jnp.any(first[0] != first[1]) & jnp.all(first[1] == first[2])

    copied = jitted(lambda: lax.scan(one, dqn.TrainState.initial(args, module, obs), jnp.arange(1, 2100))[1])
    assert (np.flatnonzero(copied) + 1).tolist() == [501, 1002, 1503, 2004]


@given(st.integers(1, 1024), st.integers(1, 8192), st.integers(0, 2**31 - 1))
def test_the_updates_before_a_step_are_counted_exactly(count, steps, step):
    assume(count <= 1000 * steps and step * count // steps < 2**31)
    assert updates_before(jnp.int32(step), count / steps) == step * count // steps


@pytest.mark.parametrize("updates_per_step, num_envs, expected", [(3, 2, 3 * 112), (1 / 3, 2, 37), (1 / 16, 8, 7)])
@each(distinct(filter(is_continuous, having("ReplayBuffer")), "updates_before"))
@pytest.mark.slow
def test_updates_per_step_is_whole_or_a_fraction(script, updates_per_step, num_envs, expected):
    state = train(script, env_id="Pendulum-v1", updates_per_step=updates_per_step, num_envs=num_envs).state
    assert updates(state.critics) == expected


def test_a_fraction_keeps_the_actors_delay_and_loops_over_updates_alone(monkeypatch):
    turns = []

    def counting(start, stop, update, state):
        jax.debug.callback(turns.append, jnp.maximum(stop - start, 0))
        return for_range(start, stop, update, state)

    monkeypatch.setattr(td3, "for_range", counting)
    flags = {"num_envs": 256, "num_steps": 2, "total_timesteps": 1024, "updates_per_step": 1 / 128}
    state = train(td3, env_id="Pendulum-v1", **flags).state
    assert list(map(int, turns)) == [2] * 4
    assert (updates(state.critics), updates(state.actor)) == (8, 4)
