# RL Zoo's values, from hyperparams/ppo.yml of https://github.com/DLR-RM/rl-baselines3-zoo at 208b6fd.
# RL Zoo also normalises observations and rewards, which this script does not.
total_timesteps: 1_000_000
num_envs: 16
num_steps: 256
num_minibatches: 64
learning_rate: 0.0003
anneal_lr: false
gae_lambda: 0.94
ent_coef: 0.0
clip_vloss: false
vf_coef: 1.0
