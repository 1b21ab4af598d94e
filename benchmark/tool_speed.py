"""Time the plotter, and the launcher with and without groups of seeds. Run nothing else meanwhile.

python -m benchmark.tool_speed     # about 10 minutes on 2 cores
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from benchmark.timing import timed

ROOT = Path(__file__).resolve().parents[1]


def report(what: str, seconds: float, megabytes: float) -> None:
    print(f"| {what} | {seconds:.1f} s | {megabytes:,.0f} MB |", flush=True)


def tool(name: str, *words: object) -> tuple[float, float]:
    seconds, megabytes, _ = timed([sys.executable, "-m", f"cleanrl_utils.{name}", *map(str, words)])
    return seconds, megabytes


def launch(folder: Path, workers: int, *flags: str) -> tuple[float, float]:
    """Ten seeds of PPO on CartPole, and on whatever the flags add."""
    ppo = shlex.join([sys.executable, str(ROOT / "cleanrl/ppo.py")])
    words = ["--env-ids", "CartPole-v1", "--num-seeds", 10, "--workers", workers, "--command", ppo, *flags]
    return tool("benchmark", *words, "--runs-dir", folder)


def idea(folder: Path) -> tuple[float, float]:
    """The 40 runs of the guide "Test an idea", from their start to the figures."""
    folder.mkdir()
    edited = folder / "ppo_no_bootstrap.py"
    patch = ["patch", "--quiet", "--output", edited, ROOT / "cleanrl/ppo.py", ROOT / "benchmark/no_bootstrap.patch"]
    subprocess.run(list(map(str, patch)), check=True)
    command = shlex.join([sys.executable, str(edited)])
    launch_seconds, launch_megabytes = launch(folder, 2, "--env-ids", "Acrobot-v1", "--command", command)
    plot_seconds, plot_megabytes = tool("plot", folder, "--out", folder / "out")
    return launch_seconds + plot_seconds, max(launch_megabytes, plot_megabytes)


def plot(folder: Path, count: int) -> tuple[float, float]:
    """On `count` runs of 10,000 points, in 3 environments and 2 experiments."""
    with open(folder / "events", "wb") as file:
        writer = RecordWriter(file)
        for step, value in enumerate(np.random.default_rng(0).normal(size=10_000).cumsum()):
            summary = {"value": [{"tag": "charts/episodic_return", "simple_value": value}]}
            writer.write(Event(wall_time=1e9 + step, step=50 * step, summary=summary).SerializeToString())
    for i in range(count):
        run = folder / f"runs{count}/Env{i % 3}__idea{i % 2}__{i}__0"
        run.mkdir(parents=True)
        shutil.copy(folder / "events", run / "events.out.tfevents.0")
    return tool("plot", folder / f"runs{count}", "--out", folder / "out")


def main(folder: Path) -> None:
    print("| Command | Time | Largest process |\n|---|--:|--:|")
    report("plot, 30 runs of 10,000 points", *plot(folder, 30))
    report("plot, 300 such runs", *plot(folder, 300))
    report("launch 10 CartPole seeds on 2 workers", *launch(folder / "grouped", 2))
    report("the same, one seed a process", *launch(folder / "single", 2, "--seeds-per-process", "1"))
    report("the 40 runs of Test an idea, start to figure", *idea(folder / "idea"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
