"""Speed and memory with full buffers, which are filled directly since playing would take hours.

python -m benchmark.full_buffers     # about 4 minutes on 2 cores, and 9 GB
"""

import dataclasses
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import tyro

from benchmark.timing import timed
from cleanrl import ppg_procgen as ppg
from cleanrl import rainbow_atari as rainbow
from cleanrl import td3_continuous_action as td3
from cleanrl_utils.harness.system.device import jit_convolutions, run_once


def td3_speeds(buffer_size: int) -> Iterator[float]:
    """The steps per second of one iteration after another."""
    args = td3.Args(buffer_size=buffer_size, learning_starts=0)
    envs = td3.UnitEnvs(args, [1])
    actor = td3.make_network(args, envs)
    state, env_state = run_once(partial(td3.initialise, args, actor, envs))
    rows = jax.tree.map(lambda x: jnp.array(np.random.default_rng(0).random(x.shape), x.dtype), state.buffer.rows)
    state = state._replace(buffer=td3.ReplayBuffer(rows, jnp.int32(buffer_size)))
    compiled = jax.jit(partial(td3.play_and_learn, args, actor, envs), donate_argnums=0)
    for step in range(0, args.total_timesteps, args.num_steps):
        start = time.monotonic()
        state, env_state, *_ = jax.block_until_ready(compiled(state, env_state, step))
        yield args.num_steps / (time.monotonic() - start)


def full_rainbow_buffer(args: rainbow.Args, obs: jax.Array) -> rainbow.PrioritisedBuffer:
    """Its random priorities are set 100 at a time, since a call compares each of its slots with every other."""
    buffer = rainbow.PrioritisedBuffer.empty(args, obs)
    frames = jax.tree.map(jnp.ones_like, buffer.frames)._replace(earlier=buffer.frames.earlier + 3)
    slots = jnp.arange(args.buffer_size).reshape(-1, 100)
    priority = jax.random.uniform(jax.random.key(0), slots.shape, minval=0.1)
    buffer = jax.lax.fori_loop(0, len(slots), lambda i, buffer: buffer.prioritise(slots[i], priority[i]), buffer)
    return buffer._replace(frames=frames)


def rainbow_batch_seconds(buffer_size: int) -> float:
    """The median time to draw a batch by priority, and to gather its frames."""
    args = rainbow.Args(buffer_size=buffer_size)

    @jax.jit
    def batch(buffer: rainbow.PrioritisedBuffer, seed: int) -> rainbow.NStepTransition:
        slots, _ = buffer.priorities.draw(jax.random.key(seed), args.batch_size)
        return buffer.n_step_transitions(args, slots)

    buffer = jax.jit(partial(full_rainbow_buffer, args))(jnp.zeros((1, 4, 84, 84), jnp.uint8))
    seconds = []
    for seed in range(500):
        start = time.monotonic()
        jax.block_until_ready(batch(buffer, seed))
        seconds.append(time.monotonic() - start)
    return float(np.median(seconds))


def checkpoint_peak_gigabytes() -> list[float]:
    """Of a run that writes two checkpoints with a buffer of 2 GB, and of one that resumes it."""
    command = [sys.executable, "-m", "cleanrl.dqn", "--buffer-size=5e7", "--checkpoint-interval=0", "--eval-episodes=1"]
    with tempfile.TemporaryDirectory() as folder:
        runs = [timed([*command, f"--run-dir={folder}", f"--total-timesteps={steps}"]) for steps in (200, 300)]
    return [megabytes / 1000 for _, megabytes, _ in runs]


def ppg_peak_gigabytes() -> float:
    """Over two iterations of the policy phase at the defaults, and an auxiliary epoch on 16 of the 2,048 rollouts."""
    args = ppg.Args()
    envs, agent = ppg.ScaledEnvs(args, list(range(args.num_envs))), ppg.Agent(15, args.dual_network)
    rollouts = ppg.Rollouts.empty(args, envs.first_obs)
    rollouts.obs.fill(1)
    state = run_once(partial(ppg.initialise, args, agent, envs))
    env_state, iterate = envs.begin(state.moments), jit_convolutions(partial(ppg.iterate, args, agent, envs))
    for i in range(2):
        state, env_state, _, metrics, new = iterate(state, env_state, 1.0)
        rollouts.store(i, new)
    auxiliary_phase = ppg.AuxiliaryPhase(dataclasses.replace(args, e_auxiliary=1), agent)
    auxiliary_phase(state, ppg.Rollouts(*(field[:16] for field in rollouts)), metrics["charts/learning_rate"])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main(parts: tuple[str, ...] = ("checkpoint", "td3", "ppg", "rainbow")) -> None:
    if "checkpoint" in parts:
        writing, resuming = checkpoint_peak_gigabytes()
        print(
            f"DQN with a buffer of 2 GB: a peak of {writing:.2f} GB, and {resuming:.2f} resumed; the goal is under 3.2"
        )
    if "td3" in parts:
        small, large = np.median(list(islice(zip(td3_speeds(10_000), td3_speeds(1_000_000), strict=True), 20)), axis=0)
        print(f"TD3 on Hopper: {small:.0f} steps/s with 10,000 transitions, and {large:.0f} with 1,000,000")
    if "ppg" in parts:
        print(f"PPG on starpilot: a peak of {ppg_peak_gigabytes():.1f} GB; the goal is under 9")
    if "rainbow" in parts:
        small, large = (1000 * rainbow_batch_seconds(size) for size in (10_000, 1_000_000))
        print(
            f"Rainbow: a batch in {small:.2f} ms from 10,000, and {large:.2f} from 1,000,000; the goal is under twice"
        )


if __name__ == "__main__":
    tyro.cli(main)
