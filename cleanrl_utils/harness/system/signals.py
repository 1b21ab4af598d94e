"""Noticing that a run is asked to stop."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from cleanrl_utils.harness.system.console import READER_GONE

SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
SIGPIPE = 13  # Windows has no name for it.


class StopRequest(ExitStack):
    """From `listen` until this is closed, a signal is only noted. The run obeys it once its state is whole."""

    number = 0  # of the latest signal

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # Python gives signals to no other.
            return
        for number in SIGNALS:
            under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self.callback(signal.signal, number, signal.signal(number, self.note) or signal.SIG_DFL)
        if "ipykernel" not in sys.modules:  # A notebook's process must live on.
            reader, writer = socket.socketpair()
            self.enter_context(writer).setblocking(False)
            self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            threading.Thread(target=exit_on_second_interrupt, args=[reader], daemon=True).start()

    def note(self, number: int, _: Any) -> None:
        if self.number and "ipykernel" in sys.modules:
            raise KeyboardInterrupt
        self.number = number

    @property
    def exit_status(self) -> int:
        """0 if there is no request. Output that has lost its reader, as after `| head`, is one too."""
        return 128 + (self.number or SIGPIPE) if self.number or READER_GONE.is_set() else 0


def exit_on_second_interrupt(reader: socket.socket) -> None:
    """In a thread of its own, since Python runs no handler while the main thread waits in compiled code."""
    first = None
    with reader:
        while numbers := reader.recv(1):
            if numbers[0] != signal.SIGINT:
                continue
            if first is None:
                first = time.monotonic()
                with suppress(OSError):
                    os.write(2, b"\nStopping after this iteration. Ctrl-C again stops at once, and saves nothing.\n")
            elif time.monotonic() - first > 0.2:  # A wrapper such as `timeout` may pass on what the terminal sent.
                os._exit(128 + signal.SIGINT)
