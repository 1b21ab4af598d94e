"""A run's trained agents as a plain function."""

import os
from pathlib import Path

from cleanrl_utils.harness.progress import say
from cleanrl_utils.policy.games import GamePolicy
from cleanrl_utils.policy.loading import load_agent
from cleanrl_utils.policy.one_agent import TrainedPolicy


def load_policy(
    run_dir: str | os.PathLike,
    checkpoint: str | int = "latest",
    greedy: bool = False,
    seed: int = 0,
    script: str | os.PathLike | None = None,
) -> TrainedPolicy:
    """The agent of a run folder. This executes the folder's `script.py`, so use it only on folders that you trust.

    `checkpoint` is "latest", "best" or a step. The agent acts as in an evaluation, and samples its actions,
    seeded by `seed`. With `greedy` it takes the most probable or highest-valued one.
    `script` names another file to build it by.
    """
    agent = load_agent(Path(run_dir), checkpoint, greedy, Path(script) if script else None)
    if agent.env_wrappers:
        say(agent.wrapper_note)
    return GamePolicy(agent, seed) if agent.is_game else TrainedPolicy(agent, seed)
