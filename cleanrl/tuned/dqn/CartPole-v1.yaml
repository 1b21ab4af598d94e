# Our values. With RL Zoo's, this script's agent often forgets the task again.
total_timesteps: 250_000
learning_starts: 1000
learning_rate: 0.0005
target_network_frequency: 250
exploration_fraction: 0.3
