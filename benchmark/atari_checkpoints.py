"""What it costs to checkpoint and resume Rainbow with a full buffer of real frames, which random play fills.

python -m benchmark.atari_checkpoints     # about 10 minutes on 2 cores, and 9 GB
"""

import dataclasses
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax import Array, lax

from cleanrl import rainbow_atari as rainbow
from cleanrl_utils.harness.envs import EnvState, advance, first_env_state
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.storage.checkpoints import read_checkpoint, write_checkpoint
from cleanrl_utils.harness.storage.experiment import checkpoint_path
from cleanrl_utils.harness.storage.pytrees import to_fields

GAMES = 8  # played side by side, which keeps all cores busy
STEPS = 250  # of each game at a time


class Measured(NamedTuple):
    resumed_at: float  # the time at which the first iteration ended
    training_seconds: float  # from then on, without the checkpoints
    checkpoint_seconds: list[float]
    peak_bytes: int


def play_randomly(
    envs: rainbow.Envs, buffer: rainbow.PrioritisedBuffer, env_state: EnvState, key: Array
) -> tuple[rainbow.PrioritisedBuffer, EnvState]:
    """The buffer is that of one environment, so it gets the steps of one game after those of another."""

    def play(now: EnvState, action: Array) -> tuple[EnvState, Any]:
        after, timestep, _ = advance(envs, now, action)
        new = rainbow.Experience(
            obs=now.obs, action=action, reward=timestep.reward, next_obs=timestep.obs, terminated=timestep.terminated
        )
        return after, (new, ~now.resetting)

    env_state, steps = lax.scan(play, env_state, jax.random.randint(key, (STEPS, GAMES), 0, envs.num_actions))
    in_turn = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1).reshape(-1, 1, *x.shape[2:]), steps)
    buffer, _ = lax.scan(lambda buffer, step: (buffer.add(*step), None), buffer, in_turn)
    return buffer, env_state


def make_full_run(args: rainbow.Args) -> None:
    """A run of one iteration, whose checkpoint is then given a full buffer."""
    state = rainbow.train(dataclasses.replace(args, total_timesteps=args.num_steps, eval_episodes=0))
    envs = rainbow.Envs(args, list(range(GAMES)))
    play = jax.jit(partial(play_randomly, envs), donate_argnums=0)
    buffer, env_state = state.buffer, first_env_state(envs)
    while buffer.frames.added < args.buffer_size:
        buffer, env_state = play(buffer, env_state, jax.random.key(buffer.frames.added))
    path = checkpoint_path(Path(str(args.run_dir)), "latest")
    write_checkpoint(path, read_checkpoint(path) | {"state": to_fields(state._replace(buffer=buffer))})


def resume(args: rainbow.Args, checkpoints: int) -> Measured:
    """Train on for this many checkpoints, and then evaluate, which counts towards the peak."""
    ends: list[float] = []  # of the iterations
    saves: list[float] = []

    class Enough(BaseException):
        """Ends the run with no further checkpoint."""

    class TimedRun(TrainingRun):
        def record(self, *results: Any) -> None:  # type: ignore[override]
            super().record(*results)
            ends.append(time.time())
            if len(saves) == checkpoints:
                self.evaluate()
                raise Enough

        def save(self) -> None:
            start = time.time()
            super().save()
            saves.append(time.time() - start)

    rainbow.TrainingRun = TimedRun  # type: ignore[misc]
    with suppress(Enough):
        rainbow.train(args)
    return Measured(
        resumed_at=ends[0],
        training_seconds=ends[-1] - ends[0] - sum(saves),
        checkpoint_seconds=saves,
        peak_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )


def in_new_process(f: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(f, *arguments).result()


def main(env_id: str = "Seaquest-v5", frames: int = 1_000_000, checkpoints: int = 2, interval: float = 60) -> None:
    with tempfile.TemporaryDirectory() as folder:
        args = rainbow.Args(
            env_id=env_id,
            buffer_size=frames,
            learning_starts=0,
            checkpoint_interval=interval,
            eval_frequency=0,
            eval_max_steps=100,
            run_dir=folder,
        )
        in_new_process(make_full_run, args)
        start = time.time()
        measured = in_new_process(resume, args, checkpoints)
        sizes = [path.stat().st_size for path in Path(folder, "checkpoints").rglob("*") if path.is_file()]
    share = sum(measured.checkpoint_seconds) / measured.training_seconds
    each = np.mean(measured.checkpoint_seconds)
    print(f"Rainbow on {env_id}, with {frames:,} frames and a checkpoint every {interval:g} s:")
    print(f"A checkpoint takes {each:.2f} s, or {share:.1%} of the training time; the goal is under 5%")
    print(f"A resume takes {measured.resumed_at - start:.0f} s to the end of its first iteration; the goal is under 60")
    print(f"The resumed run peaks at {measured.peak_bytes / 1e9:.2f} GB; the goal is under 9")
    print(f"The checkpoint takes {sum(sizes) / 1e9:.2f} GB of disk in {len(sizes)} files; the goal is under 3")


if __name__ == "__main__":
    tyro.cli(main)
