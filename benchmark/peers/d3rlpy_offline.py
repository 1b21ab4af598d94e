"""d3rlpy's TD3+BC and IQL on a Minari data set, with the sizes and settings of our scripts.

It prints the clock, and with --eval-episodes ends in a row for benchmark/results/scores.
"""

import argparse
import time
from typing import Any

import d3rlpy
import minari
import numpy as np
import torch

parser = argparse.ArgumentParser()
parser.add_argument("method", choices=["td3_bc", "iql"])
parser.add_argument("--env-id", required=True)
parser.add_argument("--total-timesteps", type=int, required=True)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--threads", type=int)
parser.add_argument("--eval-episodes", type=int, default=0)
args = parser.parse_args()


def transitions(dataset: Any) -> Any:
    episodes = list(dataset)
    return d3rlpy.dataset.MDPDataset(
        observations=np.concatenate([episode.observations[:-1] for episode in episodes], dtype=np.float32),
        actions=np.concatenate([episode.actions for episode in episodes], dtype=np.float32),
        rewards=np.concatenate([episode.rewards for episode in episodes], dtype=np.float32),
        terminals=np.concatenate([episode.terminations for episode in episodes]),
        timeouts=np.concatenate([episode.truncations for episode in episodes]),
    )


def make_learner(actions: Any) -> Any:
    """Its other defaults are ours: two layers of 256, batches of 256, and the papers' settings."""
    scalers = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    if (actions.low != -1).any() or (actions.high != 1).any():
        scalers["action_scaler"] = d3rlpy.preprocessing.MinMaxActionScaler(actions.low, actions.high)
    if args.method == "td3_bc":
        return d3rlpy.algos.TD3PlusBCConfig(**scalers).create()
    cosine = d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=args.total_timesteps)
    actor_optimiser = d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=cosine)
    return d3rlpy.algos.IQLConfig(**scalers, actor_optim_factory=actor_optimiser).create()


def play(learner: Any, env: Any, seed: int) -> float:
    obs, _ = env.reset(seed=seed)
    total = 0.0
    over = False
    while not over:
        obs, reward, terminated, truncated, _ = env.step(learner.predict(obs[None].astype(np.float32))[0])
        total += reward
        over = terminated or truncated
    return total


def print_clock(learner: Any, epoch: int, step: int) -> None:
    if step % 100 == 0:
        print("clock", step, time.time())


if args.threads:
    torch.set_num_threads(args.threads)
d3rlpy.seed(args.seed)
dataset = minari.load_dataset(args.env_id.removeprefix("minari/"))
learner = make_learner(dataset.action_space)
learner.fit(
    transitions(dataset),
    n_steps=args.total_timesteps,
    n_steps_per_epoch=args.total_timesteps,
    logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    show_progress=False,
    callback=print_clock,
)
if args.eval_episodes:
    env = dataset.recover_environment()
    score = np.mean([play(learner, env, 1000 * args.seed + episode) for episode in range(args.eval_episodes)])
    print(args.env_id, args.total_timesteps, args.seed, "", f"{score:.6g}", "", sep=",")
