# The settings of MuJoCo Playground 0.2.0 (Apache 2.0), by tools/playground_settings.py.
total_timesteps: 5000000
num_envs: 1024
num_steps: 20
num_unrolls: 2
num_minibatches: 8
update_epochs: 8
learning_rate: 0.0005
desired_kl: null
ent_coef: 0.0075
reward_scale: 0.1
hidden_sizes: [256, 256]
critic_sizes: [256, 256, 256, 256, 256]
