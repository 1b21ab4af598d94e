"""Write a Minari data set of random numbers, with the shapes and types of Minari's own for HalfCheetah."""

import gymnasium as gym
import numpy as np
import tyro

from benchmark.tasks import RANDOM_DATA
from cleanrl_utils.harness.simulators.minari import Episode
from cleanrl_utils.policy.recording import write_dataset

FEATURES = 17
ACTIONS = 6


def main(transitions: int, episode_length: int = 1000) -> None:
    rng = np.random.default_rng(0)

    def episode() -> Episode:
        observations = rng.normal(size=(episode_length + 1, FEATURES))
        actions = rng.uniform(-1, 1, (episode_length, ACTIONS)).astype(np.float32)
        return Episode(observations, actions, rng.normal(size=episode_length), terminated=False)

    observation_space = gym.spaces.Box(-np.inf, np.inf, (FEATURES,), np.float64)
    spaces = {"observation_space": observation_space, "action_space": gym.spaces.Box(-1, 1, (ACTIONS,))}
    write_dataset(RANDOM_DATA, (episode() for _ in range(transitions // episode_length)), spaces)


if __name__ == "__main__":
    tyro.cli(main)
