"""Where the copies of a Python environment live: all in one thread, or in processes of their own."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from subprocess import PIPE
from typing import Any, BinaryIO

import cloudpickle

from cleanrl_utils.harness.simulators.python_env import ResettingEnv, seed_globals
from cleanrl_utils.harness.system.errors import UserError, require
from cleanrl_utils.harness.system.reads import SEEN, note
from cleanrl_utils.harness.system.signals import SIGNALS

Calls = list[tuple[int, tuple]]  # the index of a copy, and the arguments for it
GRACE = 10  # seconds that a copy's process has to close in
BOOT = (
    "import os, pickle, sys;"
    "requests = os.fdopen(os.dup(0), 'rb');"
    "answers = os.fdopen(os.dup(1), 'wb');"
    "os.dup2(os.open(os.devnull, os.O_RDONLY), 0);"  # A program that the environment starts must not read the requests.
    "os.dup2(2, 1);"  # What an environment prints, even on import, must not get among the answers.
    "sys.path[:] = pickle.load(requests);"
    "pickle.load(requests)(requests, answers)"
)


@cache
def env_thread() -> queue.SimpleQueue:
    """Its jobs. OpenGL, SQLite and many simulators work only in the thread that opened them, and XLA has several."""
    jobs: queue.SimpleQueue = queue.SimpleQueue()

    def work() -> None:
        while True:
            job, answer = jobs.get()
            try:
                answer.put((job(), None))
            except BaseException as error:
                answer.put((None, error))

    threading.Thread(target=work, name="environments", daemon=True).start()
    return jobs


def on_env_thread(job: Callable[[], Any]) -> Any:
    answer: queue.SimpleQueue = queue.SimpleQueue()
    env_thread().put((job, answer))
    result, error = answer.get()
    if error:
        raise error
    return result


class ThreadWorkers:
    def __init__(self) -> None:
        self.copies: list[ResettingEnv] = []

    def open(self, make: Callable[[], ResettingEnv], seeds: Sequence[int]) -> None:
        for _ in seeds:
            self.copies.append(on_env_thread(make))

    def call(self, method: str, calls: Calls) -> list:
        return on_env_thread(lambda: [getattr(self.copies[index], method)(*arguments) for index, arguments in calls])

    def close(self) -> None:
        while self.copies:
            on_env_thread(self.copies.pop().close)


class ProcessWorkers:
    """Each is a new Python. A fork could deadlock on JAX's threads, and `multiprocessing` would import the script."""

    def __init__(self, per_process: int) -> None:
        self.per_process = per_process  # copies, which it steps in turn
        self.children: list[Any] = []
        self.lock = threading.Lock()  # Compiled code may ask for rewards in one thread while it steps in another.

    def open(self, make: Callable[[], ResettingEnv], seeds: Sequence[int]) -> None:
        starts = {}
        for index, first in enumerate(range(0, len(seeds), self.per_process)):
            self.children.append(subprocess.Popen([sys.executable, "-c", BOOT], stdin=PIPE, stdout=PIPE))
            serve = partial(serve_copies, make, seeds[first : first + self.per_process])
            starts[index] = pickle.dumps(sys.path) + cloudpickle.dumps(serve)
        self.ask(starts)

    def call(self, method: str, calls: Calls) -> list:
        by_child: dict[int, Calls] = defaultdict(list)
        for copy, arguments in calls:
            by_child[copy // self.per_process].append((copy % self.per_process, arguments))
        results = self.ask({index: cloudpickle.dumps((method, own)) for index, own in by_child.items()})
        return [results[copy // self.per_process].pop(0) for copy, _ in calls]

    def ask(self, messages: dict[int, bytes]) -> dict[int, Any]:
        """Each of these children, all at once."""
        with self.lock:
            for index, message in messages.items():
                with suppress(OSError):  # It has died, which `receive` will say.
                    self.children[index].stdin.write(message)
                    self.children[index].stdin.flush()
            return {index: self.receive(index) for index in messages}

    def receive(self, index: int) -> Any:
        child = self.children[index]
        try:
            result, failure, files = pickle.load(child.stdout)
            for use, path in files:
                note(use, path)
        except (EOFError, pickle.UnpicklingError):
            self.close()
            status = child.returncode
            cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            failure = f"the process of the environment's copy {index * self.per_process} {cause}"
        require(not failure, failure)
        return result

    def close(self) -> None:
        """One that lives on is killed."""
        for child in self.children:
            with suppress(OSError):
                child.stdin.close()
            child.stdout.close()
        for child in self.children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE)
            child.kill()
            child.wait()


def leave_pipes(*descriptors: int) -> None:
    """In a helper process that an environment has forked. If it held them open, the copy's death would go unnoticed."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in descriptors:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # by which `multiprocessing` ends its helpers


def serve_copies(make: Callable[[], ResettingEnv], seeds: Sequence[int], requests: BinaryIO, answers: BinaryIO) -> None:
    """The life of the process of some copies, which ends when its input does."""
    for number in SIGNALS:  # The run still needs this copy, until it has saved.
        signal.signal(number, lambda *_: None)
    with suppress(AttributeError, OSError):  # Else on Linux, it may take the run's core before the others are asked.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    calls: queue.SimpleQueue = queue.SimpleQueue()
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=partial(leave_pipes, requests.fileno(), answers.fileno()))

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                calls.put(pickle.load(requests))
        calls.put(None)
        time.sleep(GRACE)
        os._exit(1)  # The run has gone, and the environment hangs.

    def answer(result: Any, failure: str = "") -> None:
        with suppress(OSError):
            answers.write(cloudpickle.dumps((result, failure, list(SEEN))))
            SEEN.clear()
            answers.flush()

    def call(method: str, index: int, arguments: tuple) -> Any:
        if method == "reset":
            seed_globals(*arguments)
        return getattr(copies[index], method)(*arguments)

    threading.Thread(target=listen, daemon=True).start()
    copies = []
    try:
        for seed in seeds:
            seed_globals(seed)
            copies.append(make())
        answer(None)
        for method, own in iter(calls.get, None):
            answer([call(method, index, arguments) for index, arguments in own])
    except UserError as error:
        answer(None, str(error))
    except Exception:
        answer(None, f"the environment raised, in its own process:\n{traceback.format_exc().rstrip()}")
    for copy in copies:
        copy.close()
