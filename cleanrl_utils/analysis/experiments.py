"""Group runs into experiments, whose runs differ in environment and seed alone."""

import dataclasses
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from cleanrl_utils.analysis.inputs import differing, with_inputs
from cleanrl_utils.analysis.runs import RUN_NAME, Run, nearly_reaches, our_settings, read_inputs, read_runs
from cleanrl_utils.harness.checks import check_range
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.launch.folders import script_hash


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreArgs:
    tag: str = ""  # the curve to compare; if not given, charts/episodic_return, or offline eval/episodic_return
    last: int | None = None  # the points averaged into a run's score; if not given, 100 of training episodes, else 1

    def __post_init__(self) -> None:
        check_range(self, 1, math.inf, "last")

    def with_default_tag(self, is_offline: bool) -> Self:
        """A run that learns from a data set plays only in its evaluations."""
        if is_offline and not self.tag:
            print("There are offline runs, so all runs are scored by their evaluations: --tag eval/episodic_return")
        return dataclasses.replace(self, tag=self.tag or ("eval" if is_offline else "charts") + "/episodic_return")

    @property
    def score_points(self) -> int:
        return self.last or (100 if self.tag.startswith(("charts/episodic_", "info/")) else 1)


@dataclasses.dataclass
class Experiment:
    label: str
    runs: dict[str, list[Run]]  # by environment, in order of seed
    left_out: set[tuple[str, int]] = dataclasses.field(default_factory=set)  # environments and seeds of unusable runs

    @property
    def example(self) -> Run:
        return next(iter(self.runs.values()))[0]

    def all_runs(self) -> list[Run]:
        return [run for own in self.runs.values() for run in own]

    def size(self) -> int:
        return len(self.all_runs())

    def count_left_out(self, env_ids: list[str]) -> int:
        """The seeds that were started in these environments, and have no score."""
        missing = self.left_out - {(run.env_id, run.seed) for run in self.all_runs()}
        return sum(env_id in env_ids for env_id, _ in missing)

    def scores(self, env_id: str, last: int) -> np.ndarray:
        """Each seed's final score: the mean of its last points."""
        return np.array([run.log.values[-last:].mean() for run in self.runs[env_id]])


def differences(run: Run, others: list[Run]) -> list[str]:
    """The settings of `run` that not all of `others` share."""
    differing = {k: v for k, v in run.settings.items() if any(other.settings.get(k, ...) != v for other in others)}
    return [f"{name}={value}" for name, value in sorted(differing.items())]


def select(runs: list[Run], unfinished: bool, notes: list[str]) -> list[Run]:
    """Of one experiment's runs in one environment, one for each seed. The notes name every exception."""
    furthest = max(run.log.last_step for run in runs)
    chosen: dict[int, Run] = {}
    for run in sorted(runs, key=lambda run: (not run.finished, -run.log.last_step)):
        finished = nearly_reaches(run.log.last_step, furthest) if run.finished is None else run.finished
        if not finished and not unfinished:
            notes.append(f"Left out {run.folder}: unfinished, at step {run.log.last_step:,}")
        elif run.seed in chosen:  # It is no new evidence, and would narrow the interval.
            notes.append(f"Left out {run.folder}: it repeats the seed of {chosen[run.seed].folder}")
        else:
            chosen[run.seed] = run
            if not finished:
                notes.append(f"Included {run.folder}: unfinished, at step {run.log.last_step:,}")
            elif run.stopped_at is not None:
                held = "From there on, its last level counts in the mean curve"
                notes.append(f"Included {run.folder}: it stopped early, at step {run.stopped_at:,}. {held}")
            elif run.finished is None:
                notes.append(f"Included {run.folder}: it records no settings, and is taken to have finished")
    return [chosen[seed] for seed in sorted(chosen)]


