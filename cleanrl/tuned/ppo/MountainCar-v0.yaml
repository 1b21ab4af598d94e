# Our values. RL Zoo's need normalised observations. Without value clipping, half of the seeds never learn.
total_timesteps: 1_000_000
num_envs: 16
num_steps: 16
update_epochs: 8
learning_rate: 0.003
gae_lambda: 0.8
ent_coef: 0.05
