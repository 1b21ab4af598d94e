# RL Zoo's values, from hyperparams/ppo.yml of https://github.com/DLR-RM/rl-baselines3-zoo at 208b6fd.
num_envs: 4
num_steps: 1024
num_minibatches: 16
learning_rate: 0.0006
anneal_lr: false
gamma: 0.9999
gae_lambda: 0.98
clip_vloss: false
vf_coef: 1.0
