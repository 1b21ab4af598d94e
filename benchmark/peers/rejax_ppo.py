"""Rejax's PPO on its own JAX CartPole, at the sizes of ppo.py. Prints `clock STEP SECONDS` every 16 iterations."""

import argparse
import time

import jax
from rejax import PPO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--total-timesteps", type=int, required=True)
    args = parser.parse_args()
    ppo = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh"},
        learning_rate=2.5e-4,
        num_envs=4,
        num_steps=128,
        num_minibatches=4,
        num_epochs=4,
    )
    advance = jax.jit(lambda state: jax.lax.fori_loop(0, 16, lambda _, state: ppo.train_iteration(state), state))
    state = ppo.init_state(jax.random.PRNGKey(1))
    while state.global_step < args.total_timesteps:
        state = advance(state)
        print("clock", int(state.global_step), time.time())


if __name__ == "__main__":
    main()
