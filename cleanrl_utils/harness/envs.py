"""Copies of an environment that compiled code can step, whichever library they come from.

They reset on the step after an episode ends. So an episode's last step returns its true final observation, and the
next step ignores its action, pays 0 and is no transition.
"""

from jax import Array

from cleanrl_utils.harness.simulators.envs import (  # noqa: F401
    EnvState,
    Episodes,
    Timestep,
    VectorEnvs,
    advance,
    first_env_state,
    tally,
)


def with_faults(episodes: Episodes, faults: dict[str, Array]) -> Episodes:
    """Where one of these messages holds, the run stops with it."""
    return episodes._replace(logs=episodes.logs.with_faults(faults))
