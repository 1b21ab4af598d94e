"""The harness that scripts run on, the tools that work across runs, and `load_policy`, for programs."""

import pkgutil
from typing import Any

# A run folder has a copy of this file and of the harness, which its script finds first. This adds the installed tools.
__path__ = pkgutil.extend_path(__path__, __name__)


def __getattr__(name: str) -> Any:
    if name != "load_policy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cleanrl_utils.harness.training.policy import load_policy  # only now, since most tools start without JAX

    return load_policy
