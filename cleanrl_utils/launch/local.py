"""Run jobs on this machine, each worker on its own share of the cores and GPUs."""

import os
import sys
import time
from collections import deque
from typing import TypeVar

from cleanrl_utils.capacity import output_of
from cleanrl_utils.launch.jobs import Job
from cleanrl_utils.launch.status import Progress
from cleanrl_utils.launch.supervisor import GRACE, Process

T = TypeVar("T")


def share(items: list[T], workers: int, worker: int) -> list[T]:
    """A block of its own if there are enough items, else one that it has in common with the fewest others."""
    if 0 < len(items) < workers:
        return [items[worker % len(items)]]
    return items[worker * len(items) // workers : (worker + 1) * len(items) // workers]


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    return output_of("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").split()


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


def run(progress: Progress, workers: int, jobs: list[Job] | None = None) -> None:
    """Run `jobs`, which may be groups. By default they are the runs to do, one by one."""
    queue, gpus = deque(jobs or progress.todo), visible_gpus()
    workers = min(workers, len(queue))
    running: dict[int, Process] = {}
    awaited: set[Job] = set()
    while running or (queue and not progress.signals):
        for worker in range(workers):
            if worker not in running and queue and not progress.signals:
                job = queue.popleft()
                if progress.is_dropped(job):
                    continue
                try:
                    running[worker] = start(job, gpus, workers, worker)
                except BlockingIOError:
                    queue.append(job)
                    if job not in awaited:
                        progress.say(f"waiting for {job.folder}, which another launch is running")
                        awaited.add(job)
        progress.show(sum(len(process.job.members) for process in running.values()))
        time.sleep(0.05)
        for worker, process in list(running.items()):
            if progress.signals or progress.is_dropped(process.job):
                process.stop(0 if len(progress.signals) > 1 else GRACE)
            if process.has_ended():
                del running[worker]
                progress.ended(process.job, f"exit status {process.child.returncode}")
