"""Ways to run the tools as a user does, and to see what the stand-in command recorded."""

import json
import shlex
import sys
from collections import defaultdict

import psutil
from scripts import ROOT, start, wait_for

STAND_IN = shlex.join([sys.executable, str(ROOT / "tests/support/stand_in.py")])
GATED = f"{STAND_IN} --gate open"
HILL = shlex.join([sys.executable, str(ROOT / "tests/support/hill.py")])


def tool(name, *words, cwd, **options):
    return start("-m", f"cleanrl_utils.{name}", *words, cwd=cwd, **options)


def launch(cwd, *flags, command=STAND_IN, env_ids=("A",), workers=2, **options):
    words = ["--env-ids", *env_ids, "--command", command, "--workers", workers, *flags]
    return tool("benchmark", *words, cwd=cwd, **options)


def starts(cwd, name=None):
    """The record of each start of a run, or what each has under this name."""
    lines = [line for path in sorted(cwd.rglob("starts")) for line in path.read_text().splitlines(keepends=True)]
    records = [json.loads(line) for line in lines if line.endswith("\n")]
    return [record[name] for record in records] if name else records


def started(process, cwd, count=1):
    """The process, once it has started so many runs."""
    wait_for(lambda: len(starts(cwd)) >= count, process)
    return process


def survivors(cwd):
    """The stand-ins that are still running."""
    alive = [process.pid for process in psutil.process_iter(["status"]) if process.info["status"] != "zombie"]
    return set(starts(cwd, "pid")).intersection(alive)


def grouping_stand_in(cwd, bytes_per_seed=1000):
    """The command for a copy of the stand-in that passes for one of our scripts, and so is asked about its seeds."""
    (cwd / "ours.py").write_text((ROOT / "tests/support/stand_in.py").read_text() + "# cleanrl_utils.harness\n")
    return f"{shlex.quote(sys.executable)} ours.py --bytes-per-seed {bytes_per_seed}"


def groups(cwd):
    """The seeds of each process that was started."""
    seeds = defaultdict(list)
    for record in starts(cwd):
        seeds[record["pid"]].append(record["seed"])
    return sorted(map(sorted, seeds.values()))
