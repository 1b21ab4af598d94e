"""Time the whole of a command that trains for one iteration, when it has been run before.

python -m benchmark.start_up --before ../release     # about 2 minutes
"""

import statistics
import sys
import tempfile
from pathlib import Path

import tyro

from benchmark.timing import timed

FLAGS = ["--env-id", "gymnax/CartPole-v1", "--total-timesteps", "512"]
GOAL = 1.05  # the most that it may take of the other checkout's time


def seconds(checkout: Path, cache: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(checkout / "cleanrl/ppo.py"), *FLAGS]
        taken, _, _ = timed(command, CLEANRL_RUN_DIR=folder, PYTHONPATH=str(checkout), XDG_CACHE_HOME=cache)
    return taken


def main(before: Path, repeats: int = 5) -> None:
    """Time this checkout in turn with the checkout `before`."""
    ours = Path(__file__).resolve().parents[1]
    with tempfile.TemporaryDirectory() as cache:
        print(f"the first run: {seconds(ours, cache):.1f} s")
        turns = [(seconds(ours, cache), seconds(before.absolute(), cache)) for _ in range(repeats)]
    now, earlier = map(statistics.median, zip(*turns, strict=True))
    print("each turn:", ", ".join(f"{a:.1f} s and {b:.1f} s" for a, b in turns))
    print(f"repeated: {now:.1f} s, before: {earlier:.1f} s, ratio: {now / earlier:.2f}, goal: at most {GOAL}")


if __name__ == "__main__":
    tyro.cli(main)
