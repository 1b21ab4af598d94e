"""The harness's speed tricks change no result, and take nothing from other runs."""

import os
from functools import partial

import jax
import numpy as np
import pytest
from scripts import assert_close, play

from cleanrl import ppo
from cleanrl_utils.harness import convolutions
from cleanrl_utils.harness.shuffling import permutation
from cleanrl_utils.harness.system import cores


@pytest.mark.parametrize("size", [1, 512, 2048])
def test_the_permutation_is_jaxs(size):
    keys = jax.random.split(jax.random.PRNGKey(0), 3)
    ours, plain = (
        jax.jit(jax.vmap(lambda key, f=f: f(key, size)))(keys) for f in (permutation, jax.random.permutation)
    )
    np.testing.assert_array_equal(ours, plain)


def test_envpool_makes_every_step_though_it_declares_no_side_effect():
    compiled, plain = (ppo.Envs(ppo.Args(), [1, 2]) for _ in range(2))
    actions = np.zeros((30, 2), np.int32)
    np.testing.assert_array_equal(
        play(compiled, compiled.handle, actions)[1].obs, [plain.pool.step(a)[0] for a in actions]
    )


def test_convolutions_of_several_seeds_have_the_plain_gradients():
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 3, 6, 6, 2)), rng.normal(size=(2, 3, 3, 2, 4))
    plain = partial(convolutions.convolve, stride=1, padding="SAME")
    gradients = [jax.grad(lambda *both, f=f: (f(*both) ** 2).sum(), (0, 1)) for f in (convolutions.cpu_conv3x3, plain)]
    assert_close(*(jax.jit(jax.vmap(gradient))(x, kernel) for gradient in gradients))


@pytest.fixture
def chooser(monkeypatch):
    """Makes a chooser between two cores that no real run can claim, and lists where threads would be moved."""

    def make():
        made = cores.CoreChooser()
        made.cores = [10**7 + 2 * os.getpid(), 10**7 + 2 * os.getpid() + 1]
        return made

    moves = []
    monkeypatch.setattr(cores, "move_threads", moves.append)
    return make, moves


@pytest.mark.parametrize(("free", "pinned", "share"), [(0.05, 0.04, 1), (0.04, 0.05, 0), (0.3, 0.2, 0)])
def test_a_run_stays_on_one_core_if_its_short_iterations_are_faster_there(chooser, free, pinned, share):
    make, _ = chooser
    run, history = make(), []
    for _ in range(1000):
        history.append(run.claim is not None)
        run.note(pinned if history[-1] else free)
    run.release()
    assert np.mean(history) == pytest.approx(share, abs=0.04)


def test_no_two_runs_take_one_core(chooser):
    make, moves = chooser
    first, second, third = make(), make(), make()
    for run in (first, second, third):
        run.pin()
    assert (moves, third.claim) == ([first.cores[:1], first.cores[1:]], None)
    first.release()
    third.pin()
    assert moves[2:] == [first.cores, first.cores[:1]]


def test_every_thread_moves_to_the_core_and_back(all_cores):
    def masks():
        return {tuple(sorted(os.sched_getaffinity(int(thread)))) for thread in os.listdir("/proc/self/task")}

    before, run = masks(), cores.CoreChooser()
    try:
        cores.move_threads(run.cores[-1:])
        assert masks() == {(run.cores[-1],)}
        cores.move_threads(run.cores)
        assert masks() == {tuple(run.cores)}
    finally:
        cores.move_threads(list(min(before, key=len)))
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
