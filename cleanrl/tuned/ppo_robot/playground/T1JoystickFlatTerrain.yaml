# The settings of MuJoCo Playground 0.2.0 (Apache 2.0), by tools/playground_settings.py.
total_timesteps: 200000000
num_envs: 8192
num_steps: 20
num_unrolls: 1
num_minibatches: 32
desired_kl: null
clip_coef: 0.2
ent_coef: 0.005
