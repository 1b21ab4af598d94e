"""What a script's training loop calls. It keeps the budget, and the order of logging, checkpoints and evaluations."""

import inspect
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from cleanrl_utils.harness.checks import check_open_files
from cleanrl_utils.harness.datasets import Dataset
from cleanrl_utils.harness.device import choose_device, run_once
from cleanrl_utils.harness.envs import NO_EPISODES, NO_SIMULATOR, Episodes, VectorEnvs
from cleanrl_utils.harness.errors import Diverged, require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.loops import Metrics
from cleanrl_utils.harness.offline.reading import read_dataset, stand_in_dataset
from cleanrl_utils.harness.progress import ProgressBar, say
from cleanrl_utils.harness.projects.imports import loaded_modules
from cleanrl_utils.harness.projects.project import Project, training_script
from cleanrl_utils.harness.simulators.jax.pool import UNCHANGED, changed_params
from cleanrl_utils.harness.simulators.python.global_seeds import seed_globals
from cleanrl_utils.harness.simulators.python.pool import hold_failures, modules_of, raise_failure
from cleanrl_utils.harness.storage.config import UPLOAD_PENDING
from cleanrl_utils.harness.storage.folder import RunFolder
from cleanrl_utils.harness.storage.frames import frames_in
from cleanrl_utils.harness.storage.parents import inherit_state, read_parent
from cleanrl_utils.harness.storage.paths import run_folders, run_place
from cleanrl_utils.harness.storage.pytrees import BUFFER
from cleanrl_utils.harness.storage.restoring import restore_state
from cleanrl_utils.harness.storage.spaces import read_spaces
from cleanrl_utils.harness.system.cores import CoreChooser
from cleanrl_utils.harness.system.signals import StopRequest
from cleanrl_utils.harness.training.backlog import Backlog, Iteration, is_used_up
from cleanrl_utils.harness.training.compiler import Compiler
from cleanrl_utils.harness.training.console import say_opening, say_restarting, say_resuming, say_stopped
from cleanrl_utils.harness.training.dry_run import end_dry_run, is_dry_run, run_without_buffer, without_placeholders
from cleanrl_utils.harness.training.evaluation import Evaluator, check_same_shapes, copies_at_once
from cleanrl_utils.harness.training.logger import Logger
from cleanrl_utils.harness.training.seeds import (
    all_env_seeds,
    check_arguments,
    mark_stacked,
    one_by_one,
    stack_seeds,
    stack_state,
)
from cleanrl_utils.harness.training.upload import check_upload, publish
from cleanrl_utils.harness.training.video import check_can_draw, prepare_to_record, video_path
from cleanrl_utils.harness.training.writer import RunWriter


