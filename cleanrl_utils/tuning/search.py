"""A search from start to end: the defaults, rounds of trials, and the winner against the defaults on fresh seeds."""

import argparse
import difflib
import math
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from pathlib import Path

from optuna.distributions import BaseDistribution
from optuna.trial import Trial

from cleanrl_utils import plot
from cleanrl_utils.analysis.experiments import Experiment
from cleanrl_utils.analysis.report import Report, number
from cleanrl_utils.harness.config import read_config
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.launch import jobs
from cleanrl_utils.launch.jobs import Job
from cleanrl_utils.launch.launcher import Launcher
from cleanrl_utils.launch.status import Progress
from cleanrl_utils.tuning.objective import STAGES, Objective, Scale, scale_from
from cleanrl_utils.tuning.study import Study, open_storage

Runs = dict[str, list[Job]]  # by environment


class Watched(Progress):
    """Calls `look` now and then while the runs go on."""

    def __init__(self, todo: list[Job], look: Callable[[Progress], None], quiet: bool) -> None:
        super().__init__(todo, quiet)
        self.look, self.next_look = look, 0.0
        self.failures_seen = 0

    def show(self, running: int) -> None:
        super().show(running)
        began = time.monotonic()
        if not self.signals and (began >= self.next_look or len(self.failed) > self.failures_seen):
            self.look(self)
            self.failures_seen = len(self.failed)
            self.next_look = began + max(0.2, 30 * (time.monotonic() - began))  # Long logs are read seldom.


def flat(runs: Runs) -> list[Job]:
    return [job for own in runs.values() for job in own]


def diagnose(job: Job, output: Job) -> tuple[str, str]:
    """The outcome of a run that failed, and the script's own words. `output` is the job whose log has them."""
    since_start = takewhile(lambda line: not line.startswith("$ "), reversed(output.last_lines(40)))
    lines = [re.sub("[\u2500-\u257f]", "", line).strip() for line in since_start]  # less tyro's frames
    lines = [line for line in reversed(lines) if line]
    faults = [line for line in lines if "not finite" in line]
    errors = [line for line in lines if line.startswith("error:")]
    if not (job.folder / "config.json").exists() and not any(line.startswith("Traceback") for line in lines):
        return "refused", errors[-1] if errors else " ".join(lines)[:300] or f"see {output.log}"
    if faults:
        return "diverged", faults[0]
    return "failed", f"{lines[-1]} (see {output.log})" if lines else f"see {output.log}"


