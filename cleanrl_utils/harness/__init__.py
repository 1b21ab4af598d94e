"""All that a script imports from this repository: what a paper's method section would not mention.

This file imports nothing, so that the tools can use `errors`, `spelling`, `identity` and `config` without JAX.
"""
