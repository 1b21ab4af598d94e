"""The parts of the plotter, `cleanrl_utils.plot`: reading runs, comparing experiments, figures and tables."""
