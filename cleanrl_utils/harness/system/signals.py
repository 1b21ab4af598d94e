"""Noticing that a run is asked to stop."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from cleanrl_utils.harness.progress import READER_GONE

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
SIGPIPE = 13  # Windows has no name for it.


class StopRequest(ExitStack):
    """From `listen` until this is closed, a signal is only noted. The run obeys it once its state is whole."""

    signal = 0  # the latest one's number

    def listen(self) -> None:
        in_notebook = "ipykernel" in sys.modules  # whose process must live on

        def note(number: int) -> None:
            if in_notebook and self.signal:
                raise KeyboardInterrupt
            self.signal = number

        self.enter_context(noting_signals(note, may_exit=not in_notebook))

    @property
    def exit_status(self) -> int:
        """0 if there is no request. Output that has lost its reader, as after `| head`, is one too."""
        number = self.signal or (SIGPIPE if READER_GONE.is_set() else 0)
        return 128 + number if number else 0


@contextmanager
def noting_signals(note: Callable[[int], None], may_exit: bool) -> Iterator[None]:
    """Within this, a signal only calls `note`. If the process `may_exit`, a second Ctrl-C ends it at once."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # Python gives signals to no other.
            for number in SIGNALS:
                under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    earlier = signal.signal(number, lambda number, _: note(number))
                    undo.callback(signal.signal, number, earlier or signal.SIG_DFL)
            if may_exit:
                reader, writer = socket.socketpair()
                undo.enter_context(writer).setblocking(False)
                undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
                threading.Thread(target=exit_on_second_interrupt, args=[reader], daemon=True).start()
        yield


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
