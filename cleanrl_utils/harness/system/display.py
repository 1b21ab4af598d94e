"""Drawing on a machine that has no display."""

import ctypes.util
import os
import sys


def draw_without_display() -> bool:
    """Tell pygame and MuJoCo to, before they are imported. Returns whether MuJoCo has what it needs for that."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if sys.platform != "linux":
        return True
    has_egl = bool(ctypes.util.find_library("EGL"))
    if has_egl:
        os.environ.setdefault("MUJOCO_GL", "egl")
    return has_egl
