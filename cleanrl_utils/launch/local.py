"""Run jobs on this machine, each worker on its own share of the cores and GPUs."""

import os
import sys
import time
from collections import deque
from typing import TypeVar

from cleanrl_utils.harness.system.open_files import reserve_files
from cleanrl_utils.launch.commands import output_of
from cleanrl_utils.launch.jobs import Job
from cleanrl_utils.launch.status import Status
from cleanrl_utils.launch.supervisor import GRACE, Supervisor

T = TypeVar("T")


def share(items: list[T], workers: int, worker: int) -> list[T]:
    """A worker's part of the items. If there are fewer items than workers, several workers get the same one."""
    if 0 < len(items) < workers:
        return [items[worker % len(items)]]
    return items[worker * len(items) // workers : (worker + 1) * len(items) // workers]


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    return output_of("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").split()


def start(job: Job, gpus: list[str], workers: int, worker: int) -> Supervisor:
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(share(gpus, workers, worker))} if gpus else {}
    if workers > max(len(gpus), 1):  # or the first to start would take three quarters of the GPU's memory
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if sys.platform != "linux":
        return Supervisor(job, variables)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, share(cores, workers, worker))  # The child inherits it, and XLA sizes its pools by it.
    try:
        return Supervisor(job, variables)
    finally:
        os.sched_setaffinity(0, cores)


def run(status: Status, jobs: list[Job], workers: int) -> None:
    queue = deque(jobs)
    gpus = visible_gpus()
    workers = min(workers, len(queue))
    logs = max(len(job.members) for job in jobs)  # of the process that is being started
    reserve_files(workers + logs, "raise that limit, or lower --workers")
    running: dict[int, Supervisor] = {}
    awaited: set[Job] = set()
    while running or (queue and not status.signals):
        for worker in range(workers):
            if worker not in running and queue and not status.signals:
                job = queue.popleft()
                if status.is_cancelled(job):
                    continue
                try:
                    running[worker] = start(job, gpus, workers, worker)
                except BlockingIOError:
                    queue.append(job)
                    if job not in awaited:
                        status.print(f"waiting for {job.folder}, which another launch is running")
                        awaited.add(job)
        status.refresh(sum(len(supervisor.job.members) for supervisor in running.values()))
        time.sleep(0.05)
        for worker, supervisor in list(running.items()):
            if status.signals or status.is_cancelled(supervisor.job):
                supervisor.stop(0 if len(status.signals) > 1 else GRACE)
            if supervisor.has_ended():
                del running[worker]
                status.record_end(supervisor.job, f"exit status {supervisor.child.returncode}")
