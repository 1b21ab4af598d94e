"""The run folder: its config, checkpoints and event files, in this format and in older ones."""
