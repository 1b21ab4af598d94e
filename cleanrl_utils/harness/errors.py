"""Mistakes that end in a message, and not in a traceback."""

from cleanrl_utils.harness.system.errors import Diverged, UserError, require  # noqa: F401
