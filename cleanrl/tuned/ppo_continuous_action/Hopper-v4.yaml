# The defaults. With RL Zoo's values, this script's agent learns to stand still, for a return of about 1,000.
total_timesteps: 1_000_000
