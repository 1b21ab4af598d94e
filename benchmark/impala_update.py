"""ppo_procgen.py's update alone, on minibatches of 256 random images. Prints `clock STEP SECONDS` as it goes."""

import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import tyro

from cleanrl import ppo_procgen as procgen
from cleanrl_utils.harness.system.device import jit_convolutions, run_once


def main(total_timesteps: int) -> None:
    args, agent = procgen.Args(num_envs=1, num_steps=256, num_minibatches=1, update_epochs=1), procgen.Agent(15)
    rng, valid = np.random.default_rng(0), np.ones((256, 1), bool)
    obs, noise = rng.integers(256, size=(256, 1, 64, 64, 3), dtype=np.uint8), rng.normal(size=(256, 1))
    rollout = procgen.Transition._make([obs, rng.integers(15, size=(256, 1)), noise - 3, noise, noise, *[valid] * 3])
    envs: Any = SimpleNamespace(first_obs=obs[0])
    state = run_once(partial(procgen.initialise, args, agent, envs))
    update = jit_convolutions(partial(procgen.update, args, agent))
    for step in range(256, total_timesteps + 1, 256):
        state, _ = jax.block_until_ready(update(state, rollout, noise, 1.0, state.key))
        print("clock", step, time.time())


if __name__ == "__main__":
    tyro.cli(main)
