"""Time the launcher with 1, 2 and 9 workers, and the plotter on 30 and 300 runs. Run nothing else meanwhile.

python -m benchmark.tool_speed     # about 10 minutes on 2 cores
"""

import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from benchmark.timing import timed

PPO = shlex.join([sys.executable, str(Path(__file__).resolve().parents[1] / "cleanrl/ppo.py")])


def report(what: str, seconds: float, megabytes: float, goal: str = "", met: bool = True) -> None:
    verdict = f"{goal}: {'met' if met else 'missed'}" if goal else ""
    print(f"| {what} | {seconds:.1f} s | {megabytes:,.0f} MB | {verdict} |", flush=True)


def launch(folder: Path, workers: int) -> tuple[float, float]:
    flags = ["--env-ids", "CartPole-v1", "--num-seeds", "10", "--workers", str(workers), "--command", PPO]
    return timed([sys.executable, "-m", "cleanrl_utils.benchmark", *flags, "--runs-dir", f"{folder}/{workers}"])[:2]


def plot(folder: Path, count: int) -> tuple[float, float]:
    """On `count` runs of 10,000 points, in 3 environments and 2 experiments."""
    with open(folder / "events", "wb") as file:
        for step, value in enumerate(np.random.default_rng(0).normal(size=10_000).cumsum()):
            summary = {"value": [{"tag": "charts/episodic_return", "simple_value": value}]}
            RecordWriter(file).write(Event(wall_time=1e9 + step, step=50 * step, summary=summary).SerializeToString())
    for i in range(count):
        run = folder / f"runs{count}/Env{i % 3}__idea{i % 2}__{i}__0"
        run.mkdir(parents=True)
        shutil.copy(folder / "events", run / "events.out.tfevents.0")
    return timed([sys.executable, "-m", "cleanrl_utils.plot", f"{folder}/runs{count}", "--out", f"{folder}/out"])[:2]


def main(folder: Path) -> None:
    print("| Command | Time | Largest process | Goal |\n|---|--:|--:|---|")
    few, many = plot(folder, 30), plot(folder, 300)
    report("plot, 30 runs", *few, "15 s", few[0] < 15)
    report("plot, 300 runs", *many, "10 times that, 1,000 MB", many[0] <= 10 * few[0] and many[1] < 1000)
    one, two, nine = (launch(folder, workers) for workers in (1, 2, 9))
    report("launch, 1 worker", *one)
    report("launch, 2 workers", *two, f"{one[0] / two[0]:.2f} times as fast as 1; at least 1.6", one[0] >= 1.6 * two[0])
    report("launch, 9 workers", *nine, f"{nine[0] / two[0]:.2f} of the time of 2; at most 1.2", nine[0] <= 1.2 * two[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
