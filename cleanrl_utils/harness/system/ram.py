"""How much RAM this process may take."""

import os
from pathlib import Path

import psutil


def cgroup_limits(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """Those of the container or Slurm job that this process is in."""
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        own = Path(line.partition(":/")[2])
        for group in (own, *own.parents):
            files += [root / group / "memory.max", root / "memory" / group / "memory.limit_in_bytes"]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit.isdigit()]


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
