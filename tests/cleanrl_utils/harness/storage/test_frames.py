"""A buffer's large arrays of bytes, which a checkpoint keeps as compressed pieces beside its file."""

import itertools
import os
import shutil
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zstandard
from flax import serialization
from scripts import same

from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.storage import frames
from cleanrl_utils.harness.storage.checkpoints import read_checkpoint, write_checkpoint
from cleanrl_utils.harness.storage.restoring import restore_state


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(frames, "PIECE", 100)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoints/latest.msgpack"


def random_state(seed, shape=(42, 20)):
    """At this shape, a piece is 5 rows."""
    rng = np.random.default_rng(seed)
    buffer = {"frame": rng.integers(256, size=shape, dtype=np.uint8), "reward": rng.random(200, np.float32)}
    return {"buffer": buffer, "weights": rng.integers(256, size=200, dtype=np.uint8)}


def restored(like, *paths):
    zeros = jax.tree.map(jnp.zeros_like, like)
    return restore_state(zeros, [read_checkpoint(path)["state"] for path in paths], paths[0])


def pieces(path):
    """Each file, and a number that changes if it is written anew."""
    return {piece: piece.stat().st_ino for piece in path.with_suffix(".frames").iterdir()}


@pytest.mark.parametrize("in_ram", [True, False], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("shape", [(42, 20), (250,), (2, 31, 7), (1, 2, 130)], ids=str)
def test_any_layout_comes_back_from_pieces_that_are_never_larger_than_the_limit(path, monkeypatch, shape, in_ram):
    monkeypatch.setattr(frames, "is_in_ram", lambda _: in_ram)
    state = random_state(0, shape)
    write_checkpoint(path, {}, jax.device_put(state))
    assert 50 < max(len(zstandard.decompress(piece.read_bytes())) for piece in pieces(path)) <= 100
    assert same(restored(state, path), state)
    assert same(restore_state(random_state(1, shape), [read_checkpoint(path)["state"]], path), state)  # into NumPy's


def test_each_seed_gets_its_own_frames(tmp_path):
    states, paths = [random_state(0), random_state(1)], [tmp_path / "a.msgpack", tmp_path / "b.msgpack"]
    for state, path in zip(states, paths, strict=True):
        write_checkpoint(path, {}, state)
    stacked = jax.tree.map(lambda *x: np.stack(x), *states)
    assert same(restored(stacked, *paths), stacked)


def test_flax_reads_all_but_the_buffers_bytes_from_the_file(path):
    state = random_state(0)
    write_checkpoint(path, {"envs": state["buffer"]}, state)
    saved = serialization.msgpack_restore(path.read_bytes())
    assert same(saved["envs"], state["buffer"])
    del saved["state"]["buffer"]["frame"], state["buffer"]["frame"]
    assert same(saved["state"], state)


def test_only_a_changed_piece_is_written_and_the_one_that_it_replaces_is_deleted(path):
    state = random_state(0)
    write_checkpoint(path, {}, state)
    before = pieces(path).items()
    state["buffer"]["frame"][17, 3] ^= 1
    write_checkpoint(path, {}, state)
    after = pieces(path).items()
    assert (len(after), len(after - before), len(before - after)) == (9, 1, 1)
    assert same(restored(state, path), state)


def test_a_kept_agent_leaves_the_latest_checkpoints_pieces_alone(path):
    state = random_state(0)
    write_checkpoint(path, {}, state)
    write_checkpoint(path.with_stem("best"), {}, state | {"buffer": None})
    assert same(restored(state, path), state)


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint_and_the_next_save_clears_up(path, monkeypatch):
    states = [random_state(step) for step in range(3)]
    write_checkpoint(path, {"step": 0}, states[0])
    left = []
    numbers = itertools.count()

    def copying_first(operation):
        def call(*arguments, **named):
            # A kill runs no clean-up, so it leaves just what is on the disk now.
            left.append(shutil.copytree(path.parent, path.parents[1] / str(next(numbers))) / path.name)
            return operation(*arguments, **named)

        return call

    with monkeypatch.context() as patch:
        for owner, name in [(os, "fsync"), (os, "replace"), (Path, "unlink")]:
            patch.setattr(owner, name, copying_first(getattr(owner, name)))
        write_checkpoint(path, {"step": 1}, states[1])

    steps = [read_checkpoint(killed)["step"] for killed in left]
    assert min(steps.count(0), steps.count(1)) > 9
    for killed, step in zip(left, steps, strict=True):
        assert same(restored(states[step], killed), states[step])
        write_checkpoint(killed, {"step": 2}, states[2])
        assert len(pieces(killed)) == 9


@pytest.mark.parametrize(
    "harm",
    [
        Path.unlink,
        lambda piece: os.truncate(piece, 50),
        lambda piece: piece.write_bytes(zstandard.compress(bytes(100))),
    ],
    ids=["deleted", "cut", "changed"],
)
def test_a_damaged_piece_is_named(path, harm):
    state = random_state(0)
    write_checkpoint(path, {}, state)
    piece = min(pieces(path))
    harm(piece)
    with pytest.raises(UserError, match=f"(?s){piece}.* is missing or damaged.*--init-from"):
        restored(state, path)


def test_the_frames_are_never_copied_whole_and_stay_fit_to_be_donated(path, monkeypatch):
    monkeypatch.setattr(frames, "PIECE", 2**16)
    saved, empty = jnp.ones((100, 2**16), jnp.uint8), jnp.zeros((100, 2**16), jnp.uint8)
    addresses = [x.unsafe_buffer_pointer() for x in (saved, empty)]
    tracemalloc.start()
    write_checkpoint(path, {}, {"buffer": saved})
    filled = restore_state({"buffer": empty}, [read_checkpoint(path)["state"]], path)["buffer"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < saved.nbytes / 4
    change = jax.jit(lambda x: x.at[0].set(2), donate_argnums=0)
    assert [change(x).unsafe_buffer_pointer() for x in (saved, filled)] == addresses
