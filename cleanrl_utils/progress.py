"""What a launch shows, and whether the user has asked it to stop."""

import signal
import sys
from contextlib import ExitStack
from textwrap import indent

from tqdm import tqdm

from cleanrl_utils.jobs import Job


class Progress(ExitStack):
    def __init__(self, jobs: list[Job]) -> None:
        super().__init__()
        self.jobs, self.todo = jobs, [job for job in jobs if not job.finished]
        self.failed: list[Job] = []
        self.signals: list[int] = []
        self.done = len(jobs) - len(self.todo)
        self.say(f"{len(jobs)} runs: {self.done} finished already, {len(self.todo)} to do")
        self.bar = self.enter_context(tqdm(total=len(jobs), initial=self.done, unit="run", smoothing=0, disable=None))
        for number in (signal.SIGINT, signal.SIGTERM):
            self.callback(signal.signal, number, signal.signal(number, lambda n, _: self.signals.append(n)))

    def say(self, text: str) -> None:
        tqdm.write(text)
        sys.stdout.flush()

    def show(self, running: int) -> None:
        self.bar.set_postfix_str("stopping" if self.signals else f"{running} running, {len(self.failed)} failed")

    def ended(self, job: Job, how: str) -> None:
        if self.signals and not job.finished:
            self.say(f"stopped {job.folder}")
            return
        self.done += 1
        self.bar.update()
        if job.finished:
            self.say(f"[{self.done}/{len(self.jobs)}] finished {job.folder}")
        else:
            self.failed.append(job)
            lines = indent("\n".join(job.last_lines()), "    ")
            self.say(f"[{self.done}/{len(self.jobs)}] FAILED {job.folder} ({how})\n{lines}")

    def conclude(self) -> int:
        """Sum up, and return the exit status."""
        self.bar.close()
        left = [job for job in self.jobs if not job.finished]
        advice = " Repeat the command to resume the rest." if left else ""
        self.say(f"{len(self.jobs) - len(left)} of {len(self.jobs)} runs have finished.{advice}")
        for job in self.failed:
            self.say(f"failed: {job.log}")
        return 128 + self.signals[0] if self.signals else int(bool(left))
