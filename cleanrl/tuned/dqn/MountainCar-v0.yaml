# Our values, from a search with cleanrl_utils.tuner. With RL Zoo's, this script's car never reaches the flag.
total_timesteps: 600_000
buffer_size: 100_000
learning_starts: 1000
learning_rate: 0.002
train_frequency: 8
exploration_fraction: 0.1
