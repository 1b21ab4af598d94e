"""All that it takes to open the run folders of earlier releases.

A folder of format 1, from release 0.1.0, has a script that needs no harness, and so cannot be loaded through one.
"""

import importlib
import re
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.storage.source import code_hash

NOT_IN_FORMAT_1 = re.compile(  # flags of a replay that its scripts lack
    "--(checkpoint|eval-greedy|eval-out|eval-seed|log-info|env-id|env-kwargs|env-wrappers|env-backend)(=|$)"
)
FORMAT_1_SCRIPTS = {  # by the hash of their code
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
    name = FORMAT_1_SCRIPTS.get(code_hash(released.read_bytes()))
    require(name, f"{released} is an edited script of release 0.1.0, which cannot do this: make the edit in today's")
    return Path(__file__).parents[3] / "cleanrl" / f"{name}.py"


def with_installed_harness(source: bytes) -> bytes:
    """A standalone script of release 0.2.0 looks up names in its own copy of the harness. This points it to ours."""
    lookup = f"\nfrom {__name__} import harness_names; HARNESS = harness_names()"
    return source.replace(b"\nHARNESS = load_harness()", lookup.encode())


def harness_names() -> dict[str, Any]:
    names: dict[str, Any] = {}
    for path in Path(__file__).parents[1].glob("[!_]*.py"):
        names |= vars(importlib.import_module(f"cleanrl_utils.harness.{path.stem}"))
    return names


def upgrade_fields(children: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """One level of a stored state, as it fits these `children` of today's."""
    # Format 1 may hold Adam's moments bare, where `optax.adam` has them as the first link of a chain.
    if set(fields) == {"count", "mu", "nu"} and set(children) == {"0", "1"}:
        return {"0": fields, "1": {}}
    # Up to release 0.2.0, a layer could be a pair, where a Flax module names the two.
    if set(fields) == {"0", "1"} and set(children) == {"kernel", "bias"}:
        return {"kernel": fields["0"], "bias": fields["1"]}
    return fields
