"""Choosing the device, and compiling for it."""

import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from importlib.metadata import distributions
from typing import Any

import jax

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.system.compile_cache import keep_compiled_programs
from cleanrl_utils.harness.system.cores import usable_cores
from cleanrl_utils.harness.system.lapack import without_batched_lapack

CPU_TRICKS = ContextVar("cpu_tricks", default=True)  # An export turns them off, since ONNX has only the plain formulas.


def use_cpu_tricks() -> bool:
    return jax.default_backend() == "cpu" and CPU_TRICKS.get()


def choose_device(args: RunArgs) -> None:
    """JAX reads these settings on its first use, so the first run in a process decides for the rest."""
    keep_compiled_programs()
    if args.num_seeds > 1 and args.spread_seeds:
        make_cpu_devices(min(args.num_seeds, len(usable_cores())))
    if args.deterministic:
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true"
    if not args.cuda:
        jax.config.update("jax_platforms", "cpu")
        require(jax.default_backend() == "cpu", "--no-cuda comes too late: this process uses the GPU already")
    elif not asked_for_cpu():
        for plugin in ("jax-cuda12-plugin", "jax-cuda13-plugin"):
            fell_back = any(distributions(name=plugin)) and jax.default_backend() == "cpu"
            fix = "see JAX's message above and check the driver, or pass --no-cuda"
            require(not fell_back, f"{plugin} is installed, but JAX fell back to the CPU: {fix}")


def make_cpu_devices(count: int) -> None:
    """JAX takes all cores as one device, on which a small network keeps only one busy. The user's own count stands."""
    is_set = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in os.getenv("XLA_FLAGS", "")
    if not is_set:
        with suppress(RuntimeError):  # JAX has made its devices already.
            jax.config.update("jax_num_cpu_devices", count)


def asked_for_cpu() -> bool:
    return jax.config.values["jax_platforms"] == "cpu"


def run_once(f: Callable[[], Any]) -> Any:
    """`f()`, compiled in one piece but without optimisation, which would take longer than it saves."""
    return jax.jit(without_batched_lapack(f), compiler_options={"xla_backend_optimization_level": 0})()


def jit_convolutions(f: Callable, **kwargs: Any) -> Callable:
    """`jax.jit`, with a CPU's widest vectors, and its convolutions left to Eigen: YNNPACK is slower at these sizes."""
    uses = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    options = {"xla_cpu_experimental_ynn_fusion_type": uses, "xla_cpu_prefer_vector_width": 512}
    return jax.jit(f, compiler_options=options if jax.default_backend() == "cpu" else {}, **kwargs)
