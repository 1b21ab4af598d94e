"""What a run tells its user that they might not expect."""

import json
import zlib
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.config import training_flags
from cleanrl_utils.harness.envs import VectorEnvs
from cleanrl_utils.harness.pictures import warn_of_flat_pictures
from cleanrl_utils.harness.progress import say


def remark_on(envs: Any) -> None:
    if not isinstance(envs, VectorEnvs):
        return
    if left_out := getattr(envs.observation_space, "left_out", []):
        say(f"The agent does not see text, so {' and '.join(left_out)} is left out.")
    warn_of_flat_pictures(envs.observation_space, envs.first_obs)
    for remark in envs.remarks:
        say(remark)


def describe_extension(args: Any, folder: Path, step: int) -> str:
    earlier = training_flags(folder)["total_timesteps"]
    text = f"The budget grows from {earlier:,} to {args.total_timesteps:,} steps, and schedules follow it from here."
    if not getattr(args, "anneal_lr", False):
        return f"{text} The learning rate has no schedule, and stays."
    before, after = (args.learning_rate * (1 - step / total) for total in (earlier, args.total_timesteps))
    return f"{text} So the learning rate jumps from about {before:.2g} to {after:.2g}, and then falls to 0."


def replay_name(args: Any, folder: Path, step: int) -> str:
    """For a video. One of another environment, or of greedy play, does not replace the plain one."""
    trained = training_flags(folder)
    now = json.loads(json.dumps({name: value for name, value in vars(args).items() if name.startswith("env_")}))
    changes = {name: value for name, value in now.items() if value != trained.get(name, type(value)())}
    elsewhere = f"-{zlib.crc32(json.dumps(changes).encode()):08x}" if changes else ""
    return f"replay-{step}{'-greedy' if args.eval_greedy else ''}{elsewhere}.mp4"
