# The settings of MuJoCo Playground 0.2.0 (Apache 2.0), by tools/playground_settings.py.
total_timesteps: 75000000
num_envs: 1024
num_steps: 640
num_unrolls: 16
num_minibatches: 32
update_epochs: 8
desired_kl: null
max_grad_norm: null
hidden_sizes: [256, 256, 256, 256]
critic_sizes: [256, 256, 256, 256, 256]
