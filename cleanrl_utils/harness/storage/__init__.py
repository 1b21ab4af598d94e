"""The run folder: its flags, experiment, code, checkpoints and event files, in this format and in older ones."""
