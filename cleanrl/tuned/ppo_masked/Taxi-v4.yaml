# Our values. Value clipping holds the critic back where returns are in the hundreds.
total_timesteps: 300_000
num_envs: 8
update_epochs: 8
learning_rate: 0.003
gamma: 0.97
clip_vloss: false
