"""What this process may take of the machine: RAM, open files, and a display."""

import ctypes.util
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from cleanrl_utils.harness.system.errors import require


def cgroup_limits(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """Those of the container or Slurm job that this process is in."""
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        own = Path(line.partition(":/")[2])
        for group in (own, *own.parents):
            files += [root / group / "memory.max", root / "memory" / group / "memory.limit_in_bytes"]
    return [int(file.read_text()) for file in files if file.exists() and "max" not in file.read_text()]


def slurm_limit() -> int:
    """Slurm may kill a job that passes it, with no cgroup. 0 is none."""
    per_core = int(os.getenv("SLURM_MEM_PER_CPU", 0))
    return 2**20 * (int(os.getenv("SLURM_MEM_PER_NODE", 0)) or per_core * int(os.getenv("SLURM_CPUS_ON_NODE", 1)))


def ram_left() -> tuple[int, str]:
    """The bytes that it may still take, and what sets that limit."""
    process = psutil.Process()
    used = process.memory_info()
    limits = [(psutil.virtual_memory().total - used.rss, "this machine")]
    limits += [(limit - used.rss, "this container or job") for limit in (*cgroup_limits(), slurm_limit()) if limit]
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
    if sys.platform == "linux" and ctypes.util.find_library("EGL"):
        os.environ.setdefault("MUJOCO_GL", "egl")
        return True
    return sys.platform != "linux"