def group(runs: list[Run], unfinished: bool, notes: list[str]) -> list[Experiment]:
    """Experiments, labelled by name and by whatever differs between those of one name."""
    alike: dict[tuple[str, str], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in with_inputs(runs, notes):
        alike[run.name, json.dumps(run.settings, sort_keys=True)][run.env_id].append(run)
    experiments = []
    for (name, _), by_env in sorted(alike.items()):
        selected = {env_id: select(by_env[env_id], unfinished, notes) for env_id in sorted(by_env)}
        started = {(run.env_id, run.seed) for own in by_env.values() for run in own}
        used = {(run.env_id, run.seed) for own in selected.values() for run in own}
        if used:
            non_empty = {env_id: own for env_id, own in selected.items() if own}
            experiments.append(Experiment(name, non_empty, left_out=started - used))
    for experiment in experiments:
        same_name = [other.example for other in experiments if other.example.name == experiment.example.name]
        details = differences(experiment.example, same_name)
        if len(details) > 3:  # too long for a legend, and the results list them all
            details = [f"variant {[run.folder for run in same_name].index(experiment.example.folder) + 1}"]
        experiment.label += f" ({', '.join(details)})" if details else ""
    return experiments


def name_without_seed(folder: Path) -> str:
    """What the folders of one command in one environment share. CleanRL's end in a time, and a launch's in a digest."""
    return re.sub(r"__\d+__(1\d{9,}$)?(?=[0-9a-f]*$)", "__", folder.name)


def record_left_out(experiments: list[Experiment], folders: list[Path], tag: str) -> None:
    """Tell each experiment which of these were meant to be its runs, by their settings or else by their names."""
    siblings = {name_without_seed(run.folder): (e, run.env_id) for e in experiments for run in e.all_runs()}
    for folder in folders:
        try:
            settings = our_settings(folder, tag)
            env_id = settings.pop("env_id")
            name = settings.pop("exp_name")
            seed = settings.pop("seed")
        except (UserError, OSError, KeyError):
            if (named := RUN_NAME.fullmatch(folder.name)) and name_without_seed(folder) in siblings:
                experiment, env_id = siblings[name_without_seed(folder)]
                experiment.left_out.add((env_id, int(named["seed"])))
            continue
        for experiment in experiments:
            wanted = experiment.example.settings
            telling = {key: own for key, own in read_inputs(folder).items() if key in wanted}
            if (experiment.example.name, wanted) == (name, settings | telling):
                experiment.left_out.add((env_id, seed))


def read_experiments(
    roots: Sequence[Path], tag: str, last: int, unfinished: bool, notes: list[str]
) -> list[Experiment]:
    """The notes get each run that is left out, or that is included in spite of something."""
    runs, unusable = read_runs(roots, tag, notes)
    experiments = group(runs, unfinished, notes)
    require(experiments, "\n".join([f"found no run to use in {', '.join(map(str, roots))}", *notes]))
    record_left_out(experiments, unusable, tag)
    for experiment in experiments:
        for library, versions in differing([run.versions for run in experiment.all_runs()]).items():
            notes.append(f"Included runs of {experiment.label} with {library} {' and '.join(sorted(versions))}")
    for run in (run for experiment in experiments for run in experiment.all_runs()):
        if len(run.log.values) < last:
            notes.append(f"Included {run.folder}: its score spans all its training, just {len(run.log.values)} values")
        for start, end in run.log.gaps:
            notes.append(f"Included {run.folder}: its log has a gap from step {start:,} to {end:,}")
    return experiments


def pick(experiments: list[Experiment], choice: str, flag: str) -> Experiment:
    """The experiment with this label, or that ran this script file, or whose label alone has this as a part."""
    script = script_hash(Path(choice)) if os.path.isfile(choice) else None
    for matches in (
        [e for e in experiments if e.label == choice],
        [e for e in experiments if script and e.example.settings.get("script") == script],
        [e for e in experiments if re.search(rf"(?<![\w.-]){re.escape(choice)}(?![\w.-])", e.label)],
    ):
        if len(matches) == 1:
            return matches[0]
    labels = "".join(f"\n  {experiment.label}" for experiment in experiments)
    raise UserError(f"{flag} {choice} does not single out one of the experiments:{labels}")


def rename(experiments: list[Experiment], labels: Sequence[tuple[str, str]]) -> None:
    """Each pair is a choice, as for `pick`, and the new label."""
    chosen = [(pick(experiments, choice, "--label"), label) for choice, label in labels]
    for experiment, label in chosen:
        experiment.label = label
    distinct = {experiment.label for experiment in experiments}
    require(len(distinct) == len(experiments), "--label gives two experiments the same name")
