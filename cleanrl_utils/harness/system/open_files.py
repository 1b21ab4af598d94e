"""How many files this process may have open at once."""

import sys

import psutil

from cleanrl_utils.harness.errors import require

if sys.platform != "win32":  # which has no such limit to ask for
    import resource

SPARE = 64  # for libraries, and for files that are open only for a moment


def files_left() -> int:
    """How many more it can open, if it raises its own limit as far as it may."""
    if sys.platform == "win32":
        return sys.maxsize
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if hard == resource.RLIM_INFINITY else hard - psutil.Process().num_fds() - SPARE


def reserve_files(count: int, fix: str) -> None:
    """Raise the limit so that `count` more can be opened, or refuse."""
    if sys.platform == "win32":
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + SPARE + count
    require(count <= files_left(), f"this needs {needed:,} open files, and `ulimit -n` allows {hard:,}: {fix}")
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
