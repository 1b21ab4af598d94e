"""Draw learning curves and compare experiments, with 95% intervals over seeds.

python -m cleanrl_utils.plot runs --out results --baseline ppo
"""

import dataclasses
import gc
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from cleanrl_utils import cli
from cleanrl_utils.analysis.comparison import Comparison, Normalisation
from cleanrl_utils.analysis.drawing import Style, TextPairs
from cleanrl_utils.analysis.experiments import ScoreArgs, pick, read_experiments, rename
from cleanrl_utils.analysis.report import write_report
from cleanrl_utils.analysis.runs import find_folders, is_offline
from cleanrl_utils.harness.system.errors import require


@dataclasses.dataclass(frozen=True, kw_only=True)
class Args(Style, ScoreArgs):
    folders: Positional[tuple[Path, ...]]  # searched for runs, at any depth
    out: Path  # where the figures and tables go
    baseline: str | None = None  # a name, a label or a part of it, or a script; if not given, that with most runs
    normalise: Annotated[Normalisation, arg(aliases=["--normalize"])] = "range"  # how to pool environments
    unfinished: bool = False  # include unfinished runs, as far as they have come
    label: TextPairs = ()  # an experiment, chosen as for --baseline, and its new name


def main(argv: list[str]) -> int:
    args = cli.parse(Args, argv)
    require(args.folders, "name at least one folder to search for runs, such as runs")
    folders = find_folders(args.folders)
    metric = args.metric(any(map(is_offline, folders)))
    notes: list[str] = []
    experiments = read_experiments(folders, metric, args.unfinished, notes)
    require(experiments, "\n".join([f"found no run to use in {', '.join(map(str, args.folders))}", *notes]))
    largest = max(experiments, key=lambda experiment: len(experiment.all_runs))
    baselines = pick(experiments, args.baseline, "--baseline") if args.baseline else [largest]
    rename(experiments, args.label)
    comparison = Comparison(experiments, baselines, metric, args.normalise)
    env_ids = comparison.env_ids
    for env_id, _ in args.title:
        require(env_id in env_ids, f"--title {env_id} is none of the environments: {', '.join(env_ids)}")
    write_report(comparison, args.out, notes, args)
    return 0


if __name__ == "__main__":
    gc.freeze()  # or Python would search the libraries for garbage again and again, which takes a fifth of the time
    cli.run(main)
