"""Noticing that a run is asked to stop."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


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
                listening, ringing = socket.socketpair()
                undo.enter_context(ringing).setblocking(False)
                undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(ringing.fileno()))
                threading.Thread(target=exit_on_second_interrupt, args=[listening], daemon=True).start()
        yield


def exit_on_second_interrupt(listening: socket.socket) -> None:
    """In a thread of its own, since Python runs no handler while the main thread waits in compiled code."""
    first = None
    with listening:
        while numbers := listening.recv(1):
            if numbers[0] != signal.SIGINT:
                continue
            if first is None:
                first = time.monotonic()
                with suppress(OSError):
                    os.write(2, b"\nStopping after this iteration. Ctrl-C again stops at once, and saves nothing.\n")
            elif time.monotonic() - first > 0.2:  # A wrapper such as `timeout` may pass on what the terminal sent.
                os._exit(128 + signal.SIGINT)
