"""The mean return of uniformly random actions, over one episode in each of 300 environments.

python -m benchmark.random_play > benchmark/results/random.csv
"""

import pkgutil
from typing import Any

import envpool
import numpy as np

CLASSIC = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "LunarLander-v3"]
MUJOCO = ["HalfCheetah-v4", "Walker2d-v4", "Hopper-v4", "Swimmer-v4"]
GAMES = ["mpe2.simple_spread_v4:parallel_env", "mpe2.simple_speaker_listener_v4:parallel_env"]


def random_returns(env_id: str, seed: int, count: int = 100) -> np.ndarray:
    pool = envpool.make(env_id, "gymnasium", num_envs=count, seed=seed * count)
    pool.reset()
    space, returns, playing = pool.single_action_space, np.zeros(count), np.arange(count, dtype=np.int32)
    space.seed(seed)
    while len(playing):
        _, reward, terminated, truncated, info = pool.step(np.array([space.sample() for _ in playing]), playing)
        returns[info["env_id"]] += reward
        playing = info["env_id"][~(terminated | truncated)]
    return returns


def random_game_return(game: Any, seed: int) -> float:
    """The mean over the agents."""
    rng = np.random.default_rng([seed, 1])
    game.reset(seed=seed)
    total = 0.0
    while game.agents:
        _, rewards, *_ = game.step({agent: rng.integers(game.action_space(agent).n) for agent in game.agents})
        total += sum(rewards.values())
    return total / len(game.possible_agents)


if __name__ == "__main__":
    print("environment,mean,std")
    for env_id in [*CLASSIC, *MUJOCO, "StarpilotEasy-v0"]:
        returns = np.concatenate([random_returns(env_id, seed) for seed in range(3)])
        print(f"{env_id},{returns.mean():.2f},{returns.std():.2f}")
    for env_id in GAMES:
        game = pkgutil.resolve_name(env_id)()
        returns = np.array([random_game_return(game, seed) for seed in range(300)])
        print(f"{env_id},{returns.mean():.2f},{returns.std():.2f}")
