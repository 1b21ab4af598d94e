"""All that it takes to open the run folders of earlier releases.

A folder of format 1, from release 0.1.0, has a script that needs no harness, and so cannot be loaded through one.
"""

import argparse
import importlib
import json
import re
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.projects.source import code_hash
from cleanrl_utils.harness.storage.config import read_config

NOT_IN_FORMAT_1 = re.compile(  # flags of a replay that its scripts lack
    "--(checkpoint|eval-greedy|eval-out|eval-seed|eval-env-kwargs|log-info|env-id|env-kwargs|env-wrappers|env-backend)(=|$)"
)
BEFORE_FORMAT_3 = {"rescale_actions": False}
HUMANOIDS = ("Humanoid-v4", "HumanoidStandup-v4")  # Up to format 2, EnvPool showed their contact forces as 0.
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


def require_whole_script(folder: Path, fix: str) -> None:
    """Release 0.2.0 stored the file that defined `Args`, even if that was not the script."""
    trains = re.search(rb"\bmain\(|def train\(", (folder / "script.py").read_bytes())
    is_whole = trains or read_config(folder)["format"] != 2
    require(is_whole, f"release 0.2.0 stored only the file with `Args` in {folder}: {fix}")


def with_installed_harness(source: bytes) -> bytes:
    """A standalone script of release 0.2.0 looks up names in its own copy of the harness. This points it to ours."""
    lookup = f"\nfrom {__name__} import harness_names; HARNESS = harness_names()"
    return source.replace(b"\nHARNESS = load_harness()", lookup.encode())


def harness_names() -> dict[str, Any]:
    names: dict[str, Any] = {}
    for path in Path(__file__).parents[1].glob("[!_]*.py"):
        names |= vars(importlib.import_module(f"cleanrl_utils.harness.{path.stem}"))
    return names


def flags_added_since(folder: Path, args_class: type) -> dict[str, Any]:
    """The values at which a script's newer flags do what it did before it had them."""
    is_older = read_config(folder)["format"] < 3
    return {name: value for name, value in BEFORE_FORMAT_3.items() if is_older and hasattr(args_class, name)}


def task_as_trained(folder: Path) -> dict[str, Any]:
    """The flags that open an older run's task as it was then, where its id now opens another."""
    config = read_config(folder)
    flags = config["flags"]
    options = flags.get("env_kwargs", {})
    backend = flags.get("env_backend", "auto")
    was_envpool = backend == "envpool" or (backend == "auto" and not options and not flags.get("env_wrappers"))
    if config["format"] >= 3 or flags["env_id"] not in HUMANOIDS or not was_envpool or "post_constraint" in options:
        return {}
    return {"env_backend": "envpool", "env_kwargs": options | {"post_constraint": False}}


def over_trained_options(words: list[str], trained: dict[str, Any]) -> list[str]:
    """A replay's command line for a harness in which `--env-kwargs` takes the place of the run's own options."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env-id", "--env_id", default=trained["env_id"])
    parser.add_argument("--env-kwargs", "--env_kwargs", type=json.loads)
    typed, _ = parser.parse_known_args(words)
    if typed.env_id != trained["env_id"] or not isinstance(typed.env_kwargs, dict):
        return words
    return [*words, f"--env-kwargs={json.dumps(trained['env_kwargs'] | typed.env_kwargs)}"]


def upgrade_fields(children: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """One level of a stored state, as it fits these `children` of today's."""
    # Format 1 may hold Adam's moments bare, where `optax.adam` has them as the first link of a chain.
    if set(fields) == {"count", "mu", "nu"} and set(children) == {"0", "1"}:
        return {"0": fields, "1": {}}
    # Up to release 0.2.0, a layer could be a pair, where a Flax module names the two.
    if set(fields) == {"0", "1"} and set(children) == {"kernel", "bias"}:
        return {"kernel": fields["0"], "bias": fields["1"]}
    return fields
