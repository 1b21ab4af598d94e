"""Tools that work across runs: `benchmark` launches, `plot` compares and `enjoy` replays."""
