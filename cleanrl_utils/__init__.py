"""Tools that work across runs, such as `benchmark`, `plot` and `enjoy`. And `load_policy`, for programs."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "load_policy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cleanrl_utils.policies import load_policy  # only now, since the launcher and the plotter start without JAX

    return load_policy
