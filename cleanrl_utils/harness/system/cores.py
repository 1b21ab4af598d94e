"""Keeping a small run on one core, where that is faster.

XLA and EnvPool hand tiny pieces of work from thread to thread, and waking a thread on another core can take longer than
the work. The number of threads stays the same, and so do the results.
"""

import os
import socket
import statistics
import sys
from contextlib import ExitStack, suppress

import psutil

WINDOW = 0.2  # seconds over which a pace is measured
WINDOWS_PER_TRIAL = 50  # then the slower way gets another try
LONG_ITERATION = 0.1  # seconds. Such an iteration has work for several cores.


class CoreChooser:
    """Times the iterations with all threads on one core and with them free, and stays with the faster way."""

    def __init__(self) -> None:
        self.cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
        self.claim: ExitStack | None = None  # while the threads are on one core
        self.window: list[float] = []
        self.windows = 0
        self.pace = {False: 0.0, True: 0.0}  # on one core or not -> seconds an iteration

    def note(self, seconds: float) -> None:
        """Take note of how long an iteration took."""
        if len(self.cores) < 2:
            return
        self.window.append(seconds)
        if sum(self.window) < WINDOW:
            return
        pinned = self.claim is not None
        self.pace[pinned] = statistics.median(self.window)
        self.window = []
        self.windows += 1
        if self.pace[pinned] > LONG_ITERATION:
            pin = False
        elif self.windows % WINDOWS_PER_TRIAL == 0:
            pin = not pinned
        else:
            pin = self.pace[True] < self.pace[False]
        if not pin:
            self.release()
        elif not pinned:
            self.pin()

    def pin(self) -> None:
        """Move to a core that no other run has claimed, if there is one. The scheduler's own choice comes first."""
        current = psutil.Process().cpu_num()
        for core in sorted(self.cores, key=lambda core: core != current):
            with ExitStack() as claim, suppress(OSError):
                # A name in Linux's abstract namespace is a lock that all users share, and that dies with its process.
                claim.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0cleanrl-core-{core}")
                claim.callback(move_threads, self.cores)
                move_threads([core])
                self.claim = claim.pop_all()
                return

    def release(self) -> None:
        if self.claim is not None:
            self.claim.close()
            self.claim = None
            self.window = []


def move_threads(cores: list[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # It has just ended, or a sandbox forbids this.
            os.sched_setaffinity(int(thread), cores)
            if os.sched_getscheduler(int(thread)) in (os.SCHED_OTHER, os.SCHED_BATCH):
                # On one core, a thread that is woken should wait until the one that woke it has finished.
                policy = os.SCHED_BATCH if len(cores) == 1 else os.SCHED_OTHER
                os.sched_setscheduler(int(thread), policy, os.sched_param(0))
