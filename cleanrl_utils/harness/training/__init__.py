"""The parts of a `TrainingRun`: many seeds, logs, evaluations, the console, tracking and uploads."""
