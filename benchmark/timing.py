"""Measure a whole command."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cleanrl_utils.harness.storage.events import EVENTS, read_file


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


def flag_value(flags: list[str], name: str, default: int) -> int:
    return int(flags[flags.index(name) + 1]) if name in flags else default


def read_clock(folder: Path, output: str) -> list[tuple[int, float]]:
    """(step, time) pairs, which the peers print and our scripts log. Seeds that train together share one clock."""
    for path in [*folder.glob(EVENTS), *folder.glob(f"seed-1/{EVENTS}")]:
        if points := read_file(path).scalars.get("charts/SPS"):
            return list(zip(points.steps, points.wall_times, strict=True))
    lines = [line.split() for line in output.splitlines() if line.startswith("clock ")]
    return [(int(step), float(seconds)) for _, step, seconds in lines]


def steps_per_second(clock: list[tuple[int, float]], warm_up: float) -> float | None:
    timed_part = [(step, at) for step, at in clock if step >= warm_up]
    if len(timed_part) < 2:
        return None
    first_step, start = timed_part[0]
    last_step, end = timed_part[-1]
    return (last_step - first_step) / (end - start)
