# The settings of MuJoCo Playground 0.2.0 (Apache 2.0), by tools/playground_settings.py.
total_timesteps: 100000000
num_envs: 2048
num_steps: 480
num_unrolls: 16
num_minibatches: 32
update_epochs: 16
learning_rate: 0.001
desired_kl: null
gamma: 0.995
max_grad_norm: null
reward_scale: 10.0
hidden_sizes: [32, 32, 32, 32]
critic_sizes: [256, 256, 256, 256, 256]
