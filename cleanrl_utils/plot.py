"""Draw learning curves and compare experiments, with 95% intervals over seeds.

python -m cleanrl_utils.plot runs --out results --baseline ppo
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.analysis import runs
from cleanrl_utils.analysis.drawing import UNDATED, USUAL, Look
from cleanrl_utils.analysis.experiments import Experiment, group, note_unusable, pick
from cleanrl_utils.analysis.figures import DEFAULTS, Gallery, Options
from cleanrl_utils.analysis.report import Report
from cleanrl_utils.analysis.scales import MEANINGS
from cleanrl_utils.cli import UserError, between
from cleanrl_utils.events import EVENTS
from cleanrl_utils.harness.errors import require

BYTES_PER_READER = 5_000_000  # Fewer are read sooner than a process is started.


def add_score_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tag", default="charts/episodic_return", help="the curve to compare (charts/episodic_return)")
    add("--last", type=cli.at_least(1), metavar="N", help="points in a score (100 of training episodes, else 1)")


def points_in_score(args: argparse.Namespace) -> int:
    return args.last or (100 if args.tag.startswith(("charts/episodic_", "info/")) else 1)


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = cli.new_parser("plot", __doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="FOLDER", help="searched for runs, at any depth")
    add("--out", type=Path, required=True, metavar="DIR", help="where the figures and tables go")
    add_score_flags(parser)
    add("--baseline", metavar="NAME", help="an experiment's label, a part of it, or its script (the largest)")
    add("--normalise", "--normalize", choices=MEANINGS, default="range", help="how to pool environments (range)")
    add("--unfinished", action="store_true", help="include unfinished runs, as far as they have come")
    add = parser.add_argument_group("Figures").add_argument
    add("--smooth", type=between(0.1, 100), default=1, metavar="PERCENT", help="of a run, averaged into a point (1)")
    add("--size", type=between(1.5, 50), nargs=2, metavar=("W", "H"), help="inches, for one panel (5 3)")
    add("--grid-size", type=between(1.5, 50), nargs=2, metavar=("W", "H"), help="inches, for several (6.75 wide)")
    add("--font-size", type=between(4, 40), default=USUAL.font_size, metavar="POINTS", help="of all text (9)")
    add("--dpi", type=between(30, 600), default=USUAL.dpi, help="of the PNG files (100)")
    add("--formats", nargs="*", choices=UNDATED, default=USUAL.formats, help="with none, only tables (png pdf)")
    add("--x-label", default=DEFAULTS.x_label, metavar="TEXT", help="under the curves against steps (steps)")
    add("--y-label", metavar="TEXT", help="beside the curves (from --tag)")
    add("--label", nargs=2, action="append", default=[], metavar=("NAME", "TEXT"), help="rename an experiment")
    add("--title", nargs=2, action="append", default=[], metavar=("ID", "TEXT"), help="rename an environment's panels")
    return parser.parse_args(cli.respell(argv))


def read_all(folders: list[Path], tag: str) -> list[runs.Run | str]:
    size = sum(path.stat().st_size for folder in folders for path in folder.glob(EVENTS) if path.is_file())
    readers = min(size // BYTES_PER_READER, os.cpu_count() or 1, 8)
    if readers < 2:
        return [runs.read(folder, tag) for folder in folders]
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(readers, context) as pool:
        return list(pool.map(partial(runs.read, tag=tag), folders))


def read_runs(roots: list[Path], tag: str, notes: list[str], unusable: list[Path] | None = None) -> list[runs.Run]:
    """The folders that cannot be used are added to the notes, and to `unusable`."""
    folders, usable = runs.find(roots), []
    for folder, run in zip(folders, read_all(folders, tag), strict=True):
        if isinstance(run, runs.Run):
            usable.append(run)
            continue
        notes.append(f"Left out {folder}: {run}")
        if unusable is not None:
            unusable.append(folder)
    return usable


def read_experiments(roots: list[Path], tag: str, last: int, unfinished: bool, notes: list[str]) -> list[Experiment]:
    unusable: list[Path] = []
    experiments = group(read_runs(roots, tag, notes, unusable), unfinished, notes)
    if not experiments:
        raise UserError("\n".join([f"found no run to use in {', '.join(map(str, roots))}", *notes]))
    note_unusable(experiments, unusable, tag)
    for run in (run for experiment in experiments for run in experiment.all_runs()):
        if len(run.log.values) < last:
            notes.append(f"Included {run.folder}: its score spans all its training, just {len(run.log.values)} values")
        for start, end in run.log.gaps:
            notes.append(f"Included {run.folder}: its log has a gap from step {start:,} to {end:,}")
    return experiments


def rename(experiments: list[Experiment], labels: list[list[str]]) -> None:
    for experiment, label in [(pick(experiments, name, "--label"), label) for name, label in labels]:
        experiment.label = label
    distinct = {experiment.label for experiment in experiments}
    require(len(distinct) == len(experiments), "--label gives two experiments the same name")


def draw_curves(report: Report, out: Path) -> None:
    Gallery(report, out).curves()


def draw_profiles(report: Report, out: Path) -> None:
    Gallery(report, out).profiles()


def publish(report: Report, out: Path, notes: list[str], options: Options = DEFAULTS) -> None:
    """Write the tables and the figures, and print the findings."""
    if report.common != report.env_ids:
        notes.append(f"The profiles pool only where every experiment has runs: {', '.join(report.common) or 'nowhere'}")
    out.mkdir(parents=True, exist_ok=True)
    report.write(out, notes)
    Gallery(report, out, options).draw_all()
    print(*notes, *report.summary(), f"The figures and results.md are in {out}", sep="\n")


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    last = points_in_score(args)
    notes: list[str] = []
    experiments = read_experiments(args.folders, args.tag, last, args.unfinished, notes)
    baseline = pick(experiments, args.baseline) if args.baseline else max(experiments, key=Experiment.size)
    rename(experiments, args.label)
    report = Report(experiments, baseline, args.tag, last, args.normalise)
    for env_id, _ in args.title:
        require(env_id in report.env_ids, f"--title {env_id} is none of the environments: {', '.join(report.env_ids)}")
    look = Look(args.size, args.font_size, args.dpi, tuple(args.formats))
    options = Options(look, args.grid_size, args.smooth / 100, args.x_label, args.y_label, tuple(args.title))
    publish(report, args.out, notes, options)
    return 0


if __name__ == "__main__":
    cli.run(main)
