# RL Zoo's values, from hyperparams/ppo.yml of https://github.com/DLR-RM/rl-baselines3-zoo at 208b6fd.
# RL Zoo also explores with gSDE, which this script does not.
total_timesteps: 100_000
num_envs: 4
num_steps: 1024
num_minibatches: 64
learning_rate: 0.001
anneal_lr: false
gamma: 0.9
clip_vloss: false
vf_coef: 1.0
norm_obs: false
norm_reward: false
