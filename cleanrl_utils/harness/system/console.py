"""Printing lines, and showing how far a run has come."""

import errno
import os
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

READER_GONE = threading.Event()


def say(text: str, end: str = "\n") -> None:
    """Print a line without breaking a bar. If no one reads any more, as after `| head`, take note and fall silent."""
    try:
        tqdm.write(text, end=end)
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        READER_GONE.set()


@contextmanager
def while_read() -> Iterator[None]:
    """Within this, a `print` that no one reads, as in `--help | head`, ends the program without a word."""
    try:
        yield
    except BrokenPipeError:
        output = select.poll()
        output.register(sys.stdout, select.POLLERR)
        if not output.poll(0):  # It is another pipe, such as a simulator's.
            raise
        sys.exit(141)  # as by SIGPIPE
    finally:
        say("", end="")  # What is still in the buffer would fail as Python ends.


class Progress:
    """A bar in a terminal, and a line every 10 seconds anywhere else. The time left goes by this start's speed."""

    def __init__(self, step: int, total: int) -> None:
        self.bar = tqdm(total=total, initial=step, unit="step", unit_scale=True, disable=None)
        self.first_step = step
        self.began = self.shown_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        self.bar.n = step
        return time.monotonic() - self.shown_at > (10 if self.bar.disable else 0.5)

    def show(self, note: str) -> None:
        self.shown_at = time.monotonic()
        if self.bar.disable:
            so_far = self.bar.n, self.bar.total, self.shown_at - self.began
            say(tqdm.format_meter(*so_far, ncols=0, unit="step", postfix=note, initial=self.first_step))
        else:
            self.bar.set_postfix_str(note)
