"""Stable-Baselines3 or SBX, at the sizes and frequencies of our scripts. Prints `clock STEP SECONDS` as it goes."""

import argparse
import importlib
import time
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

PPO: dict[str, Any] = {"learning_rate": 2.5e-4, "n_steps": 128, "n_epochs": 4, "ent_coef": 0.01, "seed": 1}
REPLAY: dict[str, Any] = {"learning_rate": 3e-4, "batch_size": 256, "learning_starts": 1000, "seed": 1}


class Clock(BaseCallback):
    due = 0

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if self.num_timesteps >= self.due:  # The off-policy algorithms start a rollout every few steps.
            self.due = self.num_timesteps + 100
            print("clock", self.num_timesteps, time.time())

    _on_training_end = _on_rollout_start


def cartpole(library: Any) -> Any:
    return library.PPO("MlpPolicy", make_vec_env("CartPole-v1", 4, seed=1), batch_size=128, **PPO)


def taxi(library: Any) -> Any:
    def with_masks(env: Any) -> Any:
        env.action_masks = lambda: env.unwrapped.action_mask(env.unwrapped.s).astype(bool)
        return env

    envs = make_vec_env("Taxi-v4", 4, seed=1, wrapper_class=with_masks)
    return library.MaskablePPO("MlpPolicy", envs, batch_size=128, **PPO)


def cartpole_lstm(library: Any) -> Any:
    """The actor and the critic each have an LSTM and a dense layer, which ours have in the other order."""
    networks = {"lstm_hidden_size": 64, "net_arch": [64]}
    envs = make_vec_env("CartPole-v1", 8, seed=1)
    return library.RecurrentPPO("MlpLstmPolicy", envs, batch_size=256, policy_kwargs=networks, **PPO)


def transformer(library: Any) -> Any:
    """The batch of our small transformer, and with these two LSTMs as many weights: 88,000."""
    networks = {"lstm_hidden_size": 102, "net_arch": []}
    envs = make_vec_env("CartPole-v1", 16, seed=1)
    return library.RecurrentPPO("MlpLstmPolicy", envs, batch_size=256, policy_kwargs=networks, **PPO)


def square(library: Any) -> Any:
    networks = {"features_extractor_kwargs": {"features_dim": 256}}
    envs = make_vec_env("bench_envs:Square-v0", 8, seed=1)
    return library.PPO("CnnPolicy", envs, batch_size=256, policy_kwargs=networks, **PPO)


def games(count: int, frames: int = 4) -> VecFrameStack:
    importlib.import_module("ale_py")  # registers them
    return VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", count, seed=1), frames)


def breakout(library: Any) -> Any:
    return library.PPO("CnnPolicy", games(8), batch_size=256, clip_range=0.1, **PPO)


def lstm(library: Any) -> Any:
    memory = {"lstm_hidden_size": 128, "shared_lstm": True, "enable_critic_lstm": False, "net_arch": []}
    sizes = {"batch_size": 256, "clip_range": 0.1, "policy_kwargs": memory}
    return library.RecurrentPPO("CnnLstmPolicy", games(8, frames=1), **sizes, **PPO)


def dqn(library: Any) -> Any:
    sizes = {"buffer_size": 10_000, "batch_size": 128, "policy_kwargs": {"net_arch": [120, 84]}}
    if library.__name__ == "sbx":  # Its two layers must be equally wide. These have as many weights as ours.
        sizes["policy_kwargs"] = {"net_arch": [100, 100]}
    schedule = {"train_freq": 10, "target_update_interval": 500, "exploration_fraction": 0.5}
    return library.DQN("MlpPolicy", "CartPole-v1", **REPLAY | sizes | schedule)


def dqn_breakout(library: Any) -> Any:
    sizes = {"buffer_size": 10_000, "batch_size": 32, "learning_rate": 1e-4}
    schedule = {"train_freq": 4, "target_update_interval": 1000, "exploration_final_eps": 0.01}
    return library.DQN("CnnPolicy", games(1), **REPLAY | sizes | schedule)


def halfcheetah(library: Any) -> Any:
    envs = VecNormalize(make_vec_env("HalfCheetah-v4", seed=1))
    return library.PPO("MlpPolicy", envs, learning_rate=3e-4, n_steps=2048, batch_size=64, n_epochs=10, seed=1)


def td3(library: Any, critics: int = 2, policy_noise: float = 0.2) -> Any:
    noise = {"action_noise": NormalActionNoise(np.zeros(3), np.full(3, 0.1)), "target_policy_noise": policy_noise}
    networks = {"net_arch": [256, 256], "n_critics": critics}
    return library.TD3("MlpPolicy", "Hopper-v4", policy_delay=2, policy_kwargs=networks, **noise, **REPLAY)


def ddpg(library: Any) -> Any:
    """Their DDPG class would update the actor twice as often as ours."""
    return td3(library, critics=1, policy_noise=0.0)


def sac(library: Any) -> Any:
    """It updates the actor once a step, where ours does so twice on every second step."""
    return library.SAC("MlpPolicy", "Hopper-v4", policy_kwargs={"net_arch": [256, 256]}, **REPLAY)


def crossq(library: Any) -> Any:
    networks = {"net_arch": {"pi": [256, 256], "qf": [512, 512]}}
    return library.CrossQ("MlpPolicy", "Hopper-v4", policy_kwargs=networks, **REPLAY | {"learning_rate": 1e-3})


def fetch(library: Any) -> Any:
    envs = VecNormalize(make_vec_env("gymnasium_robotics:FetchReach-v4", seed=1), norm_reward=False)
    sizes = {"learning_rate": 1e-3, "gamma": 0.95, "policy_kwargs": {"net_arch": [64, 64]}}
    return library.SAC("MultiInputPolicy", envs, replay_buffer_class=library.HerReplayBuffer, **REPLAY | sizes)


def main() -> None:
    on_policy = [cartpole, taxi, cartpole_lstm, transformer, square, breakout, lstm, halfcheetah]
    off_policy = [dqn, dqn_breakout, ddpg, td3, sac, crossq, fetch]
    models: dict[str, Any] = {make.__name__: make for make in (*on_policy, *off_policy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["stable_baselines3", "sb3_contrib", "sbx"])
    parser.add_argument("task", choices=models)
    parser.add_argument("--threads", type=int, help="PyTorch's threads; its own choice if not given")
    parser.add_argument("--total-timesteps", type=int, required=True)
    args = parser.parse_args()
    if args.threads:
        importlib.import_module("torch").set_num_threads(args.threads)
    models[args.task](importlib.import_module(args.library)).learn(args.total_timesteps, callback=Clock())


if __name__ == "__main__":
    main()
