"""A search from start to end: the defaults, rounds of trials, and the winner against the defaults on fresh seeds."""

import difflib
import math
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING

from optuna.distributions import BaseDistribution
from optuna.trial import Trial

from cleanrl_utils.analysis.comparison import Comparison
from cleanrl_utils.analysis.experiments import Experiment, read_experiments
from cleanrl_utils.analysis.figures import FigureArgs
from cleanrl_utils.analysis.report import write_report
from cleanrl_utils.analysis.tables import format_number
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.storage.config import read_config
from cleanrl_utils.launch import jobs
from cleanrl_utils.launch.folders import digest, is_outdated
from cleanrl_utils.launch.jobs import Job
from cleanrl_utils.launch.launcher import Launcher
from cleanrl_utils.launch.status import Status
from cleanrl_utils.tuning.objective import STAGES, Objective, Scale, scale_from
from cleanrl_utils.tuning.study import Study, open_storage

if TYPE_CHECKING:
    from cleanrl_utils.tuner import Args

Runs = dict[str, list[Job]]  # by environment


class PolledStatus(Status):
    """Calls `poll` now and then while the runs go on."""

    def __init__(self, todo: list[Job], poll: Callable[[Status], None], quiet: bool) -> None:
        super().__init__(todo, quiet)
        self.poll = poll
        self.next_poll = 0.0
        self.failures_seen = 0

    def refresh(self, running: int) -> None:
        super().refresh(running)
        began = time.monotonic()
        if not self.signals and (began >= self.next_poll or len(self.failed) > self.failures_seen):
            self.poll(self)
            self.failures_seen = len(self.failed)
            self.next_poll = began + max(0.2, 30 * (time.monotonic() - began))  # Long logs are read seldom.


def all_jobs(runs: Runs) -> list[Job]:
    return [job for own in runs.values() for job in own]


def diagnose(job: Job, output: Job) -> tuple[str, str]:
    """The outcome of a run that failed, and the script's own words. `output` is the job whose log has them."""
    since_start = takewhile(lambda line: not line.startswith("$ "), reversed(output.last_lines(40)))
    lines = [re.sub("[\u2500-\u257f]", "", line).strip() for line in since_start]  # without tyro's box drawing
    lines = [line for line in reversed(lines) if line]
    faults = [line for line in lines if "not finite" in line]
    errors = [line for line in lines if line.startswith("error:")]
    if not (job.folder / "config.json").exists() and not any(line.startswith("Traceback") for line in lines):
        return "refused", errors[-1] if errors else " ".join(lines)[:300] or f"see {output.log}"
    if faults:
        return "diverged", faults[0]
    return "failed", f"{lines[-1]} (see {output.log})" if lines else f"see {output.log}"


