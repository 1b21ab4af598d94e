"""The status of a launch: which runs have ended, what it prints, and whether the user has asked it to stop."""

import signal
import sys
from contextlib import ExitStack
from textwrap import indent

from tqdm import tqdm

from cleanrl_utils.launch.jobs import Job


class Status(ExitStack):
    def __init__(self, jobs: list[Job], quiet: bool = False) -> None:
        """`quiet` leaves out the lines about single runs."""
        super().__init__()
        self.quiet = quiet
        self.jobs = jobs
        self.todo = [job for job in jobs if not job.finished]
        self.failed: dict[Job, Job] = {}  # each with the job whose log has its output
        self.cancelled: set[Job] = set()  # no longer wanted: these are stopped, or never started
        self.signals: list[int] = []
        self.done = len(jobs) - len(self.todo)
        self.print_detail(f"{len(jobs)} runs: {self.done} finished already, {len(self.todo)} to do")
        bar = tqdm(total=len(jobs), initial=self.done, unit="run", smoothing=0, disable=None, leave=not quiet)
        self.bar = self.enter_context(bar)
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(number, lambda received, _: self.signals.append(received))
            self.callback(signal.signal, number, previous)

    def print(self, text: str) -> None:
        tqdm.write(text)
        sys.stdout.flush()

    def print_detail(self, text: str) -> None:
        if not self.quiet:
            self.print(text)

    def refresh(self, running: int) -> None:
        self.bar.set_postfix_str("stopping" if self.signals else f"{running} running, {len(self.failed)} failed")

    def is_cancelled(self, job: Job) -> bool:
        return self.cancelled.issuperset(job.members)

    def record_end(self, job: Job, how: str) -> None:
        """The job's process is over. In a group, some seeds may have finished and others not."""
        stopped = self.signals or self.is_cancelled(job)
        for member in job.members:
            if stopped and not member.finished:
                self.print_detail(f"stopped {member.folder}")
                continue
            self.done += 1
            self.bar.update()
            if member.finished:
                self.print_detail(f"[{self.done}/{len(self.jobs)}] finished {member.folder}")
            else:
                self.failed[member] = job
                self.print_detail(f"[{self.done}/{len(self.jobs)}] FAILED {member.folder} ({how})")
        if not stopped and not job.finished:
            self.print_detail(indent("\n".join(job.last_lines()), "    "))

    def summarise(self) -> int:
        """Print how many runs have finished, and return the exit status."""
        self.bar.close()
        left = [job for job in self.jobs if not job.finished]
        advice = " Repeat the command to resume the rest." if left else ""
        self.print(f"{len(self.jobs) - len(left)} of {len(self.jobs)} runs have finished.{advice}")
        for job in self.failed:
            self.print(f"failed: {job.log}")
        if self.signals:
            return 128 + self.signals[0]
        return 1 if left else 0
