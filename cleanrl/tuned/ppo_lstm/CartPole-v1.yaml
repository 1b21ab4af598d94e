# Our values, for CartPole with its velocities hidden by --env-wrappers benchmark.wrappers:no_velocities.
total_timesteps: 1_000_000
num_envs: 32
num_minibatches: 8
update_epochs: 10
learning_rate: 0.005
gamma: 0.98
clip_vloss: false
vf_coef: 0.02
hidden_sizes: [32]
lstm_size: 32
