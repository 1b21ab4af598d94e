"""Writes the files that `ppo_robot.py --tuned` reads, from MuJoCo Playground's settings for Brax's PPO.

python tools/playground_settings.py     # with the extra `playground`
"""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from mujoco_playground import dm_control_suite, locomotion, manipulation
from mujoco_playground.config import dm_control_suite_params, locomotion_params, manipulation_params

from cleanrl.ppo_robot import Args
from cleanrl_utils.harness.simulators.envpool import envpool_families

FOLDER = Path(__file__).parents[1] / "cleanrl/tuned/ppo_robot"
SUITES = [
    (dm_control_suite, dm_control_suite_params),
    (locomotion, locomotion_params),
    (manipulation, manipulation_params),
]


def as_flags(config: Any, num_envs: int) -> dict[str, Any]:
    """Those that differ from the script's defaults. What the configuration leaves out is Brax's default."""
    networks = config.get("network_factory", {})
    num_unrolls, rest = divmod(config.batch_size * config.num_minibatches, num_envs)
    assert rest == 0
    flags = {
        "total_timesteps": config.num_timesteps // config.action_repeat,  # Brax counts each repeat as a step.
        "num_envs": num_envs,
        "num_steps": config.unroll_length * num_unrolls,
        "num_unrolls": num_unrolls,
        "num_minibatches": config.num_minibatches,
        "update_epochs": config.num_updates_per_batch,
        "learning_rate": config.learning_rate,
        "desired_kl": None,
        "gamma": config.discounting,
        "clip_coef": config.get("clipping_epsilon", 0.3),
        "ent_coef": config.entropy_cost,
        "max_grad_norm": config.get("max_grad_norm"),
        "reward_scale": config.reward_scaling,
        "hidden_sizes": tuple(networks.get("policy_hidden_layer_sizes", [32] * 4)),
        "critic_sizes": tuple(networks.get("value_hidden_layer_sizes", [256] * 5)),
    }
    return {name: value for name, value in flags.items() if value != getattr(Args, name)}


def write(env_id: str, flags: dict[str, Any], remark: str = "") -> None:
    source = (
        f"# The settings of MuJoCo Playground {version('playground')} (Apache 2.0), by tools/playground_settings.py.\n"
    )
    path = FOLDER / f"{env_id}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    values = {name: list(value) if isinstance(value, tuple) else value for name, value in flags.items()}
    lines = [f"{name}: {yaml.safe_dump([value], default_flow_style=True)[1:-2]}\n" for name, value in values.items()]
    path.write_text(source + remark + "".join(lines), "utf-8")


def main() -> None:
    for suite, params in SUITES:
        for name in suite.ALL_ENVS:
            config = params.brax_ppo_config(name)
            write(f"playground/{name}", as_flags(config, config.num_envs))
            is_in_envpool = envpool_families().get(f"{name}-v1") == "envpool.mujoco.playground"
            if is_in_envpool and config.action_repeat == 1:
                remark = f"# The same batch comes from {Args.num_envs} copies, since EnvPool's are large.\n"
                write(f"{name}-v1", as_flags(config, Args.num_envs), remark)


if __name__ == "__main__":
    main()
