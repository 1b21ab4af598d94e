"""Compiling for the device, outside `run.jit`."""

from cleanrl_utils.harness.system.device import jit_convolutions  # noqa: F401
