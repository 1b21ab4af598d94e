# The settings of MuJoCo Playground 0.2.0 (Apache 2.0), by tools/playground_settings.py.
# The same batch comes from 64 copies, since EnvPool's are large.
total_timesteps: 300000000
num_steps: 5120
num_unrolls: 128
num_minibatches: 32
desired_kl: null
max_grad_norm: null
