# RL Zoo's values, from hyperparams/ppo.yml of https://github.com/DLR-RM/rl-baselines3-zoo at 208b6fd.
total_timesteps: 1_000_000
num_envs: 16
num_steps: 1024
num_minibatches: 256
learning_rate: 0.0003
anneal_lr: false
gamma: 0.999
gae_lambda: 0.98
clip_vloss: false
vf_coef: 1.0
