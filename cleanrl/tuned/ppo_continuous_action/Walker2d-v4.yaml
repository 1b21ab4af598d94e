# RL Zoo's values, from hyperparams/ppo.yml of https://github.com/DLR-RM/rl-baselines3-zoo at 208b6fd.
num_steps: 512
num_minibatches: 16
update_epochs: 20
learning_rate: 0.0000505
anneal_lr: false
clip_coef: 0.1
clip_vloss: false
ent_coef: 0.000585
vf_coef: 1.744
max_grad_norm: 1.0
