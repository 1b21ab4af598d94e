"""Speed and memory with full buffers, which are filled directly since playing would take hours.

python -m benchmark.full_buffers     # about 3 minutes on 2 cores, and 9 GB
"""

import dataclasses
import resource
import time
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from cleanrl import ppg_procgen as ppg
from cleanrl import td3_continuous_action as td3
from cleanrl_utils.harness.device import jit_convolutions, run_once


def td3_speeds(buffer_size: int) -> Iterator[float]:
    """The steps per second of one iteration after another."""
    args = td3.Args(buffer_size=buffer_size, learning_starts=0)
    envs = td3.UnitEnvs(args, [1])
    actor = td3.Actor(envs.num_actions)
    state, env_state = run_once(partial(td3.initialise, args, actor, envs))
    rows = jax.tree.map(lambda x: jnp.array(np.random.default_rng(0).random(x.shape), x.dtype), state.buffer.rows)
    state = state._replace(buffer=td3.ReplayBuffer(rows, jnp.int32(buffer_size)))
    compiled = jax.jit(partial(td3.play_and_learn, args, actor, envs), donate_argnums=0)
    for step in range(0, args.total_timesteps, args.num_steps):
        start = time.monotonic()
        state, env_state, *_ = jax.block_until_ready(compiled(state, env_state, step))
        yield args.num_steps / (time.monotonic() - start)


def ppg_peak_gigabytes() -> float:
    """Over two iterations of the policy phase at the defaults, and an auxiliary epoch on 16 of the 2,048 rollouts."""
    args = ppg.Args()
    envs, agent = ppg.ScaledEnvs(args, list(range(args.num_envs))), ppg.Agent(15)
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


if __name__ == "__main__":
    in_turn = zip(range(20), td3_speeds(10_000), td3_speeds(1_000_000), strict=False)
    _, small, large = np.median(list(in_turn), axis=0)
    del in_turn
    print(f"TD3 on Hopper: {small:.0f} steps/s with 10,000 transitions, and {large:.0f} with 1,000,000")
    print(f"PPG on starpilot: a peak of {ppg_peak_gigabytes():.1f} GB; the goal is under 9")
