"""The adapter to environments written in JAX, which are compiled with the agent."""
