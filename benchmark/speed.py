"""Time our scripts beside their peers, in turn and several times. Run nothing else meanwhile.

python -m benchmark.speed                     # every task, over an hour on 2 cores
python -m benchmark.speed --tasks cartpole
"""

import csv
import dataclasses
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import tyro

from benchmark.tasks import PEER_PACKAGES, RIVALS, TASKS
from benchmark.timing import timed
from cleanrl_utils.events import read_scalars

HERE = Path(__file__).resolve().parent


@dataclasses.dataclass
class Args:
    """Time our scripts beside their peers."""

    tasks: tuple[str, ...] = tuple(TASKS)  # which to run
    repeats: int = 3  # the table gives the median
    scale: float = 1.0  # multiplies every task's steps
    pythons: tuple[str, ...] = (sys.executable,)  # interpreters that have this package installed; each gets a row
    peers: tuple[str, ...] = tuple(PEER_PACKAGES)  # whom to compare with
    peer_dir: Path = Path(".venv-peers")  # where the peers' environments are kept
    out: Path = Path("runs/speed.csv")  # every measurement


class Measurement(NamedTuple):
    task: str
    program: str
    python: str
    steps: int
    steps_per_second: float
    seconds: float
    megabytes: float


def peer_python(folder: Path, peer: str) -> str:
    """The interpreter of a peer's own environment, which is made on first use."""
    python = str(folder.absolute() / peer / "bin/python")
    if not (folder / peer / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder / peer], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES[peer]], check=True)
        (folder / peer / "installed").touch()
    return python


def read_clock(folder: Path, output: str) -> list[tuple[int, float]]:
    """(step, time) pairs, which the peers print and our scripts log."""
    if points := read_scalars(folder).get("charts/SPS"):
        return list(zip(points.steps, points.wall_times, strict=True))
    lines = [line.split() for line in output.splitlines() if line.startswith("clock ")]
    return [(int(step), float(seconds)) for _, step, seconds in lines]


def measure(name: str, program: str, python: str, script: Path, flags: list[str], steps: int) -> Measurement:
    command = [python, str(script), *flags, "--total-timesteps", str(steps)]
    with tempfile.TemporaryDirectory() as folder:
        seconds, megabytes, output = timed(command, CLEANRL_RUN_DIR=folder, PYTHONPATH=str(HERE.parent))
        clock = [(step, at) for step, at in read_clock(Path(folder), output) if step >= TASKS[name].warm_up]
    if len(clock) < 2:
        sys.exit(f"{steps} steps leave nothing to time after the warm-up: raise --scale")
    speed = (clock[-1][0] - clock[0][0]) / (clock[-1][1] - clock[0][1])
    version = subprocess.check_output([python, "--version"], text=True).split()[1]
    return Measurement(name, program, version, steps, round(speed, 1), round(seconds, 1), megabytes)


def table(name: str, measurements: list[Measurement]) -> str:
    """Medians, with ratios to the faster rival, as Markdown."""
    task, rows = TASKS[name], {}
    for key in dict.fromkeys((m.program, m.python) for m in measurements):
        own = [m for m in measurements if (m.program, m.python) == key]
        speeds, seconds = [m.steps_per_second for m in own], statistics.median(m.seconds for m in own)
        rows[key] = statistics.median(speeds), min(speeds), max(speeds), seconds, max(m.megabytes for m in own)
    best = max((row[0] for (program, _), row in rows.items() if program in RIVALS), default=None)
    title = f"{task.title}, {measurements[0].steps:,} steps"
    lines = [f"| {title} | Python | Steps/s (range) | Ratio | Whole command | Peak memory | Goals |"]
    lines.append("|---|---|--:|--:|--:|--:|---|")
    for (program, python), (speed, low, high, seconds, megabytes) in rows.items():
        goals, ours = "", task.ours.get(program)
        if ours and ours.goal and (base := rows[ours.versus, python][0] if ours.versus else best):
            met = speed / base >= ours.goal and megabytes < ours.megabytes
            goals = f"{ours.goal}x {ours.versus}".strip() + f", {ours.megabytes:,} MB: {'met' if met else 'missed'}"
        spread, ratio = f"{speed:,.0f} ({low:,.0f} to {high:,.0f})", f"{speed / best:.2f}" if best else ""
        cells = [program, python, spread, ratio, f"{seconds:.1f} s", f"{megabytes:,.0f} MB", goals]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def recorded(*names: str) -> str:
    """The tables of these tasks from benchmark/results/speed.csv."""
    rows = list(csv.reader((HERE / "results/speed.csv").read_text("utf-8").splitlines()))[1:]
    found = [Measurement._make([*row[:3], int(row[3]), *map(float, row[4:])]) for row in rows]
    return "\n\n".join(table(name, [m for m in found if m.task == name]) for name in names)


def main(args: Args) -> None:
    if unknown := (set(args.tasks) - set(TASKS)) | (set(args.peers) - set(PEER_PACKAGES)):
        sys.exit(f"unknown: {', '.join(unknown)}. The tasks are {list(TASKS)}, the peers {list(PEER_PACKAGES)}")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with open(args.out, "w", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Measurement._fields)
        for name in args.tasks:
            task, measurements = TASKS[name], []
            ours = [(k, python, "../cleanrl", v.command) for python in args.pythons for k, v in task.ours.items()]
            peers = [(k, peer_python(args.peer_dir, k), "peers", task.peers[k]) for k in args.peers if k in task.peers]
            for program, python, folder, line in (ours + peers) * args.repeats:
                script, *flags = line.split()
                steps = round(task.steps * args.scale)
                measurements.append(measure(name, program, python, HERE / folder / script, flags, steps))
                writer.writerow(measurements[-1])
                print(*measurements[-1], sep=", ", file=sys.stderr)
            print(table(name, measurements), end="\n\n", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args))
