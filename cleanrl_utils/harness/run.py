"""What a script's training loop calls: a run's logs, evaluations and checkpoints, for each of its seeds."""

import dataclasses
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from cleanrl_utils.harness.checkpoints import restore_state
from cleanrl_utils.harness.cores import CoreChooser
from cleanrl_utils.harness.device import choose_device, jit_convolutions, run_once
from cleanrl_utils.harness.envs import Episodes
from cleanrl_utils.harness.errors import Diverged, require
from cleanrl_utils.harness.evaluation import Player
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.folder import RunFolder
from cleanrl_utils.harness.journal import Journal
from cleanrl_utils.harness.loops import Metrics, Total
from cleanrl_utils.harness.memory import describe_memory
from cleanrl_utils.harness.places import run_folders, run_place
from cleanrl_utils.harness.progress import ProgressBar, say
from cleanrl_utils.harness.seeds import all_env_seeds, for_each_seed, one_by_one, stack_seeds, take_seed
from cleanrl_utils.harness.video import prepare_to_film


class TrainingRun(ExitStack):
    """Nothing is written before `start`.

    Evaluations play `act` in `make_envs(args, seeds)`, as `Player` describes. With `held_out`, they also play in the
    environments of those flags. With `--num-seeds`, what `once` and `jit` return has the seeds on its first axis.
    """

    def __init__(
        self,
        args: RunArgs,
        make_envs: Callable,
        act: Callable,
        blank_memory: Callable | None = None,
        held_out: RunArgs | None = None,
    ) -> None:
        super().__init__()
        choose_device(args)
        if args.capture_video:
            prepare_to_film()
        self.args = args
        self.player = Player(make_envs, act, blank_memory)
        self.held_out = held_out
        self.dir = run_place(args)
        self.folders = [RunFolder(path, args.eval_only) for path in run_folders(args, self.dir)]
        alike = len({folder.reached for folder in self.folders}) == 1
        require(alike, f"the seeds in {self.dir} are at different steps: resume them from the command line")
        self.step: int = self.folders[0].saved["step"]
        self.seconds: float = self.folders[0].saved["seconds"]
        self.journals: list[Journal] = []  # of the seeds that have not diverged
        self.failures: list[str] = []
        self.signal = 0
        self.cores = CoreChooser()
        self.callback(self.cores.release)

    def env_seeds(self, count: int) -> list[int]:
        """The seeds of `count` training environments, for each of the run's seeds in turn."""
        return all_env_seeds(self.args, "train", self.step, count)

    def once(self, f: Callable, *fixed: Any) -> Any:
        """`f(*fixed)` for each seed, compiled for a single use."""
        for_all = one_by_one(self.args.num_seeds, f, *fixed)
        if os.environ.get("CLEANRL_DESCRIBE"):
            first_obs = [x.first_obs for x in fixed if hasattr(x, "first_obs")]
            describe_memory(self.args, jax.eval_shape(for_all), first_obs)
        return run_once(for_all)

    def jit(self, f: Callable, *fixed: Any, convolutions: bool = False, **options: Any) -> Callable:
        """`jax.jit(partial(f, *fixed), **options)`, for each seed. Say if `f` has `convolutions`: a CPU gains by it."""
        compiler: Callable = jit_convolutions if convolutions else jax.jit
        return compiler(for_each_seed(self.args.num_seeds, f, *fixed), **options)

    def start(self, state: Any, envs: Any) -> Any:
        """Take the folder, and return its checkpoint's state if it has one, else `state`."""
        args = self.args
        self.callback(envs.pool.close)
        require(not args.capture_video or envs.render() is not None, "--capture-video needs rgb_array rendering")
        print(f"backend: {envs.backend}, device: {jax.devices()[0].device_kind}, run folder: {self.dir}", flush=True)
        for index, folder in enumerate(self.folders):
            own_args = dataclasses.replace(args, seed=args.seed + index)
            if not args.eval_only:
                self.enter_context(folder.lock())
            folder.check(own_args)
            self.journals.append(self.enter_context(Journal(index, own_args, folder)))
        if self.step:
            state = stack_seeds([restore_state(state, folder.saved.pop("state")) for folder in self.folders])
        self.state = state
        return state

    def iterations(self, batch_size: int) -> Iterator[float]:
        """Before each iteration still to do, yield the share of training that remains. Then write the result."""
        args = self.args
        if args.eval_only:
            self.evaluate(f"replay-{self.step}.mp4")
        elif self.folders[0].reached.finished:
            print("This run has finished already.")
        else:
            total = args.total_timesteps // batch_size * batch_size
            self.open_logs(total)
            while self.step < total:
                self.stop_if_signalled()
                if time.monotonic() - self.saved_at >= args.checkpoint_interval:
                    self.save()
                if args.eval_frequency and self.step and self.step % args.eval_frequency < batch_size:
                    self.evaluate(f"{self.step}.mp4")
                yield 1 - self.step / total
            self.save()
            self.evaluate(f"{self.step}.mp4")
            self.for_each_journal(lambda journal: journal.finish(self.step, self.seconds))
        if self.failures:
            raise Diverged("; ".join(self.failures))

    def open_logs(self, total: int) -> None:
        for journal in self.journals:
            journal.folder.describe(journal.args)
            journal.open()
        if self.step:
            print(f"Resuming at step {self.step}.", flush=True)
        self.progress = ProgressBar(self.step, total)
        self.callback(lambda: self.progress.close(self.step))
        self.catch_signals()
        self.recorded_at = self.saved_at = time.monotonic()

    def catch_signals(self) -> None:
        """A signal is noted now, and obeyed once the state is whole."""

        def note(number: int, _: Any) -> None:
            self.signal = number

        for number in (signal.SIGINT, signal.SIGTERM):
            earlier = signal.signal(number, note)
            self.callback(signal.signal, number, earlier)

    def for_each_journal(self, write: Callable[[Journal], None]) -> None:
        """A seed that turns out to have diverged is dropped, and the run ends with the last one."""
        for journal in list(self.journals):
            try:
                write(journal)
            except Diverged as error:
                if self.args.num_seeds == 1:
                    raise
                self.journals.remove(journal)
                journal.__exit__(Diverged, error, error.__traceback__)
                self.failures.append(f"seed {journal.args.seed}: {error}")
                say(f"Seed {journal.args.seed} has failed: {error}")
        if not self.journals:
            raise Diverged("; ".join(self.failures))

    def record(self, state: Any, episodes: Episodes, metrics: Metrics) -> None:
        """Check and log one iteration."""
        num_seeds = self.args.num_seeds
        by_seed = Episodes(*(np.asarray(x).reshape(num_seeds, -1) for x in episodes))  # an entry for each step
        scalars = read_metrics(metrics, num_seeds)
        now = time.monotonic()
        elapsed = now - self.recorded_at
        steps = by_seed.over.shape[1]
        speed = {"charts/SPS": (self.step + steps) / (self.seconds + elapsed), "charts/SPS_update": steps / elapsed}

        def write(journal: Journal) -> None:
            own = Episodes(*(x[journal.index] for x in by_seed))
            journal.record(self.step, own, scalars[journal.index], speed)

        self.for_each_journal(write)
        self.state = state
        self.step += steps
        self.seconds += elapsed
        self.recorded_at = now
        self.cores.note(elapsed)
        if self.progress.is_due():
            self.for_each_journal(Journal.flush)
            returns = [journal.average(20)[0] for journal in self.journals if journal.recent]
            self.progress.show(self.step, self.seconds, f"return {np.mean(returns):.1f}" if returns else "")

    def log(self, step: int, scalars: Metrics) -> None:
        """Add points to curves. Each is a number, or with `--num-seeds` may be one for each seed."""
        by_seed = read_metrics(scalars, self.args.num_seeds)
        self.for_each_journal(lambda journal: journal.log(step, by_seed[journal.index]))

    def log_recent_games(self, count: int) -> None:
        """Log the mean return and length of the last `count` episodes, once there is one."""
        for journal in self.journals:
            if journal.recent:
                score, length = journal.average(count)
                journal.log(self.step, {"charts/avg_episodic_return": score, "charts/avg_episodic_length": length})

    def evaluate(self, name: str) -> None:
        """Play the test episodes. `name` is that of the video, if there is one."""
        if not self.args.eval_episodes:
            return
        self.cores.release()  # or the threads and processes that start here would stay on one core
        videos = [folder.path / "videos" / name for folder in self.folders if self.args.capture_video]
        returns = self.player.evaluate(self.args, self.state, self.step, videos, self.stop_if_signalled)
        self.report(f"evaluation at step {self.step}", "eval/episodic_return", "eval_returns", returns, videos)
        if self.held_out:
            unseen = self.player.evaluate(self.held_out, self.state, self.step, [], self.stop_if_signalled)
            self.report("on held-out levels", "eval/held_out_return", "held_out_returns", unseen, [])

    def report(self, title: str, tag: str, result_key: str, returns: np.ndarray, videos: list) -> None:
        def write(journal: Journal) -> None:
            own = returns[journal.index].tolist()
            video = videos[journal.index] if videos else None
            journal.record_evaluation(self.step, tag, own, video)
            journal.result[result_key] = own
            whose = f"seed {journal.args.seed}, " if self.args.num_seeds > 1 else ""
            say(f"{whose}{title}: mean {np.mean(own):.2f} of {np.round(own, 2).tolist()}")
            if video:
                say(f"video: {video}")

        self.for_each_journal(write)

    def save(self) -> None:
        def write(journal: Journal) -> None:
            journal.save(self.step, self.seconds, take_seed(self.state, journal.index, self.args.num_seeds))

        if self.args.save_model and self.step:
            self.for_each_journal(write)
        self.saved_at = time.monotonic()

    def stop_if_signalled(self, save: bool = True) -> None:
        """Exit if asked to. Where the state alone is not enough to go on from, say not to `save` it."""
        if not self.signal:
            return
        if save:
            self.save()
        saved_step = self.journals[0].folder.saved["step"]
        advice = f" To go on from step {saved_step}, repeat the command with --run-dir {shlex.quote(str(self.dir))}"
        say(f"Stopped at step {self.step}.{advice if self.args.save_model else ''}")
        sys.exit(128 + self.signal)


def read_metrics(metrics: Metrics, num_seeds: int) -> list[dict[str, float]]:
    """The numbers to log for each seed."""

    def for_seeds(x: Any) -> list[float]:
        numbers = np.asarray(x).ravel().tolist()
        return numbers * num_seeds if len(numbers) == 1 else numbers

    scalars: list[dict[str, float]] = [{} for _ in range(num_seeds)]
    for tag, metric in metrics.items():
        amounts = for_seeds(metric.amount if isinstance(metric, Total) else metric)
        counts = for_seeds(metric.times) if isinstance(metric, Total) else [1] * num_seeds
        require(len(amounts) == num_seeds, f"the metric {tag} is an array, and a curve needs one number")
        for own, amount, count in zip(scalars, amounts, counts, strict=True):
            if count:
                own[tag] = amount / count
    return scalars
