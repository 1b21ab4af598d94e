"""The parts of the tuner, `cleanrl_utils.tuner`: the search, its Optuna study, and the score of a trial."""