class Tuning:
    def __init__(self, args: argparse.Namespace, words: list[str], space: dict[str, BaseDistribution]) -> None:
        self.args, self.words, self.space = args, words, space
        self.launcher = Launcher(args, [words], args.out / "slurm")
        self.last = plot.points_in_score(args)
        self.seeds = range(args.start_seed, args.start_seed + args.num_seeds)
        self.defaults = flat(self.plan({}, self.seeds, "trials"))

    def plan(self, flags: dict[str, str], seeds: range, folder: str) -> Runs:
        plan = partial(jobs.plan, [self.words], seeds=seeds, runs_dir=self.args.out / folder, grid=[flags])
        return {env_id: plan([env_id]) for env_id in self.args.env_ids}

    def launch(self, todo: list[Job], look: Callable[[Progress], None], quiet: bool = False) -> None:
        self.check_script()
        with Watched(list(dict.fromkeys(todo)), look, quiet) as progress:
            self.launcher.run(progress)
            if progress.signals:
                progress.say("Stopped. Repeat the command to go on.")
                sys.exit(128 + progress.signals[0])
            look(progress)

    def check_script(self) -> None:
        if edited := self.defaults[0].edited_scripts():
            raise UserError(f"{edited[0]} was edited during the search: undo that to go on, or start a new search")

    def check_flags(self, _: Progress) -> None:
        """As soon as a run of the defaults shows which flags the script has."""
        for job in self.defaults:
            if (job.folder / "config.json").exists():
                known = [name.replace("_", "-") for name in read_config(job.folder)["flags"]]
                for flag in self.space:
                    similar = "".join(f". Is it {name}?" for name in difflib.get_close_matches(flag, known, 1))
                    require(flag in known, f"--search {flag}: the script has no such flag{similar}")
                return

    def experiment(self, label: str, runs: list[Job], notes: list[str]) -> Experiment:
        experiments = plot.read_experiments([job.folder for job in runs], self.args.tag, self.last, False, notes)
        require(len(experiments) == 1, f"the runs of the {label} differ in more than their environment and seed")
        experiments[0].label = label
        return experiments[0]

    def objective(self, targets: dict[str, Scale]) -> Objective:
        print("First the defaults, which set the scale of the scores.")
        self.launch(self.defaults, self.check_flags)
        defaults, scales = self.experiment("defaults", self.defaults, []), {}
        for env_id in self.args.env_ids:
            scale = scales[env_id] = targets.get(env_id) or scale_from(defaults, env_id, self.last)
            print(f"In {env_id}, {number(scale.zero)} counts as 0 and {number(scale.zero + scale.unit)} as 1.")
        return Objective(self.args.tag, self.last, scales)

    def judge(self, study: Study, objective: Objective, trial: Trial, runs: Runs, progress: Progress) -> bool:
        """Settle the trial if its fate is clear, and say whether it is."""
        if failed := [job for job in flat(runs) if job in progress.failed]:
            self.check_script()
            study.fail(trial, *diagnose(failed[0], progress.failed[failed[0]]))
            return True
        if self.args.prune or all(job.finished for job in flat(runs)):
            scores = objective.scores(runs)
            if len(scores) < STAGES * len(runs):
                return study.prune_if_poor(trial, scores)
            if math.isfinite(scores[-1]):
                study.complete(trial, scores)
            else:
                study.fail(trial, "failed", f"a run has no finite {self.args.tag}")
            return True
        return False

    def run_round(self, study: Study, objective: Objective, trials: list[Trial]) -> None:
        undecided = {trial: self.plan(study.flags(trial), self.seeds, "trials") for trial in trials}

        def look(progress: Progress) -> None:
            for trial, runs in list(undecided.items()):
                if self.judge(study, objective, trial, runs, progress):
                    del undecided[trial]
                    progress.dropped.update(flat(runs))
                    study.write(self.args.out / "trials.csv")

        # Environment by environment, so that a trial that is poor in the first is spared the others.
        todo = [job for env_id in self.args.env_ids for runs in undecided.values() for job in runs[env_id]]
        self.launch(todo, look, quiet=True)

    def study_name(self, targets: dict[str, Scale]) -> str:
        """Whatever changes the meaning of a trial's score starts another study."""
        settings = [repr(sorted(self.space.items())), self.args.tag, str(self.last), repr(sorted(targets.items()))]
        return jobs.digest(settings, "", [job.folder.name for job in self.defaults])

    def search(self, targets: dict[str, Scale]) -> dict[str, str]:
        """The flags of the best trial."""
        storage, name = open_storage(self.args.storage, self.args.out), self.study_name(targets)
        objective = self.objective(targets)
        study = Study(storage, name, self.space)
        total = study.limit(self.args.num_trials)
        print(f"Study {name}: {len(study.settled())} of {total} trials are done.")
        # Several trials a worker keep all busy to the end of a round. A lone worker learns from each before the next.
        at_once = 1 if self.args.workers == 1 else 2 * self.args.workers
        while (left := total - len(study.settled())) > 0:
            self.run_round(study, objective, study.next_trials(min(left, at_once)))
        study.write(self.args.out / "trials.csv")
        best = study.best()
        print(f"Trial {best.number} has the best score, {best.value:.4g}. The best of many is overrated.")
        return study.flags(best)

    def confirm(self, flags: dict[str, str], out: Path) -> None:
        seeds = range(self.seeds.stop, self.seeds.stop + self.args.confirm_seeds)
        print(f"Now it and the defaults, on the fresh seeds {seeds[0]} to {seeds[-1]}.")
        default_runs, tuned_runs = flat(self.plan({}, seeds, "fresh")), flat(self.plan(flags, seeds, "fresh"))
        self.launch(default_runs + tuned_runs, lambda _: self.check_script())
        notes: list[str] = []
        defaults, tuned = self.experiment("defaults", default_runs, notes), self.experiment("tuned", tuned_runs, notes)
        plot.publish(Report([defaults, tuned], defaults, self.args.tag, self.last, "range"), out, notes)
