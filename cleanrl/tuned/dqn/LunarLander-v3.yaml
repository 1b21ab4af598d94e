# RL Zoo's values, from hyperparams/dqn.yml of https://github.com/DLR-RM/rl-baselines3-zoo at ce95481.
# The network is this script's smaller one. It plays three times as long, with a longer horizon and fewer updates.
total_timesteps: 300_000
buffer_size: 100_000
learning_starts: 1000
learning_rate: 0.00063
gamma: 0.995
train_frequency: 4
target_network_frequency: 250
exploration_fraction: 0.12
