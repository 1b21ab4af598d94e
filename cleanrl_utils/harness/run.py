"""What a script's training loop calls: a run's logs, evaluations and checkpoints, for each of its seeds."""

import dataclasses
import os
import shlex
import sys
import time
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from cleanrl_utils.harness.chance import seed_globals
from cleanrl_utils.harness.cores import CoreChooser
from cleanrl_utils.harness.device import choose_device, jit_convolutions, run_once
from cleanrl_utils.harness.envs import Episodes
from cleanrl_utils.harness.errors import Diverged, UserError, require
from cleanrl_utils.harness.evaluation import CannotOpen, Player, Scores
from cleanrl_utils.harness.flags import RunArgs, with_flags
from cleanrl_utils.harness.folder import RunFolder
from cleanrl_utils.harness.hub import check_upload
from cleanrl_utils.harness.journal import Journal
from cleanrl_utils.harness.loops import Metrics
from cleanrl_utils.harness.memory import describe_memory
from cleanrl_utils.harness.metrics import read_metrics
from cleanrl_utils.harness.parents import Parent, read_parent
from cleanrl_utils.harness.places import run_folders, run_place
from cleanrl_utils.harness.progress import READER_GONE, ProgressBar, say
from cleanrl_utils.harness.publishing import publish
from cleanrl_utils.harness.python_pool import has_failed, hold_failures, raise_failure
from cleanrl_utils.harness.remarks import describe_extension, remark_on, replay_name
from cleanrl_utils.harness.reports import report_scores, write_episodes
from cleanrl_utils.harness.restoring import inherit_state, only_training_needs, restore_state
from cleanrl_utils.harness.seeds import all_env_seeds, for_each_seed, one_by_one, take_seed
from cleanrl_utils.harness.stops import noting_signals
from cleanrl_utils.harness.video import prepare_to_film

SIGPIPE = 13  # Windows has no name for it.


class Loaded(Exception):
    """Ends a `train` that was called only for what it builds."""

    def __init__(self, player: Player, state: Any, envs: Any) -> None:
        self.player = player
        self.state = state
        self.envs = envs


