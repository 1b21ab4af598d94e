"""Run jobs on this machine, each worker on its own share of the cores and GPUs."""

import os
import shutil
import subprocess
import sys
import time
from collections import deque
from typing import TypeVar

from cleanrl_utils.jobs import Job
from cleanrl_utils.process import GRACE, Process
from cleanrl_utils.progress import Progress

T = TypeVar("T")


def share(items: list[T], workers: int, worker: int) -> list[T]:
    """A block of its own if there are enough items, else one that it has in common with the fewest others."""
    if 0 < len(items) < workers:
        return [items[worker % len(items)]]
    return items[worker * len(items) // workers : (worker + 1) * len(items) // workers]


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    if not shutil.which("nvidia-smi"):
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return [] if query.returncode else query.stdout.split()


def start(job: Job, gpus: list[str], workers: int, worker: int) -> Process:
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(share(gpus, workers, worker))} if gpus else {}
    if workers > max(len(gpus), 1):  # or the first to start would take three quarters of the GPU's memory
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if sys.platform != "linux":
        return Process(job, variables)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, share(cores, workers, worker))  # The child inherits it, and XLA sizes its pools by it.
    try:
        return Process(job, variables)
    finally:
        os.sched_setaffinity(0, cores)


def run(progress: Progress, workers: int) -> None:
    queue, gpus = deque(progress.todo), visible_gpus()
    workers = min(workers, len(queue))
    running: dict[int, Process] = {}
    awaited: set[Job] = set()
    while running or (queue and not progress.signals):
        for worker in range(workers):
            if worker not in running and queue and not progress.signals:
                job = queue.popleft()
                try:
                    running[worker] = start(job, gpus, workers, worker)
                except BlockingIOError:
                    queue.append(job)
                    if job not in awaited:
                        progress.say(f"waiting for {job.folder}, which another launch is running")
                        awaited.add(job)
        progress.show(len(running))
        time.sleep(0.1)
        for worker, process in list(running.items()):
            if progress.signals:
                process.stop(GRACE if len(progress.signals) == 1 else 0)
            if process.has_ended():
                del running[worker]
                progress.ended(process.job, f"exit status {process.child.returncode}")
