"""How many bytes of memory one process of a launch may plan on, on this machine or on Slurm."""

import math
import re
import shutil
import subprocess
from typing import Any

import psutil

from cleanrl_utils.harness.allowance import cgroup_limits
from cleanrl_utils.harness.errors import UserError

USABLE = 0.75  # A script's figure is an estimate, and JAX takes just this share of a GPU.
UNITS = {"K": 2**10, "": 2**20, "M": 2**20, "G": 2**30, "T": 2**40}  # Slurm's
MEGABYTES_PER_CORE = 2048  # where Slurm names no limit


def output_of(*words: str) -> str:
    """What a program prints, or nothing if it is missing or fails."""
    if not shutil.which(words[0]):
        return ""
    answer = subprocess.run(words, capture_output=True, text=True)
    return "" if answer.returncode else answer.stdout.strip()


def local_memory(workers: int, gpus: list[str]) -> float:
    shares = [limit / workers for limit in (psutil.virtual_memory().available, *cgroup_limits())]
    if gpus:
        query = ["--query-gpu=memory.free", "--format=csv,noheader,nounits", f"--id={','.join(gpus)}"]
        workers_per_gpu = math.ceil(workers / len(gpus))
        free = output_of("nvidia-smi", *query).split()
        shares += [int(megabytes) * UNITS["M"] / workers_per_gpu for megabytes in free if megabytes.isdigit()]
    return USABLE * min(shares)


def slurm_bytes(size: str) -> int:
    if not (match := re.fullmatch(r"(\d+)([KMGT]?)B?", size.upper())):
        raise UserError(f"--slurm-mem takes a whole number and a unit, such as 8G or 500M, and not {size}")
    return int(match[1]) * UNITS[match[2]]


def slurm_default_bytes(partition: str | None, cores: int) -> int:
    partitions = output_of("scontrol", "--oneliner", "show", "partition").splitlines()
    mark = f"PartitionName={partition}" if partition else "Default=YES"
    settings = [line for line in partitions if mark in line.split()] + [output_of("scontrol", "show", "config")]
    match = re.search(r"DefMemPer(CPU|Node) *= *([1-9]\d*)", "\n".join(settings))
    if not match:
        return cores * MEGABYTES_PER_CORE * UNITS["M"]
    return int(match[2]) * UNITS["M"] * (cores if match[1] == "CPU" else 1)


def slurm_memory(options: dict[str, Any]) -> float:
    asked = slurm_bytes(options.get("mem", "0"))
    return USABLE * (asked or slurm_default_bytes(options.get("partition"), options.get("cpus_per_task", 1)))
