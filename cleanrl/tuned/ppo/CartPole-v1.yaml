# RL Zoo's values, from hyperparams/ppo.yml of https://github.com/DLR-RM/rl-baselines3-zoo at 208b6fd.
total_timesteps: 100_000
num_envs: 8
num_steps: 32
num_minibatches: 1
update_epochs: 20
learning_rate: 0.001
gamma: 0.98
gae_lambda: 0.8
anneal_clip_coef: true
ent_coef: 0.0
clip_vloss: false
vf_coef: 1.0
