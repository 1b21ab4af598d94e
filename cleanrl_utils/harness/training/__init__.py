"""The parts of a run: many seeds, logs, evaluations, replays, loaded agents, data sets, tracking and uploads."""
