"""Metrics that are more than a number. `run.log` takes them, and so does `run.record` from a compiled iteration."""

from cleanrl_utils.harness.training.metrics import Histogram, Image  # noqa: F401
