# RL Zoo's values, from hyperparams/ppo.yml of https://github.com/DLR-RM/rl-baselines3-zoo at 208b6fd.
# RL Zoo's layers have ReLU, and this script's tanh.
num_steps: 512
num_minibatches: 8
update_epochs: 20
learning_rate: 0.000020633
anneal_lr: false
gamma: 0.98
gae_lambda: 0.92
clip_coef: 0.1
clip_vloss: false
ent_coef: 0.0004
vf_coef: 1.162
max_grad_norm: 0.8
initial_log_std: -2.0
hidden_sizes: [256, 256]