class TrainingRun(ExitStack):
    """Nothing is written before `start`.

    Evaluations play `act` in `make_envs(args, seeds)`, as `Evaluator` describes. With `held_out`, they also play in the
    environments of those flags.
    With `--num-seeds`, what `once`, `start` and `jit` return has the seeds on its first axis.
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
        self.args = args
        self.project = Project(training_script(inspect.currentframe(), args.script), args)
        self.evaluator = Evaluator(make_envs, act, blank_memory, programs={})
        self.held_out = held_out
        self.test_envs: Any = None  # closed ones, if evaluations have options of their own
        self.dir = run_place(args)  # With several seeds, its name has `{seed}` in it.
        self.dirs = run_folders(args, self.dir)  # one for each seed
        self.step = 0
        self.seconds = 0.0
        self.env_state: Any = None  # for the next checkpoint, if the simulator's state is in it
        self.resumes_envs = False
        self.is_offline = False  # whether it learns from a data set
        self.steps_due = 0  # in the iteration that has begun
        self.backlog = Backlog()
        self.compiler = Compiler(args.num_seeds)
        self.cores = CoreChooser()
        self.callback(self.cores.release)
        self.training_envs = self.enter_context(ExitStack())
        self.stop_request = self.enter_context(StopRequest())
        if not is_dry_run():
            with ExitStack() as locks:  # A refusal gives back those that were taken.
                self.prepare(locks)
                self.enter_context(locks.pop_all())
            self.enter_context(locks)  # for the folders that are yet to be made

    def prepare(self, locks: ExitStack) -> None:
        args = self.args
        check_open_files(args)
        choose_device(args)
        if args.capture_video or args.upload_model:
            prepare_to_record()
        if args.upload_model:
            check_upload(args)
        trains = not args.eval_only and jax.process_index() == 0
        self.folders = [RunFolder(path, args, locks if trains else None) for path in self.dirs]
        alike = len({folder.reached for folder in self.folders}) == 1
        require(alike, f"the seeds in {self.dir} are at different steps: resume them from the command line")
        self.step = self.folders[0].saved["step"]
        self.seconds = self.folders[0].saved["seconds"]
        if args.eval_env_kwargs:
            self.test_envs = self.evaluator.try_test_set(args)
        seed_globals(args.seed, self.step)

    def env_seeds(self, count: int) -> list[int]:
        """The seeds of `count` training environments, for each of the run's seeds in turn."""
        return all_env_seeds(self.args, "train", self.step, count)

    def per_seed(self, values: Sequence[Any]) -> Any:
        """From a pytree for each seed, an argument for `once` or `jit` that gives each seed its own."""
        num_seeds = self.args.num_seeds
        require(len(values) == num_seeds, f"run.per_seed takes a list of {num_seeds}, and was given {len(values)}")
        return mark_stacked(stack_seeds(values), num_seeds)

    def load_dataset(self, held_out_share: float | None = None) -> Dataset:
        """The data set that `--env-id` names, on the device once for all seeds. Pass it to what `jit` returns.

        That share of its episodes is not trained on. If it is None, some are held out only if it has no environment.
        """
        args = self.args
        self.is_offline = True
        if is_dry_run() or args.eval_only:
            return stand_in_dataset(args)
        dataset, self.project.dataset = read_dataset(args.env_id, held_out_share)
        return jax.device_put(dataset, may_alias=True)

    def once(self, f: Callable, *fixed: Any) -> Any:
        """`f(*fixed)` for each seed, compiled for a single use."""
        num_seeds = self.args.num_seeds
        check_arguments(f, fixed, (), num_seeds)
        loaded_modules()  # The environment's are read now, before they can be edited.
        for_all = one_by_one(num_seeds, f, *fixed)
        needs_no_buffer = is_dry_run() or self.args.eval_only
        return mark_stacked(run_without_buffer(for_all) if needs_no_buffer else run_once(for_all), num_seeds)

    def jit(self, f: Callable, *fixed: Any, convolutions: bool = False, **options: Any) -> Callable:
        """`jax.jit(partial(f, *fixed), **options)`, for each seed. Say if `f` has `convolutions`: a CPU gains by it."""
        return self.compiler.jit(f, fixed, convolutions, options)

    def start(self, state: Any, envs: Any) -> Any:
        """Take the folder, and return its checkpoint's state if it has one, else `state` or its parent's."""
        args = self.args
        self.envs = envs
        self.training_envs.callback(envs.pool.close)
        if is_dry_run():
            end_dry_run(args, self.evaluator, state, envs)
        if args.capture_video:
            check_can_draw(envs)
        if self.test_envs:
            check_same_shapes(envs, self.test_envs)
        replayed = read_spaces(self.dirs[0]) if args.eval_only else None
        trained_space = replayed.observation if replayed else getattr(envs, "observation_space", None)
        self.evaluator = self.evaluator._replace(trained_space=trained_space)
        say_opening(envs, self.dir)
        state = stack_state(without_placeholders(state), args.num_seeds)
        self.writer = self.enter_context(RunWriter(args, self.project, state))
        if args.spread_seeds and args.num_seeds > 1 and not args.eval_only:
            self.compiler.choose_devices(state, envs, self.is_offline)
        if (args.eval_episodes or args.log_info) and envs.backend != NO_SIMULATOR:
            spread = None if self.test_envs or self.is_offline else self.compiler.spread
            self.evaluator.trace(args, state, self.test_envs or envs, spread)
        parents = []
        if args.init_from and not self.step:
            parents = [read_parent(args, args.seed + index) for index in range(args.num_seeds)]
            say(f"Starting from the agent of {args.init_from}, at its step {parents[0].record['step']}.")
            state = inherit_state(state, [parent.state for parent in parents], parents[0].folder)
        self.project.env_modules = modules_of(envs.pool)
        self.writer.take_folders(self.folders, envs)
        folder = self.folders[0]
        self.trains = not args.eval_only and folder.has_more_to_do(args)
        if self.step:
            each_seed = [own.saved.pop("state") for own in self.folders]
            skips_buffer = args.eval_only or (not self.trains and frames_in(each_seed))
            state = restore_state(state, each_seed, self.dir, skipped=[f"state/{BUFFER}"] if skips_buffer else [])
        if self.trains:
            if self.step:
                say_resuming(args, folder, self.step)
            self.writer.open_logs(envs, parents)
            state = self.compiler.place_state(state)
        hold_failures(envs.pool, self.step)
        if isinstance(envs, VectorEnvs) and envs.simulator.threads:
            self.cores.set_apart = set(envs.simulator.threads)
        self.state = mark_stacked(state, args.num_seeds)
        return state

    def resume_envs(self, env_state: Any) -> Any:
        """Where play stood at the checkpoint, if the task is written in JAX. Otherwise, `env_state` as it is."""
        saved = [folder.env_fields for folder in self.folders]
        if not self.trains or None in saved:
            return env_state
        self.resumes_envs = True
        like = self.envs.set_params(env_state, **dict.fromkeys(changed_params(saved[0]), UNCHANGED))
        self.env_state = mark_stacked(restore_state(like, saved, self.dir), self.args.num_seeds)
        return self.env_state

    def iterations(self, batch_size: int, shorten_last: bool = False) -> Iterator[float]:
        """Before each iteration still to do, yield the share of training that remains. Then finish the run.

        The budget is rounded down to whole iterations. With `shorten_last`, what `jit` compiled does the rest of it in
        one more, with a smaller `num_steps`. After a `break`, the run is finished when its `with` block ends.
        """
        args: Any = self.args
        unit = batch_size // args.num_steps if shorten_last else batch_size
        self.total = args.total_timesteps // unit * unit
        self.stop_request.listen()
        if args.eval_only:
            self.training_envs.close()
            self.evaluate()
        elif not self.trains:
            say("This run has finished already.")
        else:
            if self.step and not (self.resumes_envs or self.is_offline):
                say_restarting(self.envs)
                self.writer.for_each(Logger.restart)
            self.resumable_steps = range(self.step, self.total + 1, batch_size)
            self.progress = ProgressBar(self.step, self.total)
            self.callback(lambda: self.progress.close(self.step))
            self.push(self.leave_loop)
            self.recorded_at = self.saved_at = time.monotonic()
            while self.step < self.total:
                self.stop_if_signalled()
                if time.monotonic() - self.saved_at >= args.checkpoint_interval:
                    self.save()
                is_due = args.eval_frequency and self.step % args.eval_frequency < batch_size
                if is_due and any(logger.evaluated != self.step for logger in self.writer.loggers):
                    self.evaluate(beside_training=True)
                left = self.total - self.step
                self.compiler.last_num_steps = left // unit if left < batch_size else 0
                self.steps_due = min(left, batch_size)
                first_step = self.step
                yield 1 - self.step / self.total
                require(self.step > first_step, "call run.record in every iteration, or its steps are not counted")
            self.finish()
        self.wind_up()

    def leave_loop(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """At the end of the `with` block. A loop that was left early is finished, or after an exception saved."""
        if not isinstance(error, KeyboardInterrupt):
            # An iteration that was not recorded may still be running, and closing its environments would crash it.
            with suppress(jax.errors.JaxRuntimeError):  # if it has failed
                jax.block_until_ready(jax.live_arrays())
        is_whole = not is_used_up([self.state, self.env_state])
        if error is None and self.trains:
            require(is_whole, "call run.record with the last iteration's state before leaving the loop")
            self.finish()
            self.wind_up()
        elif isinstance(error, Exception) and not isinstance(error, Diverged) and self.step in self.resumable_steps:
            if self.writer.loggers and self.step > self.writer.saved_step:
                with suppress(Exception):  # The first one is the one to show.
                    self.catch_up()
                    if is_whole:
                        self.save()
                    say_stopped(self.args, self.dir, self.step, self.writer.saved_step)

    def finish(self) -> None:
        self.catch_up()
        self.trains = False
        stopped_early = self.step < self.total
        if stopped_early:
            say(f"The script left its loop at step {self.step} of {self.total}, so the run ends there.")
        self.save()
        self.training_envs.close()  # Some simulators allow only so many copies at a time.
        self.evaluate()
        self.writer.store_modules()
        self.writer.for_each(lambda logger: logger.finish(self.step, self.seconds, stopped_early))

    def wind_up(self) -> None:
        self.stop_request.close()
        if self.args.upload_model:
            self.training_envs.close()
            for logger in self.writer.loggers:
                publish(logger, self.evaluator, self.writer.own_part(logger, self.state), self.step)
                (logger.folder.path / UPLOAD_PENDING).unlink(missing_ok=True)
        self.writer.raise_failures()

    def record(self, state: Any, episodes: Episodes, metrics: Metrics, env_state: Any = None) -> None:
        """Check and log one iteration. The next checkpoint takes its `state`, and a JAX task's `env_state`."""
        steps = np.size(episodes.over) // self.args.num_seeds
        self.add(Iteration(self.step, steps, state, episodes, dict(metrics)), env_state)

    def record_updates(self, state: Any, metrics: Metrics) -> None:
        """`record`, for an iteration that played nothing. It counts as the gradient steps that were due in it."""
        self.add(Iteration(self.step, self.steps_due, jax.block_until_ready(state), NO_EPISODES, dict(metrics)), None)

    def add(self, iteration: Iteration, env_state: Any) -> None:
        self.backlog.add(iteration, env_state)
        self.log_iterations(self.backlog.due())
        self.state = iteration.state
        self.env_state = env_state if self.envs.backend == "jax" else None
        self.step += iteration.steps
        if self.progress.is_due():
            self.writer.for_each(Logger.flush)
            self.progress.show(self.step, self.seconds, self.writer.recent_return())

    def catch_up(self) -> None:
        """Log all that has been put off."""
        self.log_iterations(self.backlog.due(everything=True))

    def log_iterations(self, iterations: list[Iteration]) -> None:
        if not iterations:
            return
        raise_failure(self.envs.pool)
        now = time.monotonic()
        each = (now - self.recorded_at) / len(iterations)
        self.recorded_at = now
        for iteration in iterations:
            seconds = self.seconds + each
            end = iteration.first_step + iteration.steps
            metrics = iteration.metrics | {"charts/SPS": end / seconds, "charts/SPS_update": iteration.steps / each}
            state = partial(self.backlog.state_after, iteration)
            self.writer.record(range(iteration.first_step, end), state, iteration.episodes, metrics)
            self.seconds = seconds
            if self.args.pin_threads and not self.compiler.spread:
                self.cores.note(each)
        if self.envs.backend in ("envpool", "jax"):  # A Python environment needs Python itself, and may raise.
            self.backlog.note(each)
            self.compiler.runs_ahead = self.backlog.at_once > 0

    def log(self, step: int, scalars: Metrics) -> None:
        """Log numbers, and any `Histogram` or `Image`. With `--num-seeds`, each may have a first axis for the seeds."""
        self.catch_up()
        self.writer.log(step, scalars)

    def log_recent_games(self, count: int) -> None:
        """Log the mean return and length of the last `count` episodes, once there is one."""
        self.catch_up()
        for logger in self.writer.loggers:
            if logger.recent:
                score, length = logger.average(count)
                logger.log(self.step, {"charts/avg_episodic_return": score, "charts/avg_episodic_length": length})

    def evaluate(self, beside_training: bool = False) -> None:
        args = self.args
        if not args.eval_episodes or self.envs.backend == NO_SIMULATOR:
            return
        self.catch_up()
        self.cores.release()  # or the threads and processes that start here would stay on one core
        for folder in self.folders:
            folder.require_in_place()
        videos = [video_path(args, folder, self.step) for folder in self.dirs if args.capture_video]
        play = partial(
            self.evaluator.evaluate,
            state=self.compiler.agent_on_one_device(self.state),
            step=self.step,
            each_step=self.stop_if_signalled,
            at_once=copies_at_once(self.envs, args.num_seeds),
            beside_training=beside_training,
        )
        scores = play(args, videos=videos)
        unseen = play(self.held_out) if self.held_out else None
        self.writer.record_evaluation(self.step, self.state, scores, unseen, videos)

    def save(self) -> None:
        self.catch_up()
        if self.args.save_model and self.step:
            self.writer.save(self.step, self.seconds, self.state, self.env_state)
        self.saved_at = time.monotonic()

    def stop_if_signalled(self, save: bool = True) -> None:
        """Exit if asked to. Where the state alone is not enough to go on from, say not to `save` it."""
        if status := self.stop_request.exit_status:
            if not self.args.eval_only:
                self.catch_up()
                if save:
                    self.save()
                say_stopped(self.args, self.dir, self.step, self.writer.saved_step)
            sys.exit(status)
