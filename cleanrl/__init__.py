"""Reinforcement-learning scripts in JAX, one algorithm a file."""
