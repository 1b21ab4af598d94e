"""Measure a whole command."""

import os
import shlex
import subprocess
import sys
import tempfile
import time


def timed(command: list[str], **variables: str) -> tuple[float, float, str]:
    """Its seconds, the peak megabytes of its largest process, and its output."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.monotonic()
        child = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.monotonic() - start
        log.seek(0)
        output = log.read()
    if child.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{output}")
    return seconds, usage.ru_maxrss * 1024 // 1e6, output
