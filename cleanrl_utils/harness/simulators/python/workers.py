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
from typing import Any, BinaryIO

import cloudpickle

from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.simulators.python.env import ResettingEnv
from cleanrl_utils.harness.simulators.python.global_seeds import seed_globals

Calls = list[tuple[int, tuple]]  # the index of a copy, and the arguments for it
THREAD = "environments"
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

    threading.Thread(target=work, name=THREAD, daemon=True).start()
    return jobs


def on_env_thread(job: Callable[[], Any]) -> Any:
    # Older Gymnasiums close a pool when it is collected, which may be on that thread, or after it has stopped.
    if threading.current_thread().name == THREAD or sys.is_finalizing():
        return job()
    answer: queue.SimpleQueue = queue.SimpleQueue()
    env_thread().put((job, answer))
    result, error = answer.get()
    if error:
        raise error
    return result


class OnEnvThread:
    """What `make` returns, made and with its methods called on that thread."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.inner = on_env_thread(make)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.inner, name)
        if not callable(found):
            return found
        return lambda *arguments, **named: on_env_thread(partial(found, *arguments, **named))


class ThreadWorkers:
    backend = "gymnasium"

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

    backend = "subprocess"

    def __init__(self, per_process: int = 1) -> None:
        self.per_process = per_process  # copies, which it steps in turn
        self.children: list[Any] = []
        self.lock = threading.Lock()  # Compiled code may ask for rewards in one thread while it steps in another.

    def open(self, make: Callable[[], ResettingEnv], seeds: Sequence[int]) -> None:
        for index, first in enumerate(range(0, len(seeds), self.per_process)):
            self.children.append(
                subprocess.Popen([sys.executable, "-c", BOOT], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            serve = partial(serve_copies, make, seeds[first : first + self.per_process])
            self.send(index, pickle.dumps(sys.path) + cloudpickle.dumps(serve))
        for index in range(len(self.children)):
            self.receive(index)

    def call(self, method: str, calls: Calls) -> list:
        dumps = pickle.dumps if method == "step" else cloudpickle.dumps  # which is slower, and takes a function too
        by_child: dict[int, Calls] = defaultdict(list)
        for copy, arguments in calls:
            by_child[copy // self.per_process].append((copy % self.per_process, arguments))
        with self.lock:
            for index, own in by_child.items():
                self.send(index, dumps((method, own)))
            results = {index: iter(self.receive(index)) for index in by_child}
        return [next(results[copy // self.per_process]) for copy, _ in calls]

    def send(self, index: int, message: bytes) -> None:
        with suppress(OSError):  # It has died, which `receive` will say.
            self.children[index].stdin.write(message)
            self.children[index].stdin.flush()

    def receive(self, index: int) -> Any:
        child = self.children[index]
        try:
            result, failure = pickle.load(child.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = end_process(child, time.monotonic() + GRACE)
            cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            raise UserError(f"the process of the environment's copy {index * self.per_process} {cause}") from None
        if failure:
            raise UserError(failure)
        return result

    def close(self) -> None:
        for child in self.children:
            with suppress(OSError):
                child.stdin.close()
            child.stdout.close()
        deadline = time.monotonic() + GRACE
        while self.children:
            end_process(self.children.pop(), deadline)


def end_process(child: subprocess.Popen, deadline: float) -> int:
    """Its exit status. It is killed if it lives past the deadline."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(deadline - time.monotonic())
    child.kill()
    return child.wait()


def leave_pipes(*descriptors: int) -> None:
    """In a helper process that an environment has forked. If it held them open, the copy's death would go unnoticed."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in descriptors:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # by which `multiprocessing` ends its helpers


def serve_copies(make: Callable[[], ResettingEnv], seeds: Sequence[int], requests: BinaryIO, answers: BinaryIO) -> None:
    """The life of the process of some copies, which ends when its input does."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # The run still needs this copy, until it has saved.
        signal.signal(getattr(signal, name, signal.SIGTERM), lambda *_: None)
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
            answers.write(cloudpickle.dumps((result, failure)))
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
