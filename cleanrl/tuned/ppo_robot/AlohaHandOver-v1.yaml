# The settings of MuJoCo Playground 0.2.0 (Apache 2.0), by tools/playground_settings.py.
# The same batch comes from 64 copies, since EnvPool's are large.
total_timesteps: 100000000
num_steps: 3840
num_unrolls: 256
num_minibatches: 32
update_epochs: 8
learning_rate: 0.001
desired_kl: null
ent_coef: 0.02
hidden_sizes: [256, 256, 256]
critic_sizes: [256, 256, 256, 256, 256]
