"""One adapter for each library of environments. Each gives a `Simulator`."""
