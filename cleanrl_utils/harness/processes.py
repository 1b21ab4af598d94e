"""One run on several devices, which may belong to several processes. Process 0 alone writes the run folder."""

import dataclasses
import os
import re
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all, process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.storage.args import training_flag_names
from cleanrl_utils.harness.storage.pytrees import data_to_key, key_to_data
from cleanrl_utils.harness.system.errors import check_range, flag, require
from cleanrl_utils.harness.training.seeds import env_seeds

ALIKE = PartitionSpec()  # an array that each device has whole
SPLIT = PartitionSpec("devices")  # an array that each has a part of


def check_process_args(args: Any) -> None:
    check_range(args, 1, float("inf"), "num_devices", "num_processes")
    check_range(args, 0, args.num_processes - 1, "process_id")
    require((args.num_processes > 1) == bool(args.coordinator), "--coordinator and --num-processes go together")
    require(re.fullmatch(r".+:\d+", args.coordinator or "any:0"), "--coordinator takes IP:PORT")
    least = args.batch_size * (args.num_devices or 1)
    require(args.total_timesteps >= least, f"--total-timesteps must be at least {least}, a batch on each device")


def join_processes(args: Any) -> None:
    """Meet the other processes, if there are any. From then on, JAX ends them all within a minute of one's death."""
    options: dict[str, Any] = {"heartbeat_timeout_seconds": 30, "shutdown_timeout_seconds": 20}
    jax.config.update("jax_enable_preemption_service", False)  # The run handles SIGTERM.
    if args.coordinator:
        options |= {"coordinator_bind_address": args.coordinator, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(args.coordinator, args.num_processes, args.process_id, **options)
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        jax.distributed.initialize(**options)


def make_mesh(num_devices: int | None) -> Mesh:
    """The devices in a row, process by process."""
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    count = num_devices or len(devices)
    require(count <= len(devices), f"--num-devices is {count}, and JAX finds {len(devices)}")
    require(count == len(devices) or jax.process_count() == 1, "several processes use all devices: drop --num-devices")
    require(len(devices) == jax.local_device_count() * jax.process_count(), "all processes need equally many devices")
    return Mesh(devices[:count], ("devices",))


def open_mesh(run: TrainingRun) -> Mesh:
    """The run's devices. Its folder records their number, which shapes training, and not where the processes met."""
    args: Any = run.args
    mesh = make_mesh(1 if args.eval_only else args.num_devices)
    if not args.eval_only:
        run.args = dataclasses.replace(args, num_devices=mesh.size, coordinator=None, num_processes=1, process_id=0)
        for folder in run.folders:
            folder.args = run.args
    require_same_flags(run.args)
    return mesh


def require_same_flags(args: Any) -> None:
    """Or the processes' weights would drift apart unnoticed."""
    for name in training_flag_names(args):
        checksum = np.uint32(zlib.crc32(repr(getattr(args, name)).encode()))
        require(not np.ptp(process_allgather(checksum)), f"the processes differ in {flag(name)}")


def device_env_seeds(run: TrainingRun, mesh: Mesh, count: int) -> list[list[int]]:
    """The seeds of `count` environments for each device of this process."""
    step = int(broadcast_one_to_all(np.uint32(run.step)))
    seeds = env_seeds(run.args.seed, "train", step, mesh.size * count)
    return np.reshape(seeds, (jax.process_count(), -1, count))[jax.process_index()].tolist()


def start_together(run: TrainingRun, mesh: Mesh, state: Any, envs: Any) -> Any:
    """`run.start` in process 0, and its state on every device."""
    state = jax.device_get(state)
    if jax.process_index() == 0:
        state = run.start(state, envs)
    everywhere = spread(broadcast_one_to_all(jax.tree.map(key_to_data, state)), mesh, ALIKE)
    return jax.tree.map(data_to_key, state, everywhere)


def spread(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """This process's arrays, as their share of arrays on all the devices."""
    return jax.tree.map(partial(jax.make_array_from_process_local_data, NamedSharding(mesh, spec)), tree)


def one_each(trees: list[Any], mesh: Mesh) -> Any:
    """A tree of arrays for each device of this process, as one tree that is split over all the devices."""
    return spread(jax.tree.map(lambda *parts: np.concatenate(parts), *trees), mesh, SPLIT)


def local(tree: Any) -> Any:
    """One device's copy of what is alike on all."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


def iterations_together(run: TrainingRun, batch_size: int) -> Iterator[np.float32]:
    """`run.iterations`, in step in all the processes."""
    return map(np.float32, lead(run, batch_size) if jax.process_index() == 0 else follow(run))


def lead(run: TrainingRun, batch_size: int) -> Iterator[float]:
    """`run.iterations` for process 0, which tells the others of each, and of its exit status at the end."""
    try:
        for remaining in run.iterations(batch_size):
            _, signals = process_allgather(np.array([remaining, 0.0])).T
            run.stop_request.number = int(signals.max()) or run.stop_request.number
            yield remaining
    except SystemExit as stop:
        process_allgather(np.array([0.0, stop.code]))
        raise
    process_allgather(np.zeros(2))


def follow(run: TrainingRun) -> Iterator[float]:
    """The same for the other processes. They pass a signal on to process 0, which needs them until it has saved."""
    run.stop_request.listen()
    while True:
        remaining, status = process_allgather(np.array([0.0, run.stop_request.number]))[0].tolist()
        if status:
            sys.exit(int(status))
        if not remaining:
            return
        yield remaining
