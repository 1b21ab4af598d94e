"""An Optuna study: its search space, which trials to run next, and the outcome of each."""

import math
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, Trial, TrialState
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError
from tqdm import tqdm

from cleanrl_utils.analysis.tables import write_csv
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.launch import sweeps

KINDS = ("uniform", "log", "int", "logint")
STARTUP_TRIALS = 5  # No trial is pruned until this many are complete.
PRUNE_QUANTILE = 0.25  # of the complete trials. Early scores are too noisy to prune at the median.


def read_distribution(flag: str, values: list[str]) -> BaseDistribution:
    """What `--search` asks for this flag."""
    where = f"--search {flag}={','.join(values)}"
    forms = f"{where}: write a list such as 32,64, or KIND:LOW:HIGH with a kind of {', '.join(KINDS)}"
    if len(values) > 1:
        require(not any(re.match(rf"({'|'.join(KINDS)}):", value) for value in values), forms)
        return CategoricalDistribution(values)
    kind, *ends = values[0].split(":")
    require(kind in KINDS, forms)
    try:
        low, high = map(float, ends)
    except ValueError:
        raise UserError(f"{where}: write {kind}:LOW:HIGH, with two numbers") from None
    require(math.isfinite(high - low) and low < high, f"{where}: LOW must be below HIGH, and both finite")
    log = kind.startswith("log")
    require(low > 0 or not log, f"{where}: a logarithmic range must start above 0")
    if kind in ("uniform", "log"):
        return FloatDistribution(low, high, log=log)
    require(low.is_integer() and high.is_integer(), f"{where}: LOW and HIGH must be whole numbers")
    return IntDistribution(int(low), int(high), log=log)


def as_text(value: Any, distribution: BaseDistribution) -> str:
    """A drawn value as text. A fraction keeps three digits, and more in a narrow range such as 0.99 to 0.999."""
    if not isinstance(distribution, FloatDistribution):
        return str(value)
    low = distribution.low
    high = distribution.high
    digits = 3 + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
    return str(min(max(float(f"{value:.{digits}g}"), low), high))


def open_storage(url: str | None, out: Path) -> optuna.storages.RDBStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.storages.RDBStorage(url or str(URL.create("sqlite", database=str(out.absolute() / "study.db"))))
    except (SQLAlchemyError, ImportError, RuntimeError, ValueError) as error:
        raise UserError(f"cannot open the study's --storage: {str(error).splitlines()[0]}") from error


class Study:
    def __init__(self, storage: optuna.storages.BaseStorage, name: str, space: dict[str, BaseDistribution]) -> None:
        self.storage = storage
        self.space = space
        self.study = optuna.create_study(storage=storage, study_name=name, direction="maximize", load_if_exists=True)

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states)

    def finished_trials(self) -> list[FrozenTrial]:
        return self.trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)

    def flags(self, trial: Trial | FrozenTrial) -> dict[str, str]:
        return {flag: as_text(trial.params[flag], self.space[flag]) for flag in self.space}

    def count_trials(self, wanted: int) -> int:
        """How many trials to do. If that many cover all combinations, each of them is queued once."""
        lists = {k: list(map(str, v.choices)) for k, v in self.space.items() if isinstance(v, CategoricalDistribution)}
        if len(lists) < len(self.space) or sweeps.grid_size(lists) > wanted:
            return wanted
        for point in sweeps.grid(lists):
            self.study.enqueue_trial(point, skip_if_exists=True)
        return len(self.finished_trials()) + len(self.trials(TrialState.RUNNING, TrialState.WAITING))

    def next_trials(self, count: int) -> list[Trial]:
        """Those that an interrupted search left running, and then new ones."""
        study_id = self.storage.get_study_id_from_name(self.study.study_name)
        numbers = [trial.number for trial in self.trials(TrialState.RUNNING)][:count]
        trials = [Trial(self.study, self.storage.get_trial_id_from_study_id_trial_number(study_id, n)) for n in numbers]
        for trial in trials:
            for flag, distribution in self.space.items():
                suggest(trial, flag, distribution)  # A kill may have come between the draws.
        while len(trials) < count:
            # With one seed for all, a repeat after a kill would draw the first trials again.
            seed = len(self.finished_trials()) + len(trials)
            self.study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
            trials.append(self.study.ask(self.space))
        return [trial for trial in trials if not self.finish_if_repeat(trial)]

    def finish_if_repeat(self, trial: Trial) -> bool:
        """A trial with the flags of an earlier one ends as that did, without being run."""
        for earlier in self.finished_trials():
            if self.flags(earlier) == self.flags(trial):
                self.finish(trial, earlier.state, "repeated", f"trial {earlier.number} had these flags", earlier.value)
                return True
        return False

    def finish(self, trial: Trial, state: TrialState, outcome: str, why: str = "", score: float | None = None) -> None:
        trial.set_user_attr("outcome", outcome)
        trial.set_user_attr("why", why)
        self.study.tell(trial, score if state == TrialState.COMPLETE else None, state)
        flags = shlex.join(f"--{flag}={value}" for flag, value in self.flags(trial).items())
        tqdm.write(f"trial {trial.number} {outcome}: {flags}: {why or f'score {score:.4g}'}")
        sys.stdout.flush()

    def fail(self, trial: Trial, outcome: str, why: str) -> None:
        self.finish(trial, TrialState.FAIL, outcome, why)

    def complete(self, trial: Trial, scores: list[float]) -> None:
        self.report(trial, scores)
        self.finish(trial, TrialState.COMPLETE, "complete", score=scores[-1])

    def report(self, trial: Trial, scores: list[float]) -> None:
        known = self.study.get_trials(deepcopy=False)[trial.number].intermediate_values
        for stage, score in enumerate(scores):
            if stage not in known and math.isfinite(score):
                trial.report(score, stage)

    def prune_if_poor(self, trial: Trial, scores: list[float]) -> bool:
        """Optuna's pruners judge a trial by its best stage, so a good first environment would excuse all others."""
        stage = len(scores) - 1
        complete = [other.intermediate_values for other in self.trials(TrialState.COMPLETE)]
        others = [values[stage] for values in complete if stage in values]
        if len(others) < STARTUP_TRIALS or not scores[stage] < np.quantile(others, PRUNE_QUANTILE):
            return False
        self.report(trial, scores)
        self.finish(trial, TrialState.PRUNED, "pruned", f"score {scores[stage]:.4g} at stage {stage + 1}")
        return True

    def best(self) -> FrozenTrial:
        require(self.trials(TrialState.COMPLETE), "no trial has a score: trials.csv says why")
        return self.study.best_trial

    def write(self, path: Path) -> None:
        rows = []
        for trial in self.finished_trials():
            score = trial.value if trial.state == TrialState.COMPLETE else None
            attributes = trial.user_attrs
            rows.append([trial.number, attributes["outcome"], score, *self.flags(trial).values(), attributes["why"]])
        write_csv(path, ["trial", "outcome", "score", *self.space, "why"], rows)


def suggest(trial: Trial, flag: str, distribution: BaseDistribution) -> None:
    """Draw a value, unless the trial has one."""
    if isinstance(distribution, CategoricalDistribution):
        trial.suggest_categorical(flag, distribution.choices)
    elif isinstance(distribution, IntDistribution):
        trial.suggest_int(flag, distribution.low, distribution.high, log=distribution.log)
    elif isinstance(distribution, FloatDistribution):
        trial.suggest_float(flag, distribution.low, distribution.high, log=distribution.log)
