"""Draw learning curves and compare experiments, with 95% intervals over seeds.

python -m cleanrl_utils.plot runs --out results --baseline ppo
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from cleanrl_utils import cli, runs
from cleanrl_utils.cli import UserError
from cleanrl_utils.experiments import Experiment, group, pick
from cleanrl_utils.figures import Line, draw
from cleanrl_utils.folders import file_name
from cleanrl_utils.report import Report
from cleanrl_utils.scales import MEANINGS
from cleanrl_utils.stats import curve, profile


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = cli.new_parser("plot", __doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="FOLDER", help="searched for runs, at any depth")
    add("--out", type=Path, required=True, metavar="DIR", help="where the figures and tables go")
    add("--tag", default="charts/episodic_return", help="the curve to compare (charts/episodic_return)")
    add("--last", type=cli.at_least(1), metavar="N", help="points in a score (100 of training episodes, else 1)")
    add(
        "--baseline", metavar="NAME", help="an experiment's label, a part of it, or its script (the one with most runs)"
    )
    add("--normalise", "--normalize", choices=MEANINGS, default="range", help="how to pool environments (range)")
    add("--unfinished", action="store_true", help="include unfinished runs, as far as they have come")
    return parser.parse_args(cli.respell(argv))


def read_runs(roots: list[Path], tag: str, notes: list[str]) -> list[runs.Run]:
    folders = runs.find(roots)
    workers = max(1, min(len(folders), os.cpu_count() or 1, 8))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        found = list(pool.map(partial(runs.read, tag=tag), folders))
    notes += [f"Left out {folder}: {why}" for folder, why in zip(folders, found, strict=True) if isinstance(why, str)]
    return [run for run in found if isinstance(run, runs.Run)]


def draw_curves(report: Report, out: Path) -> None:
    y_label, taken = report.tag.split("/", 1)[-1].replace("_", " "), set()
    for env_id in report.env_ids:
        name = file_name(env_id)
        while name.lower() in taken:
            name += "_"
        taken.add(name.lower())
        longest = max(run.log.seconds[-1] for e in report.experiments for run in e.runs.get(env_id, []))
        unit, length = ("hours", 3600) if longest > 10_800 else ("minutes", 60) if longest > 180 else ("seconds", 1)
        by_steps, by_time = [], []
        for number, experiment in enumerate(report.experiments):
            if logs := [run.log for run in experiment.runs.get(env_id, [])]:
                label = f"{experiment.label}, " + (f"{len(logs)} seeds" if len(logs) > 1 else "1 seed: no interval")
                by_steps.append(Line(number, label, *curve([(log.steps, log.values) for log in logs])))
                timed = [(log.seconds / length, log.values) for log in logs]
                by_time.append(Line(number, label, *curve(timed, hold=True)))
        draw(by_steps, env_id, "steps", y_label, out / f"{name}-steps")
        draw(by_time, env_id, unit, y_label, out / f"{name}-time")


def draw_profiles(report: Report, out: Path) -> None:
    strata = [report.normalised(experiment, report.common) for experiment in report.experiments]
    scores = np.concatenate([np.concatenate(own) for own in strata])
    margin = 0.05 * (np.ptp(scores) or 1)
    x = np.linspace(scores.min() - margin, scores.max() + margin, 200)
    lines = [Line(number, e.label, x, profile(strata[number], x)) for number, e in enumerate(report.experiments)]
    x_label = {"range": "normalised score", "human": "human-normalised score", "none": "score"}[report.scale]
    draw(lines, "Performance profiles", x_label, "share of runs above", out / "profiles")


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    last = args.last or (100 if args.tag.startswith("charts/episodic_") else 1)
    notes: list[str] = []
    experiments = group(read_runs(args.folders, args.tag, notes), args.unfinished, notes)
    if not experiments:
        raise UserError("\n".join([f"found no run to use in {', '.join(map(str, args.folders))}", *notes]))
    for run in (run for experiment in experiments for own in experiment.runs.values() for run in own):
        if len(run.log.values) < last:
            notes.append(f"Included {run.folder}: its score spans all its training, just {len(run.log.values)} values")

    baseline = pick(experiments, args.baseline) if args.baseline else max(experiments, key=Experiment.size)
    report = Report(experiments, baseline, args.tag, last, args.normalise)
    if report.common != report.env_ids:
        notes.append(f"The profiles pool only where every experiment has runs: {', '.join(report.common) or 'nowhere'}")
    args.out.mkdir(parents=True, exist_ok=True)
    for stale in ("profiles.png", "profiles.pdf"):
        (args.out / stale).unlink(missing_ok=True)
    report.write(args.out, notes)
    draw_curves(report, args.out)
    if report.common:
        draw_profiles(report, args.out)
    print(*notes, *report.summary(), f"The figures and results.md are in {args.out}", sep="\n")
    return 0


if __name__ == "__main__":
    cli.run(main)
