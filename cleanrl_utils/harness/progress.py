"""Showing how far a run has come: a bar in a terminal, and a line every 10 seconds anywhere else."""

import errno
import os
import sys
import threading
import time

from tqdm import tqdm

READER_GONE = threading.Event()


class ProgressBar:
    def __init__(self, step: int, total: int) -> None:
        self.bar = tqdm(total=total, initial=step, unit="step", unit_scale=True, disable=None)
        self.shown_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self.shown_at > (10 if self.bar.disable else 0.5)

    def show(self, step: int, seconds: float, note: str) -> None:
        self.shown_at = time.monotonic()
        if self.bar.disable:
            say(tqdm.format_meter(step, self.bar.total, seconds, 0, unit="step", postfix=note))
        else:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(step - self.bar.n)

    def close(self, step: int) -> None:
        self.bar.update(step - self.bar.n)
        self.bar.close()


def say(text: str) -> None:
    """Print a line without breaking the bar. If no one reads any more, as after `| head`, take note and fall silent."""
    try:
        tqdm.write(text)
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        READER_GONE.set()
