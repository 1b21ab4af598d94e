"""Brax's PPO on one of its own tasks, with the flags of ppo_robot.py and a fixed learning rate.

Prints `clock STEP SECONDS` as it goes. With `--eval-episodes` it prints a row as in benchmark/results/scores instead.
"""

import argparse
import time
from functools import partial
from typing import Any

import jax
from brax import envs
from brax.training.agents.ppo import networks, train


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env-id", required=True)
    for name in ("total-timesteps", "num-envs", "num-steps", "num-unrolls", "num-minibatches", "update-epochs"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("learning-rate", "gamma"):
        parser.add_argument(f"--{name}", type=float, required=True)
    for name in ("hidden-sizes", "critic-sizes"):
        parser.add_argument(f"--{name}", type=int, nargs="+", required=True)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--eval-episodes", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    args = parse()
    sizes = {"policy_hidden_layer_sizes": args.hidden_sizes, "value_hidden_layer_sizes": args.critic_sizes}
    iterations = args.total_timesteps // (args.num_envs * args.num_steps)

    def clock(step: int, _: Any, params: Any) -> None:
        jax.block_until_ready(params)
        if not args.eval_episodes:
            print("clock", step, time.time())

    _, _, metrics = train.train(
        envs.get_environment(args.env_id.removeprefix("brax/")),
        num_timesteps=args.total_timesteps,
        episode_length=1000,
        num_envs=args.num_envs,
        unroll_length=args.num_steps // args.num_unrolls,
        batch_size=args.num_envs * args.num_unrolls // args.num_minibatches,
        num_minibatches=args.num_minibatches,
        num_updates_per_batch=args.update_epochs,
        learning_rate=args.learning_rate,
        discounting=args.gamma,
        max_grad_norm=1.0,
        entropy_cost=0.01,
        normalize_observations=True,
        network_factory=partial(networks.make_ppo_networks, **sizes),
        seed=args.seed,
        num_evals=1 if args.eval_episodes else iterations + 1,
        num_eval_envs=max(args.eval_episodes, 1),
        run_evals=args.eval_episodes > 0,
        policy_params_fn=clock,
    )
    if args.eval_episodes:
        print(f"{args.env_id},{args.total_timesteps},{args.seed},,{metrics['eval/episode_reward']:.6g},")


if __name__ == "__main__":
    main()
