"""The names that the scripts of release 0.1.0 had and today's do not need, for programs that still import them."""
