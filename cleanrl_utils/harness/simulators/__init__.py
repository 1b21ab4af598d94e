"""One adapter for each library of environments. Each gives a `Simulator`.

A copy of a Python environment may have a process of its own, so the modules that it needs do not import JAX.
"""
