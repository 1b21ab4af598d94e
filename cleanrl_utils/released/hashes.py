"""Telling the scripts of release 0.1.0 by their code."""

from pathlib import Path

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.identity import code_hash

RELEASED_SCRIPTS = {
    "1c6ef4dd": "c51",
    "546eef3d": "ddpg_continuous_action",
    "55a357de": "dqn",
    "cb21662e": "dqn_atari",
    "eb1c6f1d": "ppg_procgen",
    "d985fc1e": "ppo",
    "448e56bb": "ppo_atari",
    "e2de4894": "ppo_atari_envpool",
    "eeb6e677": "ppo_atari_envpool_xla_jax",
    "a7732392": "ppo_atari_lstm",
    "bb3399ba": "ppo_atari_multigpu",
    "9176a319": "ppo_continuous_action",
    "39a6f364": "ppo_pettingzoo_ma_atari",
    "def4f387": "ppo_procgen",
    "ca646836": "sac_continuous_action",
    "17fa2324": "td3_continuous_action",
}


def todays_script(released: Path) -> Path:
    """It reads the released one's checkpoints, and can do more with them."""
    name = RELEASED_SCRIPTS.get(code_hash(released.read_bytes()))
    require(name, f"{released} is an edited script of release 0.1.0, which cannot do this: make the edit in today's")
    return Path(__file__).parents[2] / "cleanrl" / f"{name}.py"
