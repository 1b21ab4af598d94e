"""Keeping the threads of a small run on one or two cores, where that is faster.

XLA and EnvPool hand tiny pieces of work from thread to thread, and waking a thread on another core can take longer than
the work. The number of threads stays the same, and so do the results.
"""

import os
import socket
import statistics
import sys
import threading
from contextlib import ExitStack, suppress

import psutil

WINDOW = 0.15  # seconds over which a pace is measured
WINDOWS_PER_TRIAL = 40  # then one of the slower ways gets another try
WINDOWS_KEPT = 4  # A way is judged by the best of these, since other programs slow some windows down.
SHORT_ITERATION = 0.1  # seconds. A longer one has work for several cores.
FREE = 0  # A way of placing the threads is the number of cores that they are kept on, or this.


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def all_threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task"))) if sys.platform == "linux" else set()


class CoreChooser:
    """Times the iterations with the threads free, on one core and on two, and stays with the fastest way.

    On two, the threads that are `set_apart` have the second to themselves.
    """

    def __init__(self) -> None:
        self.cores = usable_cores() if sys.platform == "linux" else []
        self.set_apart = {threading.get_native_id()}  # Python's thread, unless the simulator has threads of its own
        self.way = FREE
        self.claims = ExitStack()
        self.window: list[float] = []
        self.windows = 0
        self.paces: dict[int, list[float]] = {FREE: [], 2: [], 1: []}  # seconds an iteration, in each way's windows
        self.tried = dict.fromkeys(self.paces, 0)  # the last window of each

    def note(self, seconds: float) -> None:
        """Take note of how long an iteration took."""
        if len(self.cores) < 2:
            return
        self.window.append(seconds)
        if sum(self.window) < WINDOW or (len(self.window) == 1 and not self.windows):  # The first one compiles.
            return
        self.windows += 1
        pace = statistics.median(self.window)
        self.window = []
        self.keep(self.way, pace)
        if pace > SHORT_ITERATION:
            way = FREE
        elif self.windows % WINDOWS_PER_TRIAL == 0:
            way = min(self.tried, key=self.tried.__getitem__)
        else:
            way = min(self.paces, key=lambda way: min(self.paces[way], default=0))
        if way != self.way:
            self.pin(way)

    def keep(self, way: int, pace: float) -> None:
        self.paces[way] = [*self.paces[way], pace][-WINDOWS_KEPT:]
        self.tried[way] = self.windows

    def pin(self, count: int) -> None:
        """Move to this many cores that no other run has claimed, if there are. The scheduler's choice comes first."""
        self.release()
        current = psutil.Process().cpu_num()
        claimed: list[int] = []
        for core in sorted(self.cores, key=lambda core: core != current):
            if len(claimed) < count and self.claim(core):
                claimed.append(core)
        if len(claimed) < count:
            self.release()
            self.paces[count] = []
            self.keep(count, float("inf"))
        elif count:
            self.way = count
            self.claims.callback(lambda: move_threads(all_threads(), self.cores))
            move_threads(all_threads() - self.set_apart, claimed[:1])
            move_threads(self.set_apart, claimed[-1:])

    def claim(self, core: int) -> bool:
        """A name in Linux's abstract namespace is a lock that all users share, and that dies with its process."""
        with suppress(OSError):
            self.claims.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0cleanrl-core-{core}")
            return True
        return False

    def release(self) -> None:
        self.claims.close()
        self.way = FREE
        self.window = []


def move_threads(threads: set[int], cores: list[int]) -> None:
    for thread in threads & all_threads():
        with suppress(OSError):  # It has just ended, or a sandbox forbids this.
            os.sched_setaffinity(thread, cores)
            if os.sched_getscheduler(thread) in (os.SCHED_OTHER, os.SCHED_BATCH):
                # On one core, a thread that is woken should wait until the one that woke it has finished.
                policy = os.SCHED_BATCH if len(cores) == 1 else os.SCHED_OTHER
                os.sched_setscheduler(thread, policy, os.sched_param(0))
