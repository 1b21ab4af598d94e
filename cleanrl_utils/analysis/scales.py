"""Put the scores of different environments on one scale."""

import csv
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from cleanrl_utils.analysis.experiments import Experiment
from cleanrl_utils.analysis.stats import smooth
from cleanrl_utils.harness.errors import UserError

Normalisation = Literal["range", "human", "none"]

AXIS_LABELS = {"range": "normalised score", "human": "human-normalised score", "none": "score"}
MEANINGS = {
    "range": "0 is the lowest level of any run's curve in that environment, and 1 is the best final score there",
    "human": "0 is random play and 1 is human play",
    "none": "they are not normalised",
}
UNITS = {
    "range": "normalised scores (0 is an environment's lowest level, 1 its best run)",
    "human": "human-normalised scores (0 is random play, 1 human play)",
    "none": "raw scores",
}


class Scale(NamedTuple):
    """The scores that count as 0 and as 1."""

    zero: Any
    one: Any

    def normalise(self, scores: np.ndarray) -> np.ndarray:
        return (scores - self.zero) / (self.one - self.zero)


def atari_scale(env_id: str) -> Scale:
    game = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", env_id)
    lines = Path(__file__).with_name("atari_scores.csv").read_text("utf-8").splitlines()
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        if row["game"] == game:
            return Scale(float(row["random"]), float(row["human"]))
    raise UserError(f"--normalise human knows the 57 usual Atari games, and {env_id} is none of them")


def scale(kind: Normalisation, env_id: str, experiments: list[Experiment], last: int) -> Scale:
    if kind == "none":
        return Scale(0.0, 1.0)
    if kind == "human":
        return atari_scale(env_id)
    experiments = [experiment for experiment in experiments if env_id in experiment.runs]
    scores = [score for experiment in experiments for score in experiment.scores(env_id, last)]
    lowest_levels = [smooth(run.log.steps, run.log.values)[1].min() for e in experiments for run in e.runs[env_id]]
    low = min(scores + lowest_levels)
    high = max(scores)
    return Scale(low, high if high > low + 1e-9 * abs(low) else low + 1)
