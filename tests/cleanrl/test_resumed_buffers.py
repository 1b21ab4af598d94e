"""The Atari scripts' buffers through a resume, and the runs that have no need of their frames."""

import shutil
from functools import partial

import jax
import numpy as np
import pytest
from images import shrink_the_network
from scripts import KEY, SMALL_FRAMES, each, jitted, quick, refused, same, train, updates
from selection import each_slow_except, having

from cleanrl import dqn_atari, rainbow_atari
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.storage import checkpoints
from cleanrl_utils.harness.training.seeds import env_seeds

SMALL_GAME = {"env_id": "Seaquest-v5", "env_kwargs": SMALL_FRAMES, "buffer_size": 200}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(checkpoints, "PIECE", 30_000)


@each_slow_except(having("FrameBuffer"), quick=[dqn_atari])
def test_a_resumed_run_has_its_buffer_learns_at_once_and_marks_the_restart(script, monkeypatch):
    shrink_the_network(script, monkeypatch)
    first = train(script, total_timesteps=64, **SMALL_GAME)
    assert any(first.folder.glob("checkpoints/latest.frames/*.zst"))
    start = TrainingRun.start

    def start_as_it_stopped(*arguments):
        state = start(*arguments)
        assert same(state, first.state)
        return state

    monkeypatch.setattr(TrainingRun, "start", start_as_it_stopped)
    state = train(script, first.folder, **SMALL_GAME).state
    assert updates(state[0]) == len(range(16, 128, 4))

    before, after = (getattr(x.buffer, "frames", x.buffer) for x in (first.state, state))
    row, env = np.full(2, 32), np.arange(2)
    assert np.flatnonzero(~after.valid[:65].all(axis=1)).tolist() == [32]
    assert same(after.stack(row, env), before.stack(row, env))
    assert same(after.stack(row + 1, env), script.Envs(first.args, env_seeds(1, "train", 64, 2)).first_obs)


def play(buffer, first_frame, count):
    """A game whose frames count up from `first_frame`. A step's action is its frame, and its reward is 1."""
    numbers = first_frame + np.maximum(np.arange(count + 1)[:, None] - [3, 2, 1, 0], 0)
    obs = np.uint8(numbers).reshape(-1, 1, 4, 1, 1)
    steps = dqn_atari.Experience(obs[:-1], numbers[:-1, 3:], np.ones((count, 1)), obs[1:], np.zeros((count, 1), bool))
    return jax.lax.scan(lambda own, step: (own.add(step, np.ones(1, bool)), None), buffer, steps)[0]


def interrupted(script, kind, args):
    """A buffer of 12 steps, after the frames 10 to 20, a resume, and the frames 50 to 56."""
    first_obs = np.full((1, 4, 1, 1), 50, np.uint8)
    state = script.TrainState(q=None, key=None, buffer=play(kind.empty(args, first_obs), 10, 10))
    return play(script.add_restart(state, first_obs).buffer, 50, 6)


def test_no_transition_spans_a_restart():
    buffer = jitted(interrupted, dqn_atari, dqn_atari.FrameBuffer, dqn_atari.Args(buffer_size=12))
    batch = jitted(type(buffer).sample, buffer, KEY, 500)
    stacks = np.unique(np.hstack([batch.obs, batch.next_obs]).squeeze(), axis=0)
    offsets = [-3, -2, -1, 0, -2, -1, 0, 1]
    assert same(stacks, np.r_[np.c_[15:20] + offsets, np.maximum(np.c_[50:56] + offsets, 50)])


def test_an_n_step_return_stops_at_a_restart_and_bootstraps():
    args = rainbow_atari.Args(buffer_size=12, gamma=0.5)
    buffer = jitted(interrupted, rainbow_atari, rainbow_atari.PrioritisedBuffer, args)
    slots = np.flatnonzero(buffer.priorities.nodes[buffer.priorities.leaves :])
    batch = jitted(type(buffer).n_step_transitions, buffer, args, slots)
    found = np.c_[batch.action, batch.next_obs[:, -1, 0, 0], batch.reward, batch.discount].tolist()
    whole = [[t, t + 3, 1.75, 0.125] for t in (15, 16, 17, 50, 51, 52, 53)]
    assert sorted(found) == sorted([*whole, [18, 20, 1.5, 0.25], [19, 20, 1, 0.5]])


@each([dqn_atari, rainbow_atari])
def test_the_restart_is_added_in_place(script, tmp_path):
    args, obs = quick(script, tmp_path), np.zeros((2, 4, 84, 84), np.uint8)
    kind = getattr(script, "PrioritisedBuffer", script.FrameBuffer)
    state = script.TrainState(q=None, key=None, buffer=jax.eval_shape(partial(kind.empty, args, obs)))
    memory = jax.jit(script.add_restart, donate_argnums=0).lower(state, obs).compile().memory_analysis()
    frame_bytes = args.buffer_size * 84 * 84
    assert memory.temp_size_in_bytes < frame_bytes / 10
    assert memory.alias_size_in_bytes > frame_bytes


def test_only_training_on_reads_the_frames(monkeypatch):
    shrink_the_network(dqn_atari, monkeypatch)
    flags = {"learning_starts": 1000, **SMALL_GAME}
    run = train(dqn_atari, **flags)
    shutil.rmtree(run.folder / "checkpoints/latest.frames")
    repeated = train(dqn_atari, run.folder, **flags)
    child = train(dqn_atari, init_from=str(run.folder), seed=2, **flags)
    assert same(repeated.state.q.params, run.state.q.params)
    assert same(child.state.q.params, run.state.q.params)
    with refused("a piece of the replay buffer, is missing"):
        train(dqn_atari, run.folder, total_timesteps=256, **flags)
