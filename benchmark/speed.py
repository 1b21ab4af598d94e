"""Time our scripts beside their peers, in turn and several times. Run nothing else meanwhile.

python -m benchmark.speed                     # every task, about half an hour on 2 cores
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
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark.timing import timed

HERE = Path(__file__).resolve().parent
SIMULATORS = ["ale-py", "opencv-python-headless", "gymnasium[mujoco]"]
PEER_PACKAGES = {
    "sb3": ["stable-baselines3==2.9.*", "torch==2.13.0", *SIMULATORS],
    "sbx": ["sbx-rl==0.28.*", "torch==2.13.0", *SIMULATORS],
    "rejax": ["rejax==0.1.3", "gymnax<1"],
}


class Task(NamedTuple):
    steps: int
    warm_up: int  # the steps that do not count towards steps/s
    ours: dict[str, tuple[str, float]]  # name -> script with flags, and the least ratio to the faster peer we aim at
    peers: dict[str, str]  # name in PEER_PACKAGES -> script in peers/ with arguments
    megabytes: int  # the most memory that we aim at


TASKS = {
    "cartpole": Task(
        steps=500_000,
        warm_up=50_000,
        ours={"ppo.py": ("ppo.py", 10), "ppo.py, Python environment": ("ppo.py --env-backend gymnasium", 3)},
        peers={
            "sb3": "stable_baselines.py stable_baselines3 cartpole --threads 1",  # faster than 2, on so small a network
            "sbx": "stable_baselines.py sbx cartpole",
            "rejax": "rejax_ppo.py",
        },
        megabytes=1000,
    ),
    "breakout": Task(
        steps=10_240,
        warm_up=2_048,
        ours={"ppo_atari_envpool_xla_jax.py": ("ppo_atari_envpool_xla_jax.py --eval-episodes 0", 1.5)},
        peers={"sb3": "stable_baselines.py stable_baselines3 breakout", "sbx": "stable_baselines.py sbx breakout"},
        megabytes=2000,
    ),
}
RIVALS = ("sb3", "sbx")  # Rejax is shown but sets no ratio: it plays a JAX rewrite of the environment.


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
    if any(folder.glob("events.out.tfevents.*")):
        events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
        return [(event.step, event.wall_time) for event in events.Scalars("charts/SPS")]
    lines = [line.split() for line in output.splitlines() if line.startswith("clock ")]
    return [(int(step), float(seconds)) for _, step, seconds in lines]


def measure(name: str, program: str, python: str, script: Path, flags: list[str], steps: int) -> Measurement:
    command = [python, str(script), *flags, "--total-timesteps", str(steps)]
    with tempfile.TemporaryDirectory() as folder:
        seconds, megabytes, output = timed(command, CLEANRL_RUN_DIR=folder)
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
    best = max((row for (program, _), row in rows.items() if program in RIVALS), default=None)
    lines = [f"| {name} | Python | Steps/s (range) | Ratio | Whole command | Share | Peak memory | Goals |"]
    lines.append("|---|---|--:|--:|--:|--:|--:|---|")
    for (program, python), (speed, low, high, seconds, megabytes) in rows.items():
        ratio, share, goals = (f"{speed / best[0]:.2f}", f"{seconds / best[3]:.2f}", "") if best else ("", "", "")
        if best and program in task.ours:
            met = speed / best[0] >= task.ours[program][1] and megabytes < task.megabytes
            goals = f"{task.ours[program][1]}x, {task.megabytes:,} MB: {'met' if met else 'missed'}"
        spread = f"{speed:,.0f} ({low:,.0f} to {high:,.0f})"
        cells = [program, python, spread, ratio, f"{seconds:.1f} s", share, f"{megabytes:,.0f} MB", goals]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main(args: Args) -> None:
    if unknown := (set(args.tasks) - set(TASKS)) | (set(args.peers) - set(PEER_PACKAGES)):
        sys.exit(f"unknown: {', '.join(unknown)}. The tasks are {list(TASKS)}, the peers {list(PEER_PACKAGES)}")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with open(args.out, "w", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Measurement._fields)
        for name in args.tasks:
            task, measurements = TASKS[name], []
            ours = [(k, python, "../cleanrl", line) for python in args.pythons for k, (line, _) in task.ours.items()]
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
