# The settings of MuJoCo Playground 0.2.0 (Apache 2.0), by tools/playground_settings.py.
# The same batch comes from 64 copies, since EnvPool's are large.
total_timesteps: 100000000
num_steps: 2560
num_unrolls: 128
num_minibatches: 32
desired_kl: null
hidden_sizes: [128, 128, 128, 128]
critic_sizes: [256, 256, 256, 256, 256]
