"""The machine: its signals, RAM and cores, and the faults of its compiler."""
