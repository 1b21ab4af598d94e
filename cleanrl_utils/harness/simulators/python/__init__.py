"""Gymnasium's and other Python environments. Nothing here imports JAX, since a copy may have a process of its own."""
