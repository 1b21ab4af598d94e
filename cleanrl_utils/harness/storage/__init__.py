"""The run folder: its config, code, checkpoints and event files, in this format and in older ones."""
