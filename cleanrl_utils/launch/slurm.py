"""Run jobs as a Slurm job array, through submitit."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.sharing.redaction import redact_command
from cleanrl_utils.launch.grouping import Grouper
from cleanrl_utils.launch.jobs import Group, Job
from cleanrl_utils.launch.status import Status
from cleanrl_utils.launch.supervisor import GRACE, Supervisor, is_running

MAX_TIMEOUTS = 20  # A command that cannot resume would otherwise be requeued for ever.
SLURM_ID = "slurm_id"  # the file in a run folder that names its latest job
HIDDEN = "CLEANRL_HIDDEN_WORDS"  # the variable that takes a command's credentials to the node, since a task is a file


def hide_credentials(job: Job, hidden: dict[str, str]) -> Job:
    """The job with a label for each word that holds a credential. `hidden` gains those words, with their labels."""
    words = [
        word if word == shown else hidden.setdefault(word, f"{HIDDEN}:{len(hidden)}")
        for word, shown in zip(job.words, redact_command(job.words), strict=True)
    ]
    if isinstance(job, Group):
        job = dataclasses.replace(job, jobs=tuple(hide_credentials(member, hidden) for member in job.jobs))
    return dataclasses.replace(job, words=tuple(words))


def restore_credentials(job: Job) -> Job:
    by_label = {label: word for word, label in json.loads(os.getenv(HIDDEN, "{}")).items()}
    words = tuple(by_label.get(word, word) for word in job.words)
    is_whole = not any(word.startswith(HIDDEN) for word in words)
    require(is_whole, f"Slurm did not pass on ${HIDDEN}, which holds the command's credentials")
    return dataclasses.replace(job, words=words)


class Task:
    """What runs on the node."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.interrupted = False
        self.supervisor: Supervisor | None = None

    def __call__(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self.interrupt())
        while not self.supervisor and not self.interrupted:
            with suppress(BlockingIOError):
                self.supervisor = Supervisor(restore_credentials(self.job), {})
            time.sleep(0.5)
        while self.supervisor and not self.supervisor.has_ended():
            time.sleep(0.5)
        while self.interrupted and not self.job.finished:
            signal.pause()  # Slurm will requeue or kill us. To exit now would tell it that the job is over.
        if not self.job.finished:
            raise UserError(f"the run failed: see {self.job.log}")

    def interrupt(self) -> None:
        self.interrupted = True
        if self.supervisor:
            self.supervisor.stop()

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this when Slurm warns of the end, and requeues what it returns."""
        self.interrupt()
        while self.supervisor and is_running(self.job) and time.monotonic() < self.supervisor.deadline:
            time.sleep(0.1)
        return submitit.helpers.DelayedSubmission(Task(self.job))


def queue_states() -> dict[str, str]:
    """The user's pending and running jobs, by id."""
    squeue = subprocess.run(
        ["squeue", "--me", "--array", "--noheader", "--format=%i %T"], capture_output=True, text=True
    )
    if squeue.returncode:
        raise UserError(f"squeue failed: {squeue.stderr.strip()}")
    return dict(line.split() for line in squeue.stdout.splitlines())


def submit(jobs: list[Job], folder: Path, workers: int, options: dict[str, Any]) -> list[str]:
    if re.search(r"[%\\\n]", str(folder.absolute())):
        raise UserError(f"Slurm reads % and \\ in {folder.absolute()} as a pattern: choose another --runs-dir")
    hidden: dict[str, str] = {}
    tasks = [Task(hide_credentials(job, hidden)) for job in jobs]
    os.environ[HIDDEN] = json.dumps(hidden)
    executor = submitit.SlurmExecutor(folder, max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(
        job_name="cleanrl",
        array_parallelism=workers,
        ntasks_per_node=1,
        signal_delay_s=GRACE + 10,
        stderr_to_stdout=True,
        additional_parameters={"requeue": True, "ntasks": 1} | ({"export": "ALL"} if hidden else {}),
        **{"time": 60, "cpus_per_task": 1} | options,
    )
    # From Slurm 22.05, srun does not inherit this from sbatch.
    executor.update_parameters(srun_args=[f"--cpus-per-task={executor.parameters['cpus_per_task']}"])
    try:
        ids = [submitted.job_id for submitted in executor.submit_array(tasks)]
    except FailedJobError as error:
        raise UserError(f"Slurm refused the jobs: {error}") from error
    for job, slurm_id in zip(jobs, ids, strict=True):
        for member in job.members:
            member.folder.mkdir(parents=True, exist_ok=True)
            (member.folder / SLURM_ID).write_text(slurm_id)
    return ids


def still_queued(jobs: list[Job]) -> dict[str, Job]:
    """What an earlier launch submitted of these runs, and Slurm still has, by id."""
    states = queue_states()
    found = defaultdict(list)
    for job in jobs:
        mark = job.folder / SLURM_ID
        if mark.exists() and mark.read_text() in states:
            found[mark.read_text()].append(job)
    return {slurm_id: Group.of(members) for slurm_id, members in found.items()}


def run(status: Status, grouper: Grouper, workers: int, folder: Path, options: dict[str, Any]) -> None:
    """Submit the runs that Slurm does not have already, and wait for all. Its own logs go to `folder`."""
    watched = still_queued(status.todo)
    queued = {member for job in watched.values() for member in job.members}
    missing = [job for job in status.todo if job not in queued]
    new = grouper.group(missing, status) if missing else []
    if new and not status.signals:
        watched |= zip(submit(new, folder, workers, options), new, strict=True)
    status.print(
        f"Slurm has {len(watched)} jobs, {len(new)} of them new. Ctrl-C cancels them. Its logs are in {folder}"
    )
    watch(watched, status)


def watch(watched: dict[str, Job], status: Status) -> None:
    """Report on these jobs until they have ended, and cancel those that are no longer wanted."""
    cancelled: set[str] = set()
    began = time.monotonic()
    while watched:
        unwanted = {slurm_id for slurm_id, job in watched.items() if status.signals or status.is_cancelled(job)}
        if unwanted - cancelled and subprocess.run(["scancel", *unwanted - cancelled]).returncode == 0:
            cancelled |= unwanted
        if len(status.signals) > 1:
            return
        time.sleep(min(0.5 + (time.monotonic() - began) / 30, 5))  # Short jobs are seen soon, long ones cheaply.
        try:
            states = queue_states()
        except UserError as error:  # A busy controller is no reason to give up on jobs that run for days.
            status.print(f"warning: {error}")
            continue
        for slurm_id in [slurm_id for slurm_id in watched if slurm_id not in states]:
            status.record_end(watched.pop(slurm_id), f"Slurm job {slurm_id}")
        status.refresh(sum(len(job.members) for slurm_id, job in watched.items() if states[slurm_id] == "RUNNING"))
