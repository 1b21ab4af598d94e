"""A trial's score over its environments and seeds, at each stage of its training."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cleanrl_utils.analysis.experiments import Experiment
from cleanrl_utils.analysis.logs import read_log
from cleanrl_utils.analysis.stats import smooth
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.storage.config import read_config
from cleanrl_utils.launch.jobs import Job

STAGES = 4  # of each run, at which a trial can be pruned


class Scale(NamedTuple):
    zero: float  # the score that counts as 0
    unit: float  # how much more counts as 1


def read_targets(words: Sequence[str], env_ids: Sequence[str]) -> dict[str, Scale]:
    scales = {}
    for word in words:
        env_id, _, ends = word.rpartition("=")
        require(env_id in env_ids, f"--target-scores {word}: write ID=ZERO:ONE, with one of the --env-ids")
        try:
            zero, one = map(float, ends.split(":"))
        except ValueError:
            raise UserError(f"--target-scores {word}: write ID=ZERO:ONE, with two numbers") from None
        require(math.isfinite(one - zero) and one != zero, f"--target-scores {word}: give two different finite numbers")
        scales[env_id] = Scale(zero, one - zero)
    return scales


def scale_from(defaults: Experiment, env_id: str, last: int) -> Scale:
    """The unit is the largest absolute level of the defaults' curves. Their rise would be 0 if they learn nothing."""
    require(env_id in defaults.runs, f"the command as it stands has no score in {env_id}: fix that first")
    size = max(np.abs(smooth(run.log.steps, run.log.values)[1]).max() for run in defaults.runs[env_id])
    return Scale(defaults.scores(env_id, last).mean(), size or 1.0)


class Objective(NamedTuple):
    tag: str
    last: int
    scales: dict[str, Scale]  # by environment, in the order in which they are run

    def run_scores(self, job: Job) -> list[float]:
        """At each stage that the run has passed, or NaN where it had logged no value yet.

        A finished run has passed them all. If it stopped early, its last values stand for the later stages.
        """
        finished = job.finished  # Asked first, so that the log that is read is not older than the answer.
        log = read_log(job.folder, self.tag)
        if not log.tags:
            return [math.nan] * STAGES if finished else []
        budget = read_config(job.folder)["flags"]["total_timesteps"]
        stage_ends = [budget * stage / STAGES for stage in range(1, STAGES)] + [math.inf]
        scores = []
        for end in stage_ends:
            if finished or end <= log.last_step:
                values = log.values[log.steps <= end]
                scores.append(values[-self.last :].mean() if len(values) else math.nan)
        return scores

    def scores(self, jobs: dict[str, list[Job]]) -> list[float]:
        """The trial's score at each stage, through one environment after another: the mean over those so far."""
        found: list[float] = []
        finals: list[float] = []
        for env_id, scale in self.scales.items():
            stages = zip(*map(self.run_scores, jobs[env_id]), strict=False)  # as far as all seeds have come
            scaled = [(np.mean(seeds) - scale.zero) / scale.unit for seeds in stages]
            found += [float(np.mean([*finals, score])) for score in scaled]
            if len(scaled) < STAGES:
                break
            finals.append(scaled[-1])
        return found
