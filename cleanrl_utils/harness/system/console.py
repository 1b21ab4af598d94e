"""Printing lines, and showing how far a run has come."""

import errno
import os
import sys
import threading
import time

from tqdm import tqdm

READER_GONE = threading.Event()


def say(text: str) -> None:
    """Print a line without breaking a bar. If no one reads any more, as after `| head`, take note and fall silent."""
    try:
        tqdm.write(text)
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        READER_GONE.set()


class Progress:
    """A bar in a terminal, and a line every 10 seconds anywhere else."""

    def __init__(self, step: int, total: int) -> None:
        self.bar = tqdm(total=total, initial=step, unit="step", unit_scale=True, disable=None)
        self.shown_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        self.bar.n = step
        return time.monotonic() - self.shown_at > (10 if self.bar.disable else 0.5)

    def show(self, seconds: float, note: str) -> None:
        self.shown_at = time.monotonic()
        if self.bar.disable:
            say(tqdm.format_meter(self.bar.n, self.bar.total, seconds, 0, unit="step", postfix=note))
        else:
            self.bar.set_postfix_str(note)
