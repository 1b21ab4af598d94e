"""Pinning threads takes nothing from other runs."""

import os
from unittest import mock

import numpy as np
import pytest
from toy_runs import train

from cleanrl_utils.harness.system import cores


@pytest.fixture
def chooser(monkeypatch):
    """Makes a chooser between two cores that no real run can claim, and lists where threads would be moved."""

    def make():
        made = cores.CoreChooser()
        made.cores = [10**7 + 2 * os.getpid(), 10**7 + 2 * os.getpid() + 1]
        return made

    moves = []
    monkeypatch.setattr(cores, "move_threads", lambda threads, to: moves.append(to))
    return make, moves


@pytest.mark.parametrize(
    "seconds, way",
    [((0.05, 0.04, 0.06), 1), ((0.05, 0.06, 0.04), 2), ((0.04, 0.05, 0.05), 0), ((0.3, 0.2, 0.2), 0)],
)
def test_a_run_stays_on_the_cores_on_which_its_short_iterations_are_fastest(chooser, seconds, way):
    make, _ = chooser
    run, history = make(), []
    for i in range(1000):
        history.append(run.way)
        run.note(seconds[run.way] * (2 if 200 < i < 206 else 1))  # Another program gets in the way for a moment.
    run.release()
    assert np.mean(np.equal(history, way)) > 0.95


def test_no_two_runs_take_one_core(chooser):
    make, moves = chooser
    first, second, third = make(), make(), make()
    first.pin(1)
    third.pin(2)
    second.pin(1)
    third.pin(1)
    assert (moves[::2], third.way) == ([first.cores[:1], first.cores[1:]], cores.FREE)
    first.release()
    third.pin(1)
    assert moves[4:6] == [first.cores, first.cores[:1]]
    for run in (second, third):
        run.release()


def test_every_thread_moves_to_the_core_and_back(all_cores):
    def masks():
        return {tuple(sorted(os.sched_getaffinity(thread))) for thread in cores.all_threads()}

    before, run = masks(), cores.CoreChooser()
    try:
        cores.move_threads(cores.all_threads(), run.cores[-1:])
        assert masks() == {(run.cores[-1],)}
        cores.move_threads(cores.all_threads(), run.cores)
        assert masks() == {tuple(run.cores)}
    finally:
        cores.move_threads(cores.all_threads(), list(min(before, key=len)))
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@pytest.mark.parametrize("pin_threads", [True, False])
def test_the_flag_leaves_the_threads_alone(pin_threads):
    with mock.patch.object(cores.CoreChooser, "note") as note:
        train(pin_threads=pin_threads)
    assert note.call_count == 4 * pin_threads
