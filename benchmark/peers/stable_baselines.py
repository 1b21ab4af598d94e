"""PPO from Stable-Baselines3 or SBX, at the sizes of our scripts. Prints `clock STEP SECONDS` after each iteration."""

import argparse
import importlib
import time

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack


class Clock(BaseCallback):
    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        print("clock", self.num_timesteps, time.time())

    _on_training_end = _on_rollout_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["stable_baselines3", "sbx"])
    parser.add_argument("task", choices=["cartpole", "breakout"])
    parser.add_argument("--threads", type=int, help="PyTorch's threads; its own choice if not given")
    parser.add_argument("--total-timesteps", type=int, required=True)
    args = parser.parse_args()
    if args.threads:
        importlib.import_module("torch").set_num_threads(args.threads)

    if args.task == "cartpole":
        policy, envs, clip = "MlpPolicy", make_vec_env("CartPole-v1", 4, seed=1), 0.2
    else:
        importlib.import_module("ale_py")  # registers the games
        policy, envs, clip = "CnnPolicy", VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", 8, seed=1), 4), 0.1
    model = importlib.import_module(args.library).PPO(
        policy,
        envs,
        learning_rate=2.5e-4,
        n_steps=128,
        batch_size=128 * envs.num_envs // 4,
        n_epochs=4,
        clip_range=clip,
        ent_coef=0.01,
        seed=1,
    )
    model.learn(args.total_timesteps, callback=Clock())


if __name__ == "__main__":
    main()
