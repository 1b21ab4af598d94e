# RL Zoo's values, from hyperparams/dqn.yml of https://github.com/DLR-RM/rl-baselines3-zoo at ce95481.
# The network is this script's smaller one, and has half as many updates.
total_timesteps: 100_000
buffer_size: 50_000
learning_starts: 200
learning_rate: 0.00063
train_frequency: 2
target_network_frequency: 250
end_e: 0.1
exploration_fraction: 0.12