class Search:
    def __init__(self, args: "Args", words: list[str], space: dict[str, BaseDistribution]) -> None:
        self.args = args
        self.words = words
        self.space = space
        self.launcher = Launcher(args, [words], args.out / "slurm")
        self.defaults = all_jobs(self.plan({}, args.seeds, "trials"))

    def plan(self, flags: dict[str, str], seeds: range, folder: str) -> Runs:
        plan = partial(jobs.plan, [self.words], seeds=seeds, runs_dir=self.args.out / folder, grid=[flags])
        return {env_id: plan([env_id]) for env_id in self.args.env_ids}

    def launch(self, todo: list[Job], poll: Callable[[Status], None], quiet: bool = False) -> None:
        self.check_script()
        jobs.adopt_earlier_runs(todo)
        with PolledStatus(list(dict.fromkeys(todo)), poll, quiet) as status:
            self.launcher.run(status)
            if status.signals:
                status.print("Stopped. Repeat the command to go on.")
                sys.exit(128 + status.signals[0])
            poll(status)

    def check_script(self) -> None:
        if edited := self.defaults[0].edited_scripts():
            raise UserError(f"{edited[0]} was edited during the search: undo that to go on, or start a new search")
        is_same = not any(is_outdated(job.folder) for job in self.defaults)
        fix = "undo that to go on, or start a new search"
        require(is_same, f"the data, a module or the parent changed during the search: {fix}")

    def check_flags(self, _: Status) -> None:
        """Refuse a search over a flag that the script lacks, as soon as a run of the defaults lists its flags."""
        for job in self.defaults:
            if (job.folder / "config.json").exists():
                known = [name.replace("_", "-") for name in read_config(job.folder)["flags"]]
                for flag in self.space:
                    similar = "".join(f". Is it {name}?" for name in difflib.get_close_matches(flag, known, 1))
                    require(flag in known, f"--search {flag}: the script has no such flag{similar}")
                return

    def experiment(self, label: str, runs: list[Job], notes: list[str]) -> Experiment:
        folders = [job.folder for job in runs]
        experiments = read_experiments(folders, self.args.tag, self.args.score_points, unfinished=False, notes=notes)
        require(len(experiments) == 1, f"the runs of the {label} differ in more than their environment and seed")
        experiments[0].label = label
        return experiments[0]

    def objective(self, targets: dict[str, Scale]) -> Objective:
        print("First the defaults, which set the scale of the scores.")
        self.launch(self.defaults, self.check_flags)
        defaults = self.experiment("defaults", self.defaults, [])
        scales = {}
        for env_id in self.args.env_ids:
            scale = targets.get(env_id) or scale_from(defaults, env_id, self.args.score_points)
            scales[env_id] = scale
            one = scale.zero + scale.unit
            print(f"In {env_id}, {format_number(scale.zero)} counts as 0 and {format_number(one)} as 1.")
        return Objective(self.args.tag, self.args.score_points, scales)

    def judge(self, study: Study, objective: Objective, trial: Trial, runs: Runs, status: Status) -> bool:
        """End the trial if it has failed, is complete or should be pruned. Return whether it has ended."""
        self.check_script()
        if failed := [job for job in all_jobs(runs) if job in status.failed]:
            study.fail(trial, *diagnose(failed[0], status.failed[failed[0]]))
            return True
        if not self.args.prune and not all(job.finished for job in all_jobs(runs)):
            return False
        scores = objective.scores(runs)
        if len(scores) < STAGES * len(runs):
            return study.prune_if_poor(trial, scores)
        if math.isfinite(scores[-1]):
            study.complete(trial, scores)
        else:
            study.fail(trial, "failed", f"a run has no finite {self.args.tag}")
        return True

    def run_round(self, study: Study, objective: Objective, trials: list[Trial]) -> None:
        undecided = {trial: self.plan(study.flags(trial), self.args.seeds, "trials") for trial in trials}

        def poll(status: Status) -> None:
            for trial, runs in list(undecided.items()):
                if self.judge(study, objective, trial, runs, status):
                    del undecided[trial]
                    status.cancelled.update(all_jobs(runs))
                    study.write(self.args.out / "trials.csv")

        # Environment by environment, so that a trial that is poor in the first is spared the others.
        todo = [job for env_id in self.args.env_ids for runs in undecided.values() for job in runs[env_id]]
        self.launch(todo, poll, quiet=True)

    def study_name(self, targets: dict[str, Scale]) -> str:
        """Whatever changes the meaning of a trial's score starts another study."""
        space = repr(sorted(self.space.items()))
        settings = [space, self.args.tag, str(self.args.score_points), repr(sorted(targets.items()))]
        return digest(settings, "", [job.folder.name for job in self.defaults])

    def find_best(self, targets: dict[str, Scale]) -> dict[str, str]:
        """The flags of the best trial."""
        storage = open_storage(self.args.storage, self.args.out)
        name = self.study_name(targets)
        objective = self.objective(targets)
        study = Study(storage, name, self.space)
        total = study.count_trials(self.args.num_trials)
        print(f"Study {name}: {len(study.finished_trials())} of {total} trials are done.")
        # Two trials for each worker keep them all busy. With one worker, the sampler sees each result before it draws.
        at_once = 1 if self.args.workers == 1 else 2 * self.args.workers
        while (left := total - len(study.finished_trials())) > 0:
            self.run_round(study, objective, study.next_trials(min(left, at_once)))
        study.write(self.args.out / "trials.csv")
        best = study.best()
        print(f"Trial {best.number} has the best score, {best.value:.4g}. The best of many is overrated.")
        return study.flags(best)

    def confirm(self, flags: dict[str, str]) -> None:
        """Compare these flags with the defaults on seeds that the search has not used."""
        args = self.args
        seeds = range(args.seeds.stop, args.seeds.stop + args.confirm_seeds)
        print(f"Now it and the defaults, on the fresh seeds {seeds[0]} to {seeds[-1]}.")
        default_runs = all_jobs(self.plan({}, seeds, "fresh"))
        tuned_runs = all_jobs(self.plan(flags, seeds, "fresh"))
        self.launch(default_runs + tuned_runs, lambda _: self.check_script())
        notes: list[str] = []
        defaults = self.experiment("defaults", default_runs, notes)
        tuned = self.experiment("tuned", tuned_runs, notes)
        comparison = Comparison([defaults, tuned], defaults, args.tag, args.score_points, "range")
        write_report(comparison, args.out / "results", notes, FigureArgs())
