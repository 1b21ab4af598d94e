# The settings of MuJoCo Playground 0.2.0 (Apache 2.0), by tools/playground_settings.py.
# The same batch comes from 64 copies, since EnvPool's are large.
total_timesteps: 5000000
num_steps: 320
num_unrolls: 32
num_minibatches: 8
update_epochs: 8
learning_rate: 0.0005
desired_kl: null
ent_coef: 0.0075
reward_scale: 0.1
hidden_sizes: [256, 256]
critic_sizes: [256, 256, 256, 256, 256]