class TrainingRun(ExitStack):
    """Nothing is written before `start`.

    Evaluations play `act` in `make_envs(args, seeds)`, as `Player` describes. With `held_out`, they also play in the
    environments of those flags. With `--num-seeds`, what `once` and `jit` return has the seeds on its first axis.
    """

    loading: ClassVar[ContextVar[bool]] = ContextVar("loading", default=False)  # If so, `start` raises `Loaded`.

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
        if args.capture_video or args.upload_model:
            prepare_to_film()
        if args.upload_model:
            check_upload(args)
        self.args = args
        self.player = Player(make_envs, act, blank_memory)
        self.held_out = held_out
        self.dir = run_place(args)
        needs = str(args.checkpoint) if args.eval_only else None
        self.folders = [RunFolder(path, needs) for path in run_folders(args, self.dir)]
        alike = len({folder.reached for folder in self.folders}) == 1
        require(alike, f"the seeds in {self.dir} are at different steps: resume them from the command line")
        self.step: int = self.folders[0].saved["step"]
        self.seconds: float = self.folders[0].saved["seconds"]
        self.journals: list[Journal] = []  # of the seeds that have not diverged
        self.failures: list[str] = []
        self.parents: list[Parent] = []
        self.signal = 0
        self.resumable_steps: Container[int] = ()  # those between two iterations
        self.last_num_steps = 0  # of an iteration that the budget ends inside
        self.cores = CoreChooser()
        self.callback(self.cores.release)
        self.training_envs = self.enter_context(ExitStack())
        self.signal_handlers = self.enter_context(ExitStack())
        if not self.loading.get():
            seed_globals(args.seed, self.step)

    @classmethod
    def load(cls, train: Callable, args: RunArgs) -> Loaded:
        """What `train(args)` has built when it calls `start`. The state has only what acting needs."""
        token = cls.loading.set(True)
        try:
            train(args)
        except Loaded as loaded:
            return loaded
        finally:
            cls.loading.reset(token)
        raise UserError("the script's `train` never calls `run.start`")

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        """What training had reached before an exception is saved, if it is still there."""
        if isinstance(error, Exception) and not isinstance(error, Diverged) and self.step in self.resumable_steps:
            if self.journals and self.step > self.journals[0].folder.saved["step"] and not is_used_up(self.state):
                with suppress(Exception):  # The first one is the one to show.
                    self.save()
                    self.say_how_to_resume()
        return bool(super().__exit__(kind, error, trace))

    def env_seeds(self, count: int) -> list[int]:
        """The seeds of `count` training environments, for each of the run's seeds in turn."""
        return all_env_seeds(self.args, "train", self.step, count)

    def once(self, f: Callable, *fixed: Any) -> Any:
        """`f(*fixed)` for each seed, compiled for a single use."""
        for_all = one_by_one(self.args.num_seeds, f, *fixed)
        if os.environ.get("CLEANRL_DESCRIBE"):
            first_obs = [x.first_obs for x in fixed if hasattr(x, "first_obs")]
            describe_memory(self.args, jax.eval_shape(for_all), first_obs)
        return jax.eval_shape(for_all) if self.loading.get() else run_once(for_all)

    def jit(self, f: Callable, *fixed: Any, convolutions: bool = False, **options: Any) -> Callable:
        """`jax.jit(partial(f, *fixed), **options)`, for each seed. Say if `f` has `convolutions`: a CPU gains by it."""
        compiler: Callable = jit_convolutions if convolutions else jax.jit

        @cache
        def compiled(num_steps: int) -> Callable:
            own = [with_flags(x, num_steps=num_steps) if num_steps and isinstance(x, RunArgs) else x for x in fixed]
            return compiler(for_each_seed(self.args.num_seeds, f, *own), **options)

        return lambda *arguments, **named: compiled(self.last_num_steps)(*arguments, **named)

    def start(self, state: Any, envs: Any) -> Any:
        """Take the folder, and return its checkpoint's state if it has one, else `state` or its parent's."""
        args = self.args
        self.envs = envs
        self.training_envs.callback(envs.pool.close)
        if self.loading.get():
            state = restore_state(state, [self.folders[0].saved.pop("state")], self.dir, only_training_needs)
            state = jax.tree.map(lambda x: None if isinstance(x, jax.ShapeDtypeStruct) else x, state)
            raise Loaded(self.player, state, envs)
        require(not args.capture_video or envs.render() is not None, "--capture-video needs rgb_array rendering")
        say(f"backend: {envs.backend}, device: {jax.devices()[0].device_kind}, run folder: {self.dir}")
        remark_on(envs)
        if args.eval_episodes or args.log_info:
            self.player.rehearse(args, state, envs)
        if args.init_from and not self.step:
            self.parents = [read_parent(args, args.seed + index) for index in range(args.num_seeds)]
            state = inherit_state(state, [parent.state for parent in self.parents], self.parents[0].folder)
            say(f"Starting from the agent of {args.init_from}, at its step {self.parents[0].record['step']}.")
        for index, folder in enumerate(self.folders):
            own_args = dataclasses.replace(args, seed=args.seed + index)
            if not args.eval_only:
                self.enter_context(folder.lock())
            folder.check(own_args)
            self.journals.append(self.enter_context(Journal(index, own_args, folder)))
        if self.step:
            if not args.eval_only:
                self.folders[0].check_resumable(state)
            state = restore_state(state, [folder.saved.pop("state") for folder in self.folders], self.dir)
        hold_failures(envs.pool, self.step)
        self.state = state
        return state

    def iterations(self, batch_size: int, shorten_last: bool = False) -> Iterator[float]:
        """Before each iteration still to do, yield the share of training that remains. Then write the result.

        The budget is rounded down to whole iterations. With `shorten_last`, what `jit` compiled does the rest of it in
        one more, with a smaller `num_steps`.
        """
        args: Any = self.args
        unit = batch_size // args.num_steps if shorten_last else batch_size
        total = args.total_timesteps // unit * unit
        if args.eval_only:
            self.training_envs.close()
            self.catch_signals()
            self.evaluate(replay_name(args, self.folders[0].path, self.step))
        elif self.folders[0].reached.finished and not self.folders[0].is_extended_by(args):
            say("This run has finished already.")
        else:
            # Its logs are cut back to the checkpoint, which came before the final evaluation.
            lost_evaluation = self.step if self.folders[0].reached.finished else None
            self.open_logs(total)
            self.resumable_steps = range(self.step, total + 1, batch_size)
            while self.step < total:
                self.stop_if_signalled()
                if time.monotonic() - self.saved_at >= args.checkpoint_interval:
                    self.save()
                is_due = self.step % args.eval_frequency < batch_size if args.eval_frequency else False
                if self.step and (is_due or (self.step == lost_evaluation and args.eval_frequency)):
                    self.evaluate(f"{self.step}.mp4", beside_training=True)
                self.last_num_steps = (total - self.step) // unit if total - self.step < batch_size else 0
                yield 1 - self.step / total
            self.save()
            self.training_envs.close()  # Some simulators allow only so many copies at a time.
            self.evaluate(f"{self.step}.mp4")
            self.for_each_journal(lambda journal: journal.finish(self.step, self.seconds))
        self.signal_handlers.close()
        if args.upload_model:
            self.training_envs.close()
            for journal in self.journals:
                publish(journal, self.player, self.own_state(journal), self.step)
        if self.failures:
            raise Diverged("; ".join(self.failures))

    def open_logs(self, total: int) -> None:
        if self.step:
            say(f"Resuming at step {self.step}.")
        if self.step and self.folders[0].is_extended_by(self.args):
            say(describe_extension(self.args, self.folders[0].path, self.step))
        for journal in self.journals:
            if journal.folder.is_extended_by(self.args):
                journal.folder.extend(self.args)
            journal.folder.describe(
                journal.args, self.parents[journal.index].record if self.parents else None, self.envs
            )
            journal.open()
        self.parents = []
        self.progress = ProgressBar(self.step, total)
        self.callback(lambda: self.progress.close(self.step))
        self.catch_signals()
        self.recorded_at = self.saved_at = time.monotonic()

    def catch_signals(self) -> None:
        """A signal is noted now, and obeyed once the state is whole."""

        def note(number: int) -> None:
            if in_notebook and self.signal:
                raise KeyboardInterrupt
            self.signal = number

        in_notebook = "ipykernel" in sys.modules  # whose process must live on
        self.signal_handlers.enter_context(noting_signals(note, may_exit=not in_notebook))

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

    def own_state(self, journal: Journal) -> Any:
        return take_seed(self.state, journal.index, self.args.num_seeds)

    def record(self, state: Any, episodes: Episodes, metrics: Metrics) -> None:
        """Check and log one iteration."""
        num_seeds = self.args.num_seeds
        leaves, structure = jax.tree.flatten(episodes)
        by_seed = [np.asarray(x).reshape(num_seeds, -1) for x in leaves]  # an entry for each step
        steps = by_seed[0].shape[1]
        if has_failed(self.envs.pool) and is_used_up(self.state):  # so this iteration's state is the one to save
            self.state = state
            self.step += steps
        raise_failure(self.envs.pool)
        scalars = read_metrics(metrics, num_seeds)
        now = time.monotonic()
        elapsed = now - self.recorded_at
        speed = {"charts/SPS": (self.step + steps) / (self.seconds + elapsed), "charts/SPS_update": steps / elapsed}

        def write(journal: Journal) -> None:
            own = jax.tree.unflatten(structure, [x[journal.index] for x in by_seed])
            own_state = partial(take_seed, state, journal.index, num_seeds)
            journal.record(self.step, own, scalars[journal.index] | speed, own_state)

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

    def evaluate(self, name: str, beside_training: bool = False) -> None:
        """Play the test episodes, and keep the agent if it is the best. `name` is that of any video."""
        args = self.args
        if not args.eval_episodes:
            return
        self.cores.release()  # or the threads and processes that start here would stay on one core
        videos = [folder.path / "videos" / name for folder in self.folders if args.capture_video]
        scores = self.play(args, videos, beside_training)

        def write(journal: Journal) -> None:
            report_scores(journal, self.step, scores, videos[journal.index] if videos else None, held_out=False)
            if args.save_model and not args.eval_only:
                score = float(scores.returns[journal.index].mean())
                journal.folder.keep_agent(self.own_state(journal), self.step, score, args.keep_checkpoints)

        self.for_each_journal(write)
        if args.eval_out:
            write_episodes(args, scores)
        if self.held_out:
            unseen = self.play(self.held_out, [], beside_training)
            self.for_each_journal(lambda journal: report_scores(journal, self.step, unseen, None, held_out=True))

    def play(self, args: RunArgs, videos: list[Path], beside_training: bool) -> Scores:
        in_python = self.envs.backend not in ("envpool", "jax")
        at_once = getattr(args, "num_envs", None) if in_python else None
        try:
            return self.player.evaluate(args, self.state, self.step, videos, self.stop_if_signalled, at_once)
        except CannotOpen as error:
            cause: Any = error.__cause__
            if not beside_training:
                raise cause from cause.__cause__
            cure = "Resume with --eval-frequency 0, which evaluates only after training's copies are closed"
            raise UserError(
                f"an evaluation cannot open its environments beside training's: {cause!r}\n{cure}"
            ) from cause

    def save(self) -> None:
        if self.args.save_model and self.step:
            self.for_each_journal(lambda journal: journal.save(self.step, self.seconds, self.own_state(journal)))
        self.saved_at = time.monotonic()

    def stop_if_signalled(self, save: bool = True) -> None:
        """Exit if asked to. Where the state alone is not enough to go on from, say not to `save` it."""
        if not (self.signal or READER_GONE.is_set()):
            return
        if not self.args.eval_only:
            if save:
                self.save()
            self.say_how_to_resume()
        sys.exit(128 + (self.signal or SIGPIPE))

    def say_how_to_resume(self) -> None:
        saved_step = self.journals[0].folder.saved["step"]
        advice = f" To go on from step {saved_step}, repeat the command with --run-dir {shlex.quote(str(self.dir))}"
        say(f"Stopped at step {self.step}.{advice if self.args.save_model else ''}")


def is_used_up(state: Any) -> bool:
    """Whether it was donated to a compiled function."""
    return any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(state))
