"""Choosing the device, compiling for it, and what fits on it."""

import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax._src import compilation_cache

from cleanrl_utils.harness.system.errors import require
from cleanrl_utils.harness.system.jaxprs import without_batched_lapack
from cleanrl_utils.harness.system.machine import THREADS, check_room, count_cores, ram_left, usable_cores

# An export turns them off, since ONNX has only the plain formulas. A script's call of `conv` could not say so.
CPU_TRICKS = ContextVar("cpu_tricks", default=True)
HEADROOM = 600_000_000  # bytes, for compiling and for writing a checkpoint
WIDE_VECTORS = "--xla_cpu_prefer_vector_width=512"  # bits. By itself, XLA uses half of AVX-512.
DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
if jax.__version_info__ < (0, 11):  # Or a scatter takes its indices one at a time. Later versions always sort them.
    DETERMINISTIC += " --xla_gpu_enable_scatter_determinism_expander=true"
read_program = compilation_cache.get_executable_and_time


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def use_cpu_tricks() -> bool:
    return is_cpu() and CPU_TRICKS.get()


def choose_device(args: Any) -> None:
    """JAX reads these settings on its first use, so the first run in a process decides for the rest."""
    settings = jax.config.values
    # JAX 0.9 prints false errors about the CPU for each program that it reads back.
    if settings["jax_compilation_cache_dir"] is None and jax.__version_info__ >= (0, 10):
        keep_compiled_programs(platformdirs.user_cache_path("cleanrl-jax"))
    compilation_cache.get_executable_and_time = read_or_discard  # type: ignore[assignment]
    if count_cores() < len(usable_cores()):
        os.environ[THREADS] = str(count_cores())
    flags = os.getenv("XLA_FLAGS", "")
    has_count = settings["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in flags
    if args.num_seeds > 1 and args.spread_seeds and not has_count:
        # JAX takes all cores as one device, on which a small network keeps only one busy.
        with suppress(RuntimeError):  # It has made its devices already.
            jax.config.update("jax_num_cpu_devices", min(args.num_seeds, count_cores()))
    for ours in (WIDE_VECTORS, DETERMINISTIC * args.deterministic):
        if ours not in flags:  # The cache of programs goes by this text.
            flags = os.environ["XLA_FLAGS"] = f"{ours} {flags}"  # The user's own come last, and win.
    if not args.cuda:
        jax.config.update("jax_platforms", "cpu")
        require(is_cpu(), "--no-cuda comes too late: this process uses the GPU already")
    elif settings["jax_platforms"] != "cpu":
        for plugin in ("jax-cuda12-plugin", "jax-cuda13-plugin"):
            fix = "see JAX's message above and check the driver, or pass --no-cuda"
            fell_back = any(distributions(name=plugin)) and is_cpu()
            require(not fell_back, f"{plugin} is installed, but JAX fell back to the CPU: {fix}")


def keep_compiled_programs(folder: Path) -> None:
    """So that a repeated command starts sooner."""
    with suppress(OSError):  # With a home that cannot be written, every run compiles.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.name != "posix" or is_private(folder):  # Windows keeps each user's cache folder private.
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", 100_000_000)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
            # A full disk leaves a program without its time of use. JAX 0.10 would then never store another.
            names = set(os.listdir(folder))
            for missing in {name.replace("-cache", "-atime") for name in names} - names:
                (folder / missing).touch()


def read_or_discard(key: str, *others: Any) -> Any:
    """JAX would warn of a torn program in every run, and never replace it. It has no public way to change that."""
    try:
        return read_program(key, *others)
    except Exception:
        Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache").unlink(missing_ok=True)
        return None, None


def is_private(folder: Path) -> bool:
    """Whoever can write a program there, or put another folder in its place, can run code as this user."""
    for parent in map(Path.stat, folder.resolve().parents):
        is_open = parent.st_mode & 0o1002 == 0o002  # to all, and not sticky
        if is_open or parent.st_uid not in (0, os.getuid()):
            return False
    own = folder.stat()
    return own.st_uid == os.getuid() and not own.st_mode & 0o022 and os.access(folder, os.W_OK)


def run_once(f: Callable[[], Any]) -> Any:
    """`f()`, compiled in one piece but without optimisation, which would take longer than it saves."""
    return jax.jit(without_batched_lapack(f), compiler_options={"xla_backend_optimization_level": 0})()


def jit_convolutions(f: Callable, **kwargs: Any) -> Callable:
    """`jax.jit`, with a CPU's widest vectors, and its convolutions left to Eigen: YNNPACK is slower at these sizes."""
    uses = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    options = {"xla_cpu_experimental_ynn_fusion_type": uses, "xla_cpu_prefer_vector_width": 512}
    return jax.jit(f, compiler_options=options if is_cpu() else {}, **kwargs)


def size_in_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def check_fits(what: str, total: int, fix: str) -> None:
    """For arrays of `total` bytes, in RAM and on the device."""
    needs = f"{what} takes {total / 1e9:,.1f} GB and needs"
    check_room(needs, total + min(total, HEADROOM), ram_left(), fix)
    if stats := jax.devices()[0].memory_stats():  # A CPU has none.
        fix += ", or let JAX take more of the card than 75% with XLA_CLIENT_MEM_FRACTION=0.95"
        check_room(needs, total, (stats["bytes_limit"], "the device"), fix)
