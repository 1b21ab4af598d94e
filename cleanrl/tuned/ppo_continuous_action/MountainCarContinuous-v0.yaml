# Our values. RL Zoo's explore with gSDE, and this script has more noise and a longer horizon in its place.
total_timesteps: 100_000
learning_rate: 0.001
gamma: 0.9999
ent_coef: 0.004
clip_vloss: false
initial_log_std: 0.5
