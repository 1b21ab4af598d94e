"""The lowest floor: errors, the console, signals, RAM, cores, the compiler, and the user's modules."""
