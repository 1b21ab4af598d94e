# The settings of MuJoCo Playground 0.2.0 (Apache 2.0), by tools/playground_settings.py.
total_timesteps: 40000000
num_envs: 2048
num_unrolls: 8
num_minibatches: 32
update_epochs: 8
learning_rate: 0.001
desired_kl: null
ent_coef: 0.02
max_grad_norm: null
hidden_sizes: [32, 32, 32, 32]
critic_sizes: [256, 256, 256, 256, 256]
