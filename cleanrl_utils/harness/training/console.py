"""The lines that a run prints."""

import shlex
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cleanrl_utils.harness.envs import VectorEnvs
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.masks import warn_of_unused_mask
from cleanrl_utils.harness.pictures import warn_of_flat_images
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.storage.folder import RunFolder


def say_opening(envs: Any, place: Path) -> None:
    """Where it runs, and what the harness has chosen about its environments."""
    say(f"backend: {envs.backend}, device: {jax.devices()[0].device_kind}, run folder: {place}")
    if not isinstance(envs, VectorEnvs):
        return
    if left_out := envs.simulator.left_out:
        say(f"The agent sees neither text nor a privileged state, so {' and '.join(left_out)} is left out.")
    warn_of_unused_mask(envs)
    warn_of_flat_images(envs.observation_space, envs.first_obs)
    for remark in envs.remarks:
        say(remark)


def say_resuming(args: RunArgs, folder: RunFolder, step: int) -> None:
    say(f"Resuming at step {step}.")
    if (earlier := folder.budget) != args.total_timesteps:
        before, after = (1 - step / total for total in (earlier, args.total_timesteps))
        verb = "grows" if args.total_timesteps > earlier else "falls"
        say(f"The budget {verb} from {earlier:,} to {args.total_timesteps:,} steps, and schedules follow it from here.")
        say(f"So a learning rate that is annealed to 0 jumps from {before:.0%} to {after:.0%} of its first value.")


def say_restarting(envs: Any) -> None:
    text = "The environments restart, so episodes are logged in the order in which they began."
    fix = " To keep a JAX task's state, call run.resume_envs and pass env_state to run.record."
    say(text + (fix if envs.backend == "jax" else ""))


def say_stopped(args: RunArgs, place: Path, step: int, saved_step: int) -> None:
    advice = f" To go on from step {saved_step}, repeat the command with --run-dir {shlex.quote(str(place))}"
    say(f"Stopped at step {step}.{advice if args.save_model and saved_step else ''}")


def say_scores(args: RunArgs, title: str, returns: np.ndarray, info: dict[str, float], video: Path | None) -> None:
    whose = f"seed {args.seed}, " if args.num_seeds > 1 else ""
    more = "".join(f", {key} {mean:.3g}" for key, mean in info.items())
    say(f"{whose}{title}: mean {returns.mean():.2f} of {np.round(returns, 2).tolist()}{more}")
    if video:
        say(f"video: {video}")


def say_cut(cut: np.ndarray) -> None:
    if cut.any():
        fix = "give the task a time limit, or raise --eval-max-steps"
        say(f"warning: {cut.sum()} of these {len(cut)} episodes had not ended, and were cut off: {fix}.")
