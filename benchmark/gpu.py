"""Check that PPO and DQN learn on a GPU, and time one seed and many, on it and off it. It needs no peer.

python -m benchmark.gpu     # it ends within 8 minutes, and names what it had no time for
"""

import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import tyro

from benchmark.timing import read_clock, steps_per_second
from cleanrl_utils.analysis.tables import markdown_table

ROOT = Path(__file__).resolve().parents[1]
MODES = {"GPU": [], "GPU, not deterministic": ["--no-deterministic"], "CPU": ["--no-cuda"]}
MISSING = ("No module named", "cannot load")  # in the message of a script that lacks a package or a system library


class Case(NamedTuple):
    command: str  # a script with flags
    steps: int  # for each seed
    least_steps: int  # which still give two iterations to time
    seeds: int = 1  # how many are "many"
    threshold: float = 0  # the mean evaluation that shows learning. Random play scores 22.


LEARNING = {
    "PPO": Case("ppo.py --num-envs 16 --learning-rate 1e-3", 81_920, 2_048, threshold=100),
    "DQN": Case("dqn.py --num-envs 8 --learning-starts 1000 --learning-rate 1e-3", 64_000, 1_600, threshold=100),
}
TIMED = {
    "envpool": Case("ppo.py --env-backend envpool", 10_240, 1_536, seeds=32),
    "cartpole": Case("ppo.py", 20_480, 1_536, seeds=32),
    "halfcheetah": Case("ppo_continuous_action.py", 6_144, 6_144, seeds=10),
    "sac": Case("sac_continuous_action.py --learning-starts 50 --buffer-size 10000", 400, 300, seeds=10),
    "breakout": Case("ppo_atari_envpool_xla_jax.py --num-steps 32 --num-minibatches 1", 768, 768, seeds=4),
    "starpilot": Case("ppo_procgen.py --num-steps 4 --num-minibatches 1", 768, 768, seeds=2),
}


@dataclasses.dataclass
class Args:
    """Check and time the scripts on a GPU. Without one, only the CPU's column is filled."""

    tasks: tuple[str, ...] = tuple(TIMED)  # which to time
    tiny: bool = False  # use the least budgets, which show that all runs, and not that it learns
    minutes: float = 7.8  # nothing runs after this long


class NoResultError(Exception):
    """Its message goes into the table."""


def has_gpu() -> bool:
    """Asked in another process, so that this one takes none of its memory."""
    question = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.check_output(question, text=True).strip() == "gpu"


def train(case: Case, flags: list[str], folder: str, tiny: bool, deadline: float) -> None:
    script, *own = case.command.split()
    budget = ["--total-timesteps", str(case.least_steps if tiny else case.steps)]
    command = [sys.executable, "-m", f"cleanrl.{Path(script).stem}", *own, *budget, *flags, "--run-dir", folder]
    try:
        ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        raise NoResultError("skipped: out of time") from None
    if missing := [line for line in ended.stderr.splitlines() if any(words in line for words in MISSING)]:
        raise NoResultError(f"skipped: {missing[-1].removeprefix('error: ')}")
    if ended.returncode:
        print(ended.stderr, file=sys.stderr)
        raise NoResultError(f"FAILED with exit status {ended.returncode}")


def learning_cell(case: Case, flags: list[str], tiny: bool, deadline: float) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            train(case, [*flags, "--eval-frequency", "0"], folder, tiny, deadline)
        except NoResultError as error:
            return str(error)
        score = statistics.mean(json.loads(Path(folder, "result.json").read_bytes())["eval_returns"])
    verdict = "not judged" if tiny else "it learns" if score > case.threshold else f"FAILED to pass {case.threshold}"
    return f"{score:.1f}: {verdict}"


def speed_cell(case: Case, seeds: int, flags: list[str], tiny: bool, deadline: float) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            train(case, [*flags, "--num-seeds", str(seeds), "--eval-episodes", "0"], folder, tiny, deadline)
        except NoResultError as error:
            return str(error)
        _, *compiled = read_clock(Path(folder), "")
    return f"{seeds * (steps_per_second(compiled, 0) or 0):,.0f}"


def main(args: Args) -> int:
    if unknown := set(args.tasks) - set(TIMED):
        sys.exit(f"unknown: {', '.join(unknown)}. The tasks are {list(TIMED)}")
    deadline = time.monotonic() + 60 * args.minutes
    modes = MODES if has_gpu() else {"CPU": MODES["CPU"]}
    first_mode = next(iter(modes))
    if "GPU" not in modes:
        print("skipped: all on a GPU, since JAX finds none\n")
    scores = [[name, learning_cell(case, modes[first_mode], args.tiny, deadline)] for name, case in LEARNING.items()]
    print(markdown_table([f"CartPole-v1 on the {first_mode}", "Evaluation"], scores), end="\n\n", flush=True)

    rows = [(name, seeds) for name in args.tasks for seeds in (1, TIMED[name].seeds)]
    columns = []
    for mode, flags in modes.items():  # The most telling column comes first, in case time runs out.
        columns.append([speed_cell(TIMED[name], seeds, flags, args.tiny, deadline) for name, seeds in rows])
        print(f"{mode}: {columns[-1]}", file=sys.stderr)
    speeds = [[name, str(seeds), *cells] for (name, seeds), *cells in zip(rows, *columns, strict=True)]
    print(markdown_table(["Steps/s, summed over seeds", "Seeds", *modes], speeds))
    return int(any("FAILED" in cell for row in scores + speeds for cell in row))


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Args)))
