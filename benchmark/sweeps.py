"""Time small runs, sweeps and the tuner in turn with release 0.3.0 and with Rejax. Run nothing else meanwhile.

git worktree add ../release 5e21b46
python -m benchmark.sweeps --release ../release     # about half an hour on 2 cores
"""

import csv
import dataclasses
import re
import shlex
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import tyro

from benchmark.speed import peer_python
from benchmark.timing import flag_value, read_clock, steps_per_second, timed
from cleanrl_utils.analysis.tables import markdown_table

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmark/results/sweeps.csv"
MEGABYTES = 1500  # the most that a process may take

PPO = "{python} {root}/cleanrl/ppo.py"
DQN = "{python} {root}/cleanrl/dqn.py"
ALONE = "--eval-episodes 0"  # Rejax has no evaluations.
GYMNAX = "--env-id gymnax/CartPole-v1"
REJAX = "{rejax} {root}/benchmark/peers/rejax_cartpole.py ppo"
TOOL = "--env-ids CartPole-v1 --workers 2 --no-auto-tag"
RATES = "learning-rate=1e-4,2e-4,3e-4,5e-4,1e-3,2e-3,3e-3,5e-3"
SPACE = "learning-rate=log:1e-5:1e-2 ent-coef=log:1e-4:0.3 gamma=uniform:0.8:1"


class Work(NamedTuple):
    commands: list[str]
    warm_up: int | None = None  # With any, the result is the steps per second after these. Otherwise, the seconds.


WORK = {
    "ppo": Work([f"{PPO} {ALONE}"], 50_000),
    "ppo_seeds": Work([f"{PPO} {ALONE} --num-seeds 10 --total-timesteps 100000"], 20_000),
    "rejax": Work([f"{REJAX} --total-timesteps 500000"], 50_000),
    "rejax_seeds": Work([f"{REJAX} --num-seeds 10 --total-timesteps 100000"], 20_000),
    "dqn": Work([f"{DQN} {ALONE} --total-timesteps 100000"], 20_000),
    "ppo_gymnax": Work([f"{PPO} {ALONE} {GYMNAX}"], 50_000),
    "dqn_gymnax": Work([f"{DQN} {ALONE} {GYMNAX} --total-timesteps 150000"], 20_000),
    "launch": Work(
        [
            f"{{python}} -m cleanrl_utils.benchmark {TOOL} --command '{PPO} --total-timesteps 100000'"
            f" --num-seeds 5 --sweep {RATES}"
        ]
    ),
    "forty_seeds": Work([f"{PPO} --num-seeds 40 --total-timesteps 100000"]),
    "tuner": Work(
        [
            f"{{python}} -m cleanrl_utils.tuner {TOOL} --command '{PPO} --total-timesteps 30000'"
            f" --num-trials 24 --start-seed {{first_seed}} --search {SPACE} --out tuning"
        ]
    ),
    "readme": Work([f"{PPO} --num-seeds 10 --run-dir ten", "{python} -m cleanrl_utils.plot ten --out results"]),
    "halfcheetah": Work(
        ["{python} {root}/cleanrl/ppo_continuous_action.py --total-timesteps 40960 --eval-episodes 0"], 8_192
    ),
    "start": Work([f"{PPO} --total-timesteps 512"]),
}


class Row(NamedTuple):
    title: str
    work: str
    goal: float  # the least ratio of speeds that we aim at
    other_work: str = ""  # to compare it with, if not the release's


ROWS = [
    Row("ppo.py", "ppo", 3.5),
    Row("ppo.py, beside Rejax", "ppo", 1.25, "rejax"),
    Row("ppo.py, 10 seeds", "ppo_seeds", 2.5),
    Row("the same, beside Rejax's 10", "ppo_seeds", 1.5, "rejax_seeds"),
    Row("dqn.py", "dqn", 2.5),
    Row("ppo.py on gymnax's CartPole", "ppo_gymnax", 1.2),
    Row("dqn.py on gymnax's CartPole", "dqn_gymnax", 1.2),
    Row("ppo_continuous_action.py on HalfCheetah", "halfcheetah", 1.1),
    Row("a launch of 8 learning rates and 5 seeds, of 100,000 steps each", "launch", 3),
    Row("the same, beside one run of 40 seeds", "launch", 0.8, "forty_seeds"),
    Row("the tuner, 24 trials of 3 seeds and 30,000 steps, over 3 flags", "tuner", 3),
    Row("ten seeds of ppo.py and their plot", "readme", 1.8),
    Row("a repeated run of one iteration", "start", 1.3),
]


