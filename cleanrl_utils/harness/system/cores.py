"""Keeping the threads of a small run on one core, where that is faster.

XLA and EnvPool hand tiny pieces of work from thread to thread, and waking a thread on another core can take longer than
the work. The number of threads stays the same, and so do the results.
"""

import os
import socket
import statistics
import sys
import time
from collections import deque
from contextlib import ExitStack, suppress

import psutil

from cleanrl_utils.harness.system.machine import usable_cores

WINDOW = 0.15  # seconds over which a pace is measured
WINDOWS_PER_TRIAL = 40  # then the slower way gets another try
WINDOWS_KEPT = 4  # A way is judged by the best of these, since other programs slow some windows down.
SHORT_ITERATION = 0.1  # seconds
FEW_CORES = 1.5  # A longer one that keeps more cores busy has work for them.


class CoreChooser(ExitStack):
    """Times the iterations with the threads free and on one core, and takes the faster way. Closing frees them."""

    def __init__(self) -> None:
        super().__init__()
        self.is_pinned = False
        self.window: list[float] = []
        self.windows = 0
        self.cpu_seconds = 0.0  # of the process, at the last iteration's end
        self.paces = {way: deque[float](maxlen=WINDOWS_KEPT) for way in (False, True)}  # free and pinned

    def note(self, seconds: float, overlaps: bool = False) -> None:
        """Take note of how long an iteration took, and of whether the calling thread's work `overlaps` the next."""
        self.window.append(seconds)
        before, self.cpu_seconds = self.cpu_seconds, time.process_time()
        if sum(self.window[1:]) < WINDOW or len(self.window) < 3:  # The first one compiles.
            return
        pace = statistics.median(self.window)
        self.window = []
        self.windows += 1
        self.paces[self.is_pinned].append(pace)
        pinned_is_faster = min(self.paces, key=lambda way: min(self.paces[way], default=0))
        is_trial = self.windows % WINDOWS_PER_TRIAL == 0
        should_pin = pinned_is_faster != is_trial
        has_work = pace > SHORT_ITERATION and self.cpu_seconds - before > FEW_CORES * seconds
        if has_work or not should_pin:
            self.close()
        elif not self.is_pinned and sys.platform == "linux":
            cores = usable_cores()
            self.pin()
            if overlaps and self.is_pinned:
                os.sched_setaffinity(0, {*cores} - {*usable_cores()})

    def pin(self) -> None:
        """To a core that no other run has claimed. The scheduler's choice comes first."""
        cores = usable_cores()
        for core in [psutil.Process().cpu_num(), *cores] if len(cores) > 1 else []:
            with suppress(OSError):
                # A name in Linux's abstract namespace is a lock that all users share, and that dies with its process.
                self.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0cleanrl-core-{core}")
                self.callback(self.move_threads, cores)
                return self.move_threads([core])
        self.close()

    def move_threads(self, cores: list[int]) -> None:
        self.is_pinned = len(cores) == 1
        for thread in map(int, os.listdir("/proc/self/task")):
            with suppress(OSError):  # It has just ended, or a sandbox forbids this.
                os.sched_setaffinity(thread, cores)
