"""An Optuna study: its search space, which trials to run next, and the outcome of each."""

import re
import shlex
from math import isfinite, log10, prod
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, Trial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from cleanrl_utils.analysis.tables import write_csv
from cleanrl_utils.harness.system.console import say
from cleanrl_utils.harness.system.errors import refusing, require
from cleanrl_utils.launch.commands import as_words, grid

Space = dict[str, BaseDistribution]

RANGE = re.compile("(uniform|log|int|logint):")
STARTUP_TRIALS = 5  # No trial is pruned until this many are complete.
PRUNE_QUANTILE = 0.25  # of the complete trials. Early scores are too noisy to prune at the median.


def read_distribution(flag: str, values: list[str]) -> BaseDistribution:
    """What `--search` asks for this flag."""
    if len(values) > 1 and not any(map(RANGE.match, values)):
        return CategoricalDistribution(values)
    text = ",".join(values)
    where = f"--search {flag}={text}"
    forms = f"{where}: write a list such as 32,64, or KIND:LOW:HIGH with uniform, log, int or logint and two numbers"
    require(RANGE.match(text), forms)
    kind, *ends = text.split(":")
    log = kind.startswith("log")
    with refusing(forms, ValueError):  # Optuna refuses a logarithmic range that reaches 0.
        low, high = map(float, ends)
        require(isfinite(high - low) and low < high, f"{where}: LOW must be below HIGH, and both finite")
        if not kind.endswith("int"):
            return FloatDistribution(low, high, log)
        require(low.is_integer() and high.is_integer(), f"{where}: LOW and HIGH must be whole numbers")
        return IntDistribution(int(low), int(high), log)


def as_text(value: Any, distribution: BaseDistribution) -> str:
    """A drawn value as text. A fraction keeps three digits, and more in a narrow range such as 0.99 to 0.999."""
    if isinstance(distribution, FloatDistribution):
        low, high = distribution.low, distribution.high
        digits = 3 + max(0, round(log10(max(-low, high) / (high - low))))
        value = np.clip(float(f"{value:.{digits}g}"), low, high)
    return str(value)


class Study:
    random_trials = 10  # the results that the sampler waits for

    def __init__(self, url: str | None, out: Path, name: str, space: Space) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        out.mkdir(parents=True, exist_ok=True)
        with refusing("cannot open the study's --storage", SQLAlchemyError, ImportError, RuntimeError, ValueError):
            storage = optuna.storages.RDBStorage(url or f"sqlite:///{out}/study.db")
        self.study = optuna.create_study(storage=storage, study_name=name, direction="maximize", load_if_exists=True)
        self.space = space
        self.table = out / "trials.csv"

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states)

    def finished_trials(self) -> list[FrozenTrial]:
        return self.trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)

    def flags(self, trial: Trial | FrozenTrial) -> dict[str, str]:
        return {flag: as_text(trial.params[flag], distribution) for flag, distribution in self.space.items()}

    def count_trials(self, wanted: int) -> int:
        """How many trials to do. If that many cover all combinations, each of them is queued once."""
        lists = {flag: getattr(distribution, "choices", []) for flag, distribution in self.space.items()}
        if not 0 < prod(map(len, lists.values())) <= wanted:
            return wanted
        for point in grid(lists):
            self.study.enqueue_trial(point, skip_if_exists=True)
        return len(self.study.trials)

    def next_trials(self, count: int) -> list[Trial]:
        """Those that an interrupted search left running, unless a kill came between their draws, and then new ones."""
        running = [trial for trial in self.trials(TrialState.RUNNING) if len(trial.params) == len(self.space)]
        trials = [Trial(self.study, trial._trial_id) for trial in running[:count]]
        while len(trials) < count:
            # With one seed for all, a repeat after a kill would draw the first trials again.
            seed = len(self.finished_trials()) + len(trials)
            self.study.sampler = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=self.random_trials, constant_liar=True
            )
            trials.append(self.study.ask(self.space))
        return [trial for trial in trials if not self.finish_if_repeat(trial)]

    def finish_if_repeat(self, trial: Trial) -> bool:
        """A trial with the flags of an earlier one ends as that did, without being run."""
        for earlier in self.finished_trials():
            if self.flags(earlier) == self.flags(trial):
                self.finish(trial, earlier.state, "repeated", f"trial {earlier.number} had these flags", earlier.value)
                return True
        return False

    def judge(self, trial: Trial, scores: list[float], is_complete: bool) -> bool:
        """End a trial with these scores at its stages, if it is complete or poor. Return whether it has ended.

        Optuna's pruners judge a trial by its best stage, so a good first environment would excuse all others.
        """
        stage = len(scores) - 1
        complete = [other.intermediate_values for other in self.trials(TrialState.COMPLETE)]
        others = [values[stage] for values in complete if stage in values]
        is_poor = len(others) >= STARTUP_TRIALS and scores[stage] < np.quantile(others, PRUNE_QUANTILE)
        if not (is_complete or is_poor):
            return False
        for step, score in enumerate(scores):
            if isfinite(score):
                trial.report(score, step)
        if not is_complete:
            self.finish(trial, TrialState.PRUNED, "pruned", f"score {score:.4g} at stage {stage + 1}")
        elif isfinite(score):
            self.finish(trial, TrialState.COMPLETE, "complete", score=score)
        else:
            self.finish(trial, TrialState.FAIL, "failed", "a run has no finite score, or no episode in its last fifth")
        return True

    def finish(self, trial: Trial, state: TrialState, outcome: str, why: str = "", score: float | None = None) -> None:
        trial.set_user_attr("outcome", outcome)
        trial.set_user_attr("why", why)
        self.study.tell(trial, score if state == TrialState.COMPLETE else None, state)
        self.write_table()
        flags = shlex.join(as_words(self.flags(trial)))
        say(f"trial {trial.number} {outcome}: {flags}: {why or f'score {score:.4g}'}")

    def write_table(self) -> None:
        rows = []
        for trial in self.finished_trials():
            score = trial.value if trial.state == TrialState.COMPLETE else None
            attributes = trial.user_attrs
            rows.append([trial.number, attributes["outcome"], score, *self.flags(trial).values(), attributes["why"]])
        write_csv(self.table, ["trial", "outcome", "score", *self.space, "why"], rows)

    def best_flags(self) -> dict[str, str]:
        self.write_table()  # Another study may have written it last.
        require(self.trials(TrialState.COMPLETE), "no trial has a score: trials.csv says why")
        best = self.study.best_trial
        print(f"Trial {best.number} has the best score, {best.value:.4g}. The best of many is overrated.")
        return self.flags(best)