class Measurement(NamedTuple):
    work: str
    checkout: str  # "ours" or "release"
    turn: int
    result: float
    megabytes: float
    winner: str  # of a search, the tuned flags' score on fresh seeds


@dataclasses.dataclass
class Args:
    release: Path  # a checkout of it
    work: tuple[str, ...] = tuple(WORK)  # which to time
    repeats: int = 5  # The table gives the median. Each turn of the tuner has other seeds.
    peer_dir: Path = Path(".venv-peers")  # where Rejax's environment is kept
    out: Path = Path("runs/sweeps.csv")  # every measurement


def measure(name: str, checkout: str, turn: int, root: Path, rejax: str, caches: str) -> Measurement:
    work = WORK[name]
    fields = {"python": sys.executable, "root": root, "rejax": rejax, "first_seed": 1 + 20 * turn}
    commands = [[word.format(**fields) for word in shlex.split(command)] for command in work.commands]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        variables = {"PYTHONPATH": str(root), "XDG_CACHE_HOME": f"{caches}/{checkout}"}
        seconds, megabytes, outputs = zip(
            *(timed(x, **variables, CLEANRL_RUN_DIR="run") for x in commands), strict=True
        )
        result = sum(seconds)
        if work.warm_up:
            speed = steps_per_second(read_clock(Path("run"), outputs[0]), work.warm_up) or 0
            result = speed * flag_value(commands[0], "--num-seeds", 1)
    winner = re.search(r"CartPole-v1, tuned: (\S+)", outputs[0])
    return Measurement(name, checkout, turn, round(float(result), 2), max(megabytes), winner[1] if winner else "")


def table(measurements: Iterable[Measurement], goals: bool = True) -> str:
    found = defaultdict(list)
    for m in measurements:
        found[m.work, m.checkout].append(m)
    rows = []
    for row in ROWS:
        sides = found[row.work, "ours"], found[row.other_work, "ours"] if row.other_work else found[row.work, "release"]
        if not all(sides):
            continue
        ours, theirs = (statistics.median(m.result for m in side) for side in sides)
        is_rate = WORK[row.work].warm_up
        ratio = ours / theirs if is_rate else theirs / ours
        shown = [f"{x:,.0f} steps/s" if is_rate else f"{x:.1f} s" for x in (ours, theirs)]
        megabytes = max(m.megabytes for m in sides[0])
        verdict = f"{row.goal}: {'met' if ratio >= row.goal and megabytes < MEGABYTES else 'missed'}"
        rows.append([row.title, *shown, f"{ratio:.2f}", f"{megabytes:,.0f} MB", *[verdict] * goals])
    return markdown_table(["Work", "Ours", "The other", "Ratio of speeds", "Largest process", *["Goal"] * goals], rows)


def recorded() -> str:
    with open(RESULTS, encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    types = Measurement.__annotations__
    return table((Measurement(**{field: types[field](text) for field, text in row.items()}) for row in rows), False)


def main(args: Args) -> None:
    roots = {"ours": ROOT, "release": args.release.resolve()}
    rejax = peer_python(args.peer_dir, "rejax") if any("rejax" in name for name in args.work) else ""
    others = {row.other_work for row in ROWS}
    sides = [(name, checkout) for name in args.work for checkout in roots if checkout == "ours" or name not in others]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    measurements = []
    with open(args.out, "w", buffering=1) as file, tempfile.TemporaryDirectory() as caches:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Measurement._fields)
        for turn in range(args.repeats):
            for name, checkout in sides:
                measurements.append(measure(name, checkout, turn, roots[checkout], rejax, caches))
                writer.writerow(measurements[-1])
    print(table(measurements))


if __name__ == "__main__":
    main(tyro.cli(Args))
