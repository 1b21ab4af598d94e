"""The parts of the launcher, `cleanrl_utils.benchmark`: planning runs, and running them here or on Slurm."""
