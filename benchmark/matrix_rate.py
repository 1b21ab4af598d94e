"""How fast SimbaV2 would be on dog-stand if it did nothing but matrix products, at this machine's best rate.

Each step makes as many multiply-adds as one update does. Prints `clock STEP SECONDS` as it goes.
"""

import time
from typing import Any

import jax
import jax.numpy as jnp
import tyro

from cleanrl import simbav2_continuous_action as simba

CRITIC_PASSES = 6  # the target's; forward and two backward for its own loss; forward and one backward for the actor's
ACTOR_PASSES = 4  # forward and two backward for its own loss, and forward for the target


def count_weights(params: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(params) if x.ndim == 2)


def main(total_timesteps: int) -> None:
    args = simba.Args(env_id="dm_control/dog-stand-v0", buffer_size=1)
    envs = simba.Envs(args, [1])
    state, _ = jax.eval_shape(lambda: simba.initialise(args, simba.make_network(args, envs), envs))
    per_row = CRITIC_PASSES * count_weights(state.critics.params) + ACTOR_PASSES * count_weights(state.actor.params)
    rows = jnp.ones((args.batch_size, args.critic_width))
    weights = jnp.ones((args.critic_width, 4 * args.critic_width))  # the critic's largest, which stays in the cache
    multiply = jax.jit(jnp.dot)
    for step in range(1, total_timesteps + 1):
        for _ in range(round(per_row / weights.size)):
            multiply(rows, weights).block_until_ready()
        print("clock", step, time.time())


if __name__ == "__main__":
    tyro.cli(main)
