"""What this process may take of the machine: cores, RAM, open files, and a display."""

import ctypes.util
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from cleanrl_utils.harness.system.errors import require

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
THREADS = "PJRT_NPROC"  # XLA's variable for the size of its pools, by which the launcher shares out a quota too


def cgroup_limits(tree: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each container or Slurm job around this process that sets them.

    Version 1 of cgroups has a `tree` for each resource, and version 2 has none. They spell no limit as -1 and max.
    """
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        own = Path(line.partition(":/")[2])
        for group in (own, *own.parents):
            with suppress(OSError):
                words = " ".join((CGROUPS / tree / group / name).read_text() for name in names).split()
                if all(map(str.isdigit, words)):
                    yield list(map(int, words))


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def count_cores() -> int:
    """How many it may keep busy. A container with a quota sees all of the host's, and is paused if it uses more."""
    quotas = *cgroup_limits("", "cpu.max"), *cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    cores = len(usable_cores())
    return min(cores, int(os.getenv(THREADS) or cores), *(math.ceil(quota / period) for quota, period in quotas))


def slurm_limit() -> int:
    """Slurm may kill a job that passes it, with no cgroup. 0 is none."""
    per_core = int(os.getenv("SLURM_MEM_PER_CPU", 0))
    return 2**20 * (int(os.getenv("SLURM_MEM_PER_NODE", 0)) or per_core * int(os.getenv("SLURM_CPUS_ON_NODE", 1)))


def ram_left() -> tuple[int, str]:
    """The bytes that it may still take, and what sets that limit."""
    process = psutil.Process()
    used = process.memory_info()
    limits = [(psutil.virtual_memory().total - used.rss, "this machine")]
    jobs = *cgroup_limits("", "memory.max"), *cgroup_limits("memory", "memory.limit_in_bytes"), [slurm_limit()]
    limits += [(limit - used.rss, "this container or job") for (limit,) in jobs if limit]
    if hasattr(psutil, "RLIMIT_AS"):
        for kind, size, name in [(psutil.RLIMIT_AS, used.vms, "-v"), (psutil.RLIMIT_DATA, used.data, "-d")]:
            limit, _ = process.rlimit(kind)
            if limit != psutil.RLIM_INFINITY:
                limits.append((limit - size, f"this process, by ulimit {name}"))
    return min(limits)


def check_room(what: str, needed: float, room: tuple[int, str], fix: str) -> None:
    """`room` is a number of bytes, and the place that has them."""
    size, place = room
    require(needed <= size, f"{what} {needed / 1e9:,.1f} GB on {place}, which has {size / 1e9:,.1f} GB: {fix}")


def allow_open_files() -> None:
    """As many as the system does, since each seed keeps some open."""
    with suppress(ImportError, ValueError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def draw_without_display() -> bool:
    """Tell pygame and MuJoCo to, before they are imported. Returns whether MuJoCo has what it needs for that."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and ctypes.util.find_library("EGL"):
        os.environ.setdefault("MUJOCO_GL", "egl")
        return True
    return sys.platform != "linux"
