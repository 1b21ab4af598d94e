"""Keeping compiled programs on disk, so that a repeated command starts sooner."""

import os
from contextlib import suppress
from pathlib import Path

import jax
import platformdirs

MOST_BYTES = 100_000_000  # Past this, JAX deletes the programs that were used longest ago.
LEAST_SECONDS = 0.02  # of compiling, below which a program is not kept


def keep_compiled_programs() -> None:
    """In the user's cache folder, unless JAX has been given a place of its own."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = platformdirs.user_cache_path("cleanrl-jax")
    with suppress(OSError):  # With a home that cannot be written, every run compiles.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_private(folder):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", MOST_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", LEAST_SECONDS)


def is_private(folder: Path) -> bool:
    """Whoever can write a program there, or put another folder in its place, can run code as this user."""
    if os.name != "posix":  # Windows keeps each user's cache folder private.
        return True

    def is_safe_parent(status: os.stat_result) -> bool:
        is_sticky = status.st_mode & 0o1000  # Then no one can replace what another has put there.
        return status.st_uid in (0, os.getuid()) and bool(is_sticky or not status.st_mode & 0o002)

    own = folder.stat()
    is_own = own.st_uid == os.getuid() and not own.st_mode & 0o022 and os.access(folder, os.W_OK)
    return is_own and all(is_safe_parent(parent.stat()) for parent in folder.resolve().parents)
