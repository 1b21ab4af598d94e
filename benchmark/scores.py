"""The docs' tables and curves of scores, from the compact results."""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmark.record import Result, load
from cleanrl_utils import stats
from cleanrl_utils.figures import Line, draw
from cleanrl_utils.folders import file_name
from cleanrl_utils.report import show
from cleanrl_utils.tables import markdown_table

HERE = Path(__file__).parent
CLEANRL = "https://github.com/vwxyzjn/cleanrl/blob/fe8d8a0"


def read_table(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(line for line in (HERE / name).read_text("utf-8").splitlines() if line[0] != "#"))


def by_environment(experiment: str) -> dict[str, list[Result]]:
    """In each environment, the seeds that have the longest budget."""
    found: dict[str, dict[int, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in load(experiment):
        found[result.environment][result.steps].append(result)
    return {environment: budgets[max(budgets)] for environment, budgets in found.items()}


def scores_of(results: list[Result]) -> np.ndarray:
    return np.array([result.score for result in results], float)


def spread(values: list[str]) -> str:
    numbers = np.array(values if all(values) else [], float)
    return " ± ".join(f"{f(numbers):,.1f}" for f in (np.mean, np.std)[: len(numbers)])


def scores(*experiments: str) -> str:
    """Ours beside those of CleanRL. Empty columns are left out."""
    lines = []
    for experiment in experiments:
        published = {row["environment"]: row for row in read_table("published.csv") if row["experiment"] == experiment}
        ours = by_environment(experiment)
        for environment in ours | published:
            own, theirs = ours.get(environment, []), published.get(environment)
            cells = [f"{own[0].steps:,}", str(len(own)), spread([r.score for r in own])] if own else ["", "", "not run"]
            cells.append(spread([r.evaluation for r in own]))
            if theirs:
                figure = f"{float(theirs['mean']):,.1f} ± {float(theirs['std']):,.1f}"
                cells.append(f"[{figure}]({CLEANRL}/{theirs['page']}) at {int(theirs['steps']) / 1e6:g}M")
            lines.append([f"`{experiment}.py`", environment, *cells, ""][:7])
    header = ["Script", "Environment", "Steps", "Seeds", "Training", "Evaluation", "CleanRL's training"]
    kept = [i for i in range(7) if any(line[i] for line in lines) and (i or len(experiments) > 1)]
    return "\n".join(f"| {' | '.join(line[i] for i in kept)} |" for line in [header, ["---"] * 7, *lines])


def curves(images: Path | None, name: str, *experiments: str) -> str:
    """A picture for each environment that the last of the experiments has run in. It is drawn into `images`."""
    links = []
    for environment in by_environment(experiments[-1]):
        lines, stem = [], f"{name}-{file_name(environment)}"
        for number, experiment in enumerate(experiments):
            if own := by_environment(experiment).get(environment):
                label = f"{experiment}, {len(own)} seed{'s' * (len(own) > 1)}"
                lines.append(Line(number, label, *stats.curve([result.points() for result in own])))
        if images:
            draw(lines, environment, "steps", "episodic return", images / stem)
            (images / f"{stem}.pdf").unlink()
        links.append(f"![Learning curves on {environment}](images/{stem}.png)")
    return "\n".join(links)


def change(baseline: str, variant: str, environments: list[str]) -> stats.Estimate:
    """In the interquartile mean, on a scale where random play is 0 and the baseline's mean is 1."""
    random = {row["environment"]: float(row["mean"]) for row in read_table("results/random.csv")}
    theirs, ours = (
        [scores_of(by_environment(e)[env]) - random[env] for env in environments] for e in (baseline, variant)
    )
    units = [stratum.mean() for stratum in theirs]
    return stats.difference(stats.iqm, *([s / u for s, u in zip(side, units, strict=True)] for side in (ours, theirs)))


def clipping_verdict(low: float, high: float) -> str:
    return "turn it off" if low > -0.05 else "clipping helps, and stays" if high < 0 else "inconclusive, so it stays"


def ablation(baseline: str, suffix: str, *environments: str) -> str:
    """The variant `baseline_suffix` against the baseline, once both have 10 seeds in all the environments."""
    sides = [by_environment(experiment) for experiment in (baseline, f"{baseline}_{suffix}")]
    if any(len(side.get(environment, [])) < 10 for side in sides for environment in environments):
        return f"For `{baseline}.py` it **has not been run**."
    rows = [
        [env, *(show(stats.estimate(stats.mean, [scores_of(side[env])])) for side in sides)] for env in environments
    ]
    difference = change(baseline, f"{baseline}_{suffix}", list(environments))
    verdict = f" By the rule: **{clipping_verdict(*difference[1:])}**." * (suffix == "unclipped")
    table = markdown_table(["Environment", f"`{baseline}.py`", suffix.replace("_", " ").capitalize()], rows)
    return f"{table}\n\nThe change in the normalised interquartile mean is {show(difference)}.{verdict}"
