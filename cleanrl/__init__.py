"""Single-file reinforcement-learning scripts. Each stands alone, and none imports another."""
