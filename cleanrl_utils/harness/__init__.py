"""What a paper's method section would not mention. Scripts import the modules at this level, and no subfolder.

No `__init__.py` here imports anything, so that the launcher and the plotter can start without JAX.
"""
