"""A search from start to end: the defaults, rounds of trials, and the winner against the defaults on fresh seeds."""

import re
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from optuna.trial import Trial, TrialState

from cleanrl_utils.analysis.comparison import Comparison
from cleanrl_utils.analysis.drawing import Style
from cleanrl_utils.analysis.experiments import Metric, RunSet, read_experiments
from cleanrl_utils.analysis.report import write_report
from cleanrl_utils.analysis.stats import Scale
from cleanrl_utils.analysis.tables import format_number
from cleanrl_utils.harness.storage.experiment import is_outdated, read_config
from cleanrl_utils.harness.system.errors import require
from cleanrl_utils.launch import jobs
from cleanrl_utils.launch.jobs import Job
from cleanrl_utils.launch.launcher import LaunchArgs, Launcher
from cleanrl_utils.launch.status import Poll, Status
from cleanrl_utils.tuning.objective import Objective, scale_from
from cleanrl_utils.tuning.study import Space, Study


def diagnose(run: Job, job: Job) -> tuple[str, str]:
    """The outcome of a run that failed, and the script's own words. `job` is the one whose log has them."""
    output = re.split(r"(?m)^\$ .*", job.last_lines(40))[-1]  # since its last start
    output = re.sub("[\u2500-\u257f]", "", output).strip()  # without tyro's box drawing
    if not (run.folder / "config.json").exists() and "Traceback" not in output:
        error = re.search(r"(?m)^error:.*", output)
        return "refused", error[0] if error else " ".join(output.split())[:300] or f"see {job.log}"
    if fault := re.search(".*not finite.*", output):
        return "diverged", fault[0]
    last_line = output.rpartition("\n")[2]
    return "failed", f"{last_line} (see {job.log})"


class Search:
    def __init__(self, args: LaunchArgs, words: list[str], metric: Metric, out: Path) -> None:
        self.args = args
        self.words = words
        self.metric = metric
        self.out = out
        self.launcher = Launcher(args, [words], out / "slurm")
        self.defaults = self.by_environment(self.plan({}, args.seeds, "trials"))

    def plan(self, flags: dict[str, str], seeds: range, folder: str) -> list[Job]:
        return jobs.plan([self.words], self.args.env_ids, seeds, self.out / folder, [flags])

    def by_environment(self, runs: Iterable[Job]) -> list[Job]:
        """In this order, a trial that is poor in the first environment is spared the others."""
        return sorted(dict.fromkeys(runs), key=lambda run: self.args.env_ids.index(run.env_id))

    def launch(self, runs: Iterable[Job], poll: Poll | None = None, quiet: bool = False) -> None:
        def check_and_poll(status: Status) -> None:
            edited = ", ".join(map(str, self.defaults[0].edited_files()))
            is_same = not edited and not any(is_outdated(run.folder) for run in self.defaults)
            what = edited or "the data, a module or the parent"
            require(is_same, f"{what} changed during the search: undo that to go on, or start a new search")
            if poll:
                poll(status)

        status = self.launcher.run(self.by_environment(runs), check_and_poll, quiet)
        if status.signals:
            print("Stopped. Repeat the command to go on.")
            sys.exit(128 + status.signals[0])
        check_and_poll(status)

    def experiment(self, label: str, runs: list[Job], notes: list[str]) -> RunSet:
        experiments = read_experiments([run.folder for run in runs], self.metric, False, notes)
        require(experiments, "\n".join([f"no run of the {label} has a score", *notes]))
        experiment, *others = experiments
        require(not others, f"the runs of the {label} differ in more than their environment and seed")
        experiment.label = label
        return experiment

    def study_name(self, space: Space, targets: dict[str, Scale]) -> str:
        """Whatever changes the meaning of a trial's score starts another study."""
        settings = [sorted(space.items()), *self.metric, sorted(targets.items()), ""]
        return jobs.name_hash(*map(str, settings), *(run.folder.name for run in self.defaults))

    def run_defaults(self, space: Space, targets: dict[str, Scale]) -> Objective:
        folder = self.defaults[0].folder

        def check_flags(_: Status) -> None:
            """Refuse a search over a flag that the script lacks, as soon as a run lists its flags."""
            if (folder / "config.json").exists():
                known = [name.replace("_", "-") for name in read_config(folder)["flags"]]
                for flag in space:
                    require(flag in known, f"--search {flag}: the script has no such flag, only {', '.join(known)}")

        print("First the defaults, which set the scale of the scores.")
        self.launch(self.defaults, check_flags)
        defaults = self.experiment("defaults", self.defaults, [])
        scales = {env_id: targets.get(env_id) or scale_from(defaults, env_id) for env_id in self.args.env_ids}
        for env_id, (zero, unit) in scales.items():
            print(f"In {env_id}, {format_number(zero)} counts as 0 and {format_number(zero + unit)} as 1.")
        return Objective(self.metric, scales)

    def run_round(self, study: Study, objective: Objective, trials: list[Trial], prune: bool) -> None:
        undecided = {trial: self.plan(study.flags(trial), self.args.seeds, "trials") for trial in trials}

        def end_trials(status: Status) -> None:
            """Those that have failed, are complete or should be pruned."""
            for trial, runs in list(undecided.items()):
                is_complete = all(run.finished for run in runs)
                if failed := [run for run in runs if run in status.failed]:
                    study.finish(trial, TrialState.FAIL, *diagnose(failed[0], status.failed[failed[0]]))
                elif not ((prune or is_complete) and study.judge(trial, objective.scores(runs), is_complete)):
                    continue
                status.cancelled.update(undecided.pop(trial))

        self.launch(chain(*undecided.values()), end_trials, quiet=True)

    def find_best(self, study: Study, objective: Objective, num_trials: int, prune: bool) -> dict[str, str]:
        """The flags of the best trial."""
        total = study.count_trials(num_trials)
        print(f"Study {study.study.study_name}: {len(study.finished_trials())} of {total} trials are done.")
        # Two trials for each worker keep them all busy. With one worker, the sampler sees each result before it draws.
        at_once = 1 if self.args.workers == 1 else 2 * self.args.workers
        while (left := total - len(study.finished_trials())) > 0:
            self.run_round(study, objective, study.next_trials(min(left, at_once)), prune)
        best = study.best()
        print(f"Trial {best.number} has the best score, {best.value:.4g}. The best of many is overrated.")
        return study.flags(best)

    def confirm(self, flags: dict[str, str], count: int) -> None:
        """Compare these flags with the defaults on so many seeds that the search has not used."""
        first = self.args.seeds.stop
        seeds = range(first, first + count)
        print(f"Now it and the defaults, on the fresh seeds {first} to {seeds[-1]}.")
        default_runs = self.plan({}, seeds, "fresh")
        tuned_runs = self.plan(flags, seeds, "fresh")
        self.launch(default_runs + tuned_runs)
        notes: list[str] = []
        defaults = self.experiment("defaults", default_runs, notes)
        tuned = self.experiment("tuned", tuned_runs, notes)
        write_report(Comparison([defaults, tuned], defaults, self.metric), self.out / "results", notes, Style())
