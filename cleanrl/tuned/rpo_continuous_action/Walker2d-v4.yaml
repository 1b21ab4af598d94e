# The value in CleanRL's runs, from docs/rl-algorithms/rpo.md of https://github.com/vwxyzjn/cleanrl at fe8d8a0.
rpo_alpha: 0.5
