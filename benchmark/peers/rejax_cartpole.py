"""Rejax's PPO or PQN on gymnax's CartPole, at our sizes. Prints `clock STEP SECONDS` every 16 iterations."""

import argparse
import time
from typing import Any

import jax
import numpy as np
from rejax import PPO, PQN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=["ppo", "pqn"])
    parser.add_argument("--total-timesteps", type=int, required=True)
    parser.add_argument("--num-seeds", type=int, default=1)
    args = parser.parse_args()
    sizes = {"learning_rate": 2.5e-4, "num_envs": 4, "num_steps": 128, "num_minibatches": 4, "num_epochs": 4}
    if args.algorithm == "ppo":
        learner = PPO.create(env="CartPole-v1", agent_kwargs={"activation": "tanh"}, **sizes)
    else:  # Its two layers are always 64 wide.
        learner = PQN.create(env="CartPole-v1", td_lambda=0.65, max_grad_norm=10.0, **sizes)

    def advance(state: Any) -> Any:
        return jax.lax.fori_loop(0, 16, lambda _, state: learner.train_iteration(state), state)

    if args.num_seeds == 1:
        compiled, state = jax.jit(advance), learner.init_state(jax.random.PRNGKey(1))
    else:
        keys = jax.random.split(jax.random.PRNGKey(1), args.num_seeds)
        compiled, state = jax.jit(jax.vmap(advance)), jax.vmap(learner.init_state)(keys)
    while np.max(state.global_step) < args.total_timesteps:
        state = compiled(state)
        print("clock", int(np.max(state.global_step)), time.time())


if __name__ == "__main__":
    main()
