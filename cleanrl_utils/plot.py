"""Draw learning curves and compare experiments, with 95% intervals over seeds.

python -m cleanrl_utils.plot runs --out results --baseline ppo
"""

import dataclasses
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from cleanrl_utils import cli
from cleanrl_utils.analysis.comparison import Comparison
from cleanrl_utils.analysis.experiments import Experiment, ScoreArgs, pick, read_experiments, rename
from cleanrl_utils.analysis.figures import FigureArgs, TextPairs
from cleanrl_utils.analysis.report import write_report
from cleanrl_utils.analysis.runs import has_offline_runs
from cleanrl_utils.analysis.scales import Normalisation
from cleanrl_utils.harness.errors import require


@dataclasses.dataclass(frozen=True, kw_only=True)
class Args(FigureArgs, ScoreArgs):
    folders: Positional[tuple[Path, ...]]  # searched for runs, at any depth
    out: Path  # where the figures and tables go
    baseline: str | None = None  # an experiment's label, a part of it, or its script; if not given, that with most runs
    normalise: Annotated[Normalisation, arg(aliases=["--normalize"])] = "range"  # how to pool environments
    unfinished: bool = False  # include unfinished runs, as far as they have come
    label: TextPairs = ()  # an experiment, chosen as for --baseline, and its new name

    def __post_init__(self) -> None:
        require(self.folders, "name at least one folder to search for runs, such as runs")
        ScoreArgs.__post_init__(self)
        FigureArgs.__post_init__(self)


def main(argv: list[str]) -> int:
    args = cli.parse(Args, argv)
    args = args.with_default_tag(has_offline_runs(args.folders))
    notes: list[str] = []
    experiments = read_experiments(args.folders, args.tag, args.score_points, args.unfinished, notes)
    baseline = (
        pick(experiments, args.baseline, "--baseline") if args.baseline else max(experiments, key=Experiment.size)
    )
    rename(experiments, args.label)
    comparison = Comparison(experiments, baseline, args.tag, args.score_points, args.normalise)
    env_ids = comparison.env_ids
    for env_id, _ in args.title:
        require(env_id in env_ids, f"--title {env_id} is none of the environments: {', '.join(env_ids)}")
    write_report(comparison, args.out, notes, args)
    return 0


if __name__ == "__main__":
    cli.run(main)
