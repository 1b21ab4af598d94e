"""Stable-Baselines3's PPO on mpe2's simple_spread, with one policy for all agents through SuperSuit.

It prints `clock STEP SECONDS` as it goes, and at the end a row as in benchmark/results/scores. Steps are the game's.
"""

import argparse
import time
from typing import Any

import numpy as np
import supersuit
import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecMonitor

ENV_ID = "mpe2.simple_spread_v4:parallel_env"
AGENTS = 3
POINTS = 50  # of the curve


class Record(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.returns: list[float] = []  # of each agent in each episode

    def _on_step(self) -> bool:
        ended = [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        self.returns += ended
        return True

    def _on_rollout_start(self) -> None:
        print("clock", self.num_timesteps // AGENTS, time.time())

    _on_training_end = _on_rollout_start


def settings(name: str) -> tuple[int, dict[str, Any]]:
    """The number of copies, and PPO's arguments: those of mappo.py, or those of PettingZoo's tutorial."""
    if name == "tutorial":
        return 8, {"learning_rate": 1e-3, "batch_size": 256}
    sizes = {"n_steps": 128, "batch_size": 512 * AGENTS, "n_epochs": 4}
    return 16, sizes | {"learning_rate": lambda remaining: 2e-3 * remaining, "ent_coef": 0.01}


def evaluate(model: PPO, seed: int, episodes: int) -> float:
    """With sampled actions, as ours are."""
    game = simple_spread_v4.parallel_env()
    total = 0.0
    for episode in range(episodes):
        obs, _ = game.reset(seed=1_000_000 * seed + episode)
        while game.agents:
            actions, _ = model.predict(np.stack([obs[agent] for agent in game.agents]))
            obs, rewards, *_ = game.step(dict(zip(game.agents, actions, strict=True)))
            total += sum(rewards.values()) / AGENTS
    return total / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", choices=["ours", "tutorial"], default="ours")
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--eval-episodes", type=int, default=0)
    parser.add_argument("--total-timesteps", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)  # which is faster on a small network
    copies, options = settings(args.settings)
    agents = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    envs = supersuit.concat_vec_envs_v1(agents, copies, args.processes, base_class="stable_baselines3")
    envs.venv.reset(seed=1000 * args.seed)  # Later resets go on from these seeds.
    envs.venv.seed = lambda _: None  # The library calls this, which SuperSuit lacks.
    record = Record()
    model = PPO("MlpPolicy", VecMonitor(envs), gamma=args.gamma, seed=args.seed, **options)
    model.learn(AGENTS * args.total_timesteps, callback=record)
    envs.close()
    if args.eval_episodes:
        score = np.mean(record.returns[-100 * AGENTS :])
        curve = " ".join(f"{part.mean():.4g}" for part in np.array_split(np.array(record.returns), POINTS))
        evaluation = evaluate(model, args.seed, args.eval_episodes)
        print(f"{ENV_ID},{model.num_timesteps // AGENTS},{args.seed},{score:.6g},{evaluation:.6g},{curve}")


if __name__ == "__main__":
    main()
