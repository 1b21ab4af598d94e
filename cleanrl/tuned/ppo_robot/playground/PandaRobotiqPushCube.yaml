# The settings of MuJoCo Playground 0.2.0 (Apache 2.0), by tools/playground_settings.py.
total_timesteps: 450000000
num_envs: 8192
num_steps: 200
num_unrolls: 2
num_minibatches: 32
update_epochs: 8
learning_rate: 0.0006
desired_kl: null
gamma: 0.994
max_grad_norm: null
hidden_sizes: [64, 64, 64, 64]
critic_sizes: [256, 256, 256, 256, 256]
