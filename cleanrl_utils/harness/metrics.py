"""From what compiled code returns to the numbers of each seed."""

from typing import Any

import numpy as np

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.loops import Metrics, Total


def read_metrics(metrics: Metrics, num_seeds: int) -> list[dict[str, float]]:
    """The numbers to log for each seed."""

    def for_seeds(x: Any) -> list[float]:
        numbers = np.asarray(x).ravel().tolist()
        return numbers * num_seeds if len(numbers) == 1 else numbers

    scalars: list[dict[str, float]] = [{} for _ in range(num_seeds)]
    for tag, metric in metrics.items():
        amounts = for_seeds(metric.amount if isinstance(metric, Total) else metric)
        counts = for_seeds(metric.times) if isinstance(metric, Total) else [1] * num_seeds
        require(len(amounts) == num_seeds, f"the metric {tag} is an array, and a curve needs one number")
        for own, amount, count in zip(scalars, amounts, counts, strict=True):
            if count:
                own[tag] = amount / count
    return scalars
