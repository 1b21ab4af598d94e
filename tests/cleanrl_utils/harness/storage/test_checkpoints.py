"""Large arrays in a checkpoint. A buffer's bytes are kept as compressed pieces beside its file."""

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
from scripts import refused, same

from cleanrl_utils.harness.storage import checkpoints, pytrees
from cleanrl_utils.harness.storage.checkpoints import read_checkpoint, write_checkpoint
from cleanrl_utils.harness.storage.restoring import restore_state

PATH = Path("checkpoints/latest.msgpack")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(checkpoints, "PIECE", 100)
    for module in (checkpoints, pytrees):
        monkeypatch.setattr(module, "CHUNK", 500)


def saved(seed=0, shape=(42, 20), path=PATH):
    """A random state, with `seed` as its step. At this shape, a piece is 5 rows."""
    rng = np.random.default_rng(seed)
    buffer = {"frame": rng.integers(256, size=shape, dtype=np.uint8), "over": rng.random(999) < 0.5, "none": None}
    state = {"buffer": buffer | {"obs": rng.random((20 + len(shape), 7), np.float32)}, "weights": buffer["frame"]}
    write_checkpoint(path, {"step": seed, "envs": buffer, "state": jax.device_put(state)})
    return state


def assert_restores(state, *paths):
    """Into JAX's arrays, and into NumPy's."""
    for zeros_like in (jnp.zeros_like, np.zeros_like):
        stored = [read_checkpoint(path)["state"] for path in paths or [PATH]]
        assert same(restore_state(jax.tree.map(zeros_like, state), stored, PATH), state)


def pieces(path=PATH):
    """Each file, and a number that changes if it is written anew."""
    return {(piece, piece.stat().st_ino) for piece in path.with_suffix(".frames").iterdir()}


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("shape", [(42, 20), (250,), (2, 31, 7), (1, 2, 130)], ids=str)
def test_any_layout_comes_back_from_pieces_that_are_never_larger_than_the_limit(monkeypatch, shape, device):
    monkeypatch.setattr(jax, "default_backend", lambda: device)
    assert_restores(saved(shape=shape))
    assert 50 < max(len(zstandard.decompress(piece.read_bytes())) for piece, _ in pieces()) <= 100


def test_each_seed_gets_its_own_arrays():
    other = PATH.with_stem("other")
    assert_restores(jax.tree.map(lambda *x: np.stack(x), saved(), saved(1, path=other)), PATH, other)


def test_flax_reads_all_but_the_buffers_bytes_from_the_file_and_we_leave_large_arrays_there():
    state = saved()
    read = serialization.msgpack_restore(PATH.read_bytes())
    assert same(read["envs"]["frame"], state["buffer"].pop("frame"))
    del read["state"]["buffer"]["frame"]
    assert same(read["state"], state)
    assert not isinstance(read_checkpoint(PATH)["state"]["buffer"]["obs"], np.ndarray)


def test_only_a_changed_piece_is_written_and_the_one_that_it_replaces_is_deleted():
    state = saved()
    before = pieces()
    state["buffer"]["frame"][17, 3] ^= 1
    write_checkpoint(PATH, {"state": state})
    assert (len(pieces()), len(pieces() - before), len(before - pieces())) == (9, 1, 1)
    assert_restores(state)


def test_a_kept_agent_leaves_the_latest_checkpoints_pieces_alone():
    state = saved()
    write_checkpoint(PATH.with_stem("best"), {"state": state | {"buffer": None}})
    assert_restores(state)


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint_and_the_next_save_clears_up(monkeypatch):
    states, left = [saved()], []

    def copying_first(operation):
        def call(*arguments, **named):
            # A kill runs no clean-up, so it leaves just what is on the disk now.
            left.append(Path(shutil.copytree(PATH.parent, str(len(left))), PATH.name))
            return operation(*arguments, **named)

        return call

    with monkeypatch.context() as patch:
        for owner, name in [(os, "fsync"), (os, "replace"), (Path, "unlink")]:
            patch.setattr(owner, name, copying_first(getattr(owner, name)))
        states.append(saved(1))

    steps = [read_checkpoint(killed)["step"] for killed in left]
    assert min(steps.count(0), steps.count(1)) > 9
    for killed, step in zip(left, steps, strict=True):
        assert_restores(states[step], killed)
        saved(2, path=killed)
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
def test_a_damaged_piece_is_named(harm):
    state = saved()
    piece, _ = min(pieces())
    harm(piece)
    with refused(f"(?s){piece}.* is missing or damaged.*--init-from"):
        assert_restores(state)


def test_the_frames_are_never_copied_whole_and_stay_fit_to_be_donated(monkeypatch):
    for module, name in [(checkpoints, "PIECE"), (checkpoints, "CHUNK"), (pytrees, "CHUNK")]:
        monkeypatch.setattr(module, name, 2**16)
    full, empty = jnp.ones((100, 2**16), jnp.uint8), jnp.zeros((100, 2**16), jnp.uint8)
    addresses = [x.unsafe_buffer_pointer() for x in (full, empty)]
    tracemalloc.start()
    write_checkpoint(PATH, {"state": {"buffer": full}})
    filled = restore_state({"buffer": empty}, [read_checkpoint(PATH)["state"]], PATH)["buffer"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < full.nbytes / 4
    change = jax.jit(lambda x: x.at[0].set(2), donate_argnums=0)
    assert [change(x).unsafe_buffer_pointer() for x in (full, filled)] == addresses
