"""Pinning threads takes nothing from other runs."""

import os
import time
from unittest import mock

import psutil
import pytest
from toy_runs import train

from cleanrl_utils.harness.system.cores import CoreChooser

CORES = [10**7 + 2 * os.getpid(), 10**7 + 2 * os.getpid() + 1]


@pytest.fixture
def moves(monkeypatch):
    """The machine has two cores that no real run can claim. This lists those that the threads are moved to."""
    moves = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: CORES)
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread, to: thread == os.getpid() and moves.append(to))
    monkeypatch.setattr(psutil.Process, "cpu_num", lambda _: CORES[0])
    return moves


@pytest.mark.parametrize(
    "free, pinned, busy_cores, stays_pinned",
    [(0.05, 0.04, 2, True), (0.04, 0.05, 1, False), (0.3, 0.2, 1.1, True), (0.3, 0.2, 1.7, False)],
)
def test_a_run_with_little_work_stays_where_it_is_fastest(moves, monkeypatch, free, pinned, busy_cores, stays_pinned):
    history = []
    monkeypatch.setattr(time, "process_time", lambda: sum(pinned if x else free * busy_cores for x in history))
    with CoreChooser() as run:
        for i in range(1000):
            history.append(moves[-1:] == [CORES[:1]])
            run.note(
                (pinned if history[-1] else free) * (2 if 200 < i < 206 else 1)
            )  # Another program gets in the way.
    assert history.count(stays_pinned) > 950


def test_the_free_threads_are_not_judged_by_the_iterations_just_after_compiling(moves):
    with CoreChooser() as run:
        for seconds in [3.0, 0.005, 0.005] + [None] * 600:
            run.note(seconds or (0.0012 if run.is_pinned else 0.001))
        assert moves == [CORES[:1], CORES]


def test_no_two_runs_take_one_core(moves):
    with CoreChooser() as first, CoreChooser() as second, CoreChooser() as third:
        for run in (first, second, third):
            run.pin()
        first.close()
        third.pin()
        assert moves == [CORES[:1], CORES[1:], CORES, CORES[:1]]


def test_every_thread_moves_to_the_core_and_back(all_cores):
    def masks():
        return {thread.id: os.sched_getaffinity(thread.id) for thread in psutil.Process().threads()}

    before = masks()
    usable = sorted(before[os.getpid()])
    for cores in (usable[-1:], usable):
        CoreChooser().move_threads(cores)
        assert all(mask == set(cores) for mask in masks().values())
    for thread in masks().keys() & before:
        os.sched_setaffinity(thread, before[thread])


@pytest.mark.parametrize("pin_threads", [True, False])
def test_the_flag_leaves_the_threads_alone(pin_threads):
    with mock.patch.object(CoreChooser, "note") as note:
        train(pin_threads=pin_threads)
    assert note.call_count == 4 * pin_threads


def test_python_gets_the_other_cores_if_its_work_overlaps(monkeypatch):
    masks = {os.getpid(): CORES}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: masks[os.getpid()])
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread, to: masks.update({thread or os.getpid(): sorted(to)}))
    monkeypatch.setattr(psutil.Process, "cpu_num", lambda _: CORES[0])
    with CoreChooser() as run:
        for _ in range(3):
            run.note(0.09, overlaps=True)
        assert run.is_pinned and masks[os.getpid()] == CORES[1:]
    assert masks[os.getpid()] == CORES
