"""Supervise a job's process, so that it neither outlives the launcher nor runs twice at once."""

import math
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import TextIO

from cleanrl_utils.harness.sharing.redaction import redact_command
from cleanrl_utils.launch.folders import FINISHED
from cleanrl_utils.launch.jobs import Job

if sys.platform != "win32":  # The launcher can list runs there, and says that it cannot start them.
    import fcntl

GRACE = 50  # seconds from SIGTERM to SIGKILL


def open_log(job: Job) -> TextIO:
    """The log, locked, or BlockingIOError. The lock lasts as long as any process has it open."""
    job.folder.mkdir(parents=True, exist_ok=True)
    log = open(job.log, "a", errors="replace")
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        log.close()
        raise
    return log


def is_running(job: Job) -> bool:
    try:
        open_log(job).close()
    except BlockingIOError:
        return True
    return False


def shell(script: str, *arguments: str) -> list[str]:
    """The words that run `script`. It ignores SIGUSR2, Slurm's warning, which would kill it without a checkpoint."""
    return ["sh", "-c", f"trap '' USR2; {script}", "sh", *arguments]


def prepare_command(job: Job, logs: list[TextIO]) -> list[str]:
    """Write the command to the logs of the job's members, and return the words that run it."""
    if job.finished:  # by another launch, since this one began
        return ["true"]
    for log in logs:
        print("$", shlex.join(redact_command(job.words)), file=log, flush=True)
    for log in logs[1:]:
        print(f"The output is in ../{job.folder.name}/{job.log.name}", file=log, flush=True)
    if edited := job.edited_scripts():
        return shell('echo "error: $1 was edited after the launch: launch again"; exit 1', str(edited[0]))
    if len(job.members) > 1:
        return shell('"$@"; exit', *job.words)
    # This shell holds the lock until it has left its mark. SIGTERM ends it, so a stopped run gets none.
    # Our scripts need none: they write result.json, whatever status a wrapper around them returns.
    mark = f'cd "$CLEANRL_RUN_DIR"; [ -e script.py ] || : > {FINISHED}'
    return shell(f'"$@" || exit; {mark}', *job.words)


class Supervisor:
    """Starts the job, or raises BlockingIOError if it is running elsewhere."""

    def __init__(self, job: Job, variables: dict[str, str]) -> None:
        self.job = job
        self.deadline = math.inf
        with ExitStack() as stack:
            logs = [stack.enter_context(open_log(member)) for member in job.members]
            command = prepare_command(job, logs)
            # The watchdog ends its process group once our end of its pipe closes, as it does even if we are killed.
            self.watchdog = subprocess.Popen(shell("read _; kill -TERM 0"), stdin=subprocess.PIPE, process_group=0)
            self.child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=logs[0],
                stderr=logs[0],
                pass_fds=[log.fileno() for log in logs],  # and with them, the locks
                env=os.environ | variables | {"CLEANRL_RUN_DIR": str(job.run_dir.absolute()), "PYTHONUNBUFFERED": "1"},
                process_group=self.watchdog.pid,
            )

    def stop(self, grace: float = GRACE) -> None:
        """Ask the command and all that it started to checkpoint and end."""
        assert self.watchdog.stdin
        self.watchdog.stdin.close()
        self.deadline = min(self.deadline, time.monotonic() + grace)

    def has_ended(self) -> bool:
        """Poll this until it is true: it also kills what is left once the grace period is over."""
        if self.child.poll() is not None:
            self.stop()  # whatever it left behind, which may be writing a checkpoint
        if (self.child.poll() is None or is_running(self.job)) and time.monotonic() < self.deadline:
            return False
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.watchdog.pid, signal.SIGKILL)
        self.watchdog.wait()
        self.child.wait()
        return True
