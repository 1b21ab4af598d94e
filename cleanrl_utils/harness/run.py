"""What a script's training loop calls. It keeps the budget, and the order of logging, checkpoints and evaluations."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cleanrl_utils.harness.simulators.envs import Episodes, simulator_of
from cleanrl_utils.harness.simulators.jax_pool import changed_params
from cleanrl_utils.harness.simulators.python_env import seed_globals
from cleanrl_utils.harness.simulators.simulator import NO_SIMULATOR, count_rows
from cleanrl_utils.harness.storage.args import RunArgs, with_flags
from cleanrl_utils.harness.storage.description import store_project
from cleanrl_utils.harness.storage.folder import RunFolder
from cleanrl_utils.harness.storage.paths import PRUNED
from cleanrl_utils.harness.storage.pytrees import agent_fields, is_in_buffer, without_buffer
from cleanrl_utils.harness.storage.restoring import IN_BUFFER, restore_state
from cleanrl_utils.harness.storage.spaces import Spaces
from cleanrl_utils.harness.system.console import Progress, say
from cleanrl_utils.harness.system.cores import CoreChooser
from cleanrl_utils.harness.system.device import run_once, size_in_bytes
from cleanrl_utils.harness.system.errors import Diverged, require
from cleanrl_utils.harness.training import upload
from cleanrl_utils.harness.training.calls import Run
from cleanrl_utils.harness.training.dataset import Dataset, read_dataset
from cleanrl_utils.harness.training.loading import DryRun
from cleanrl_utils.harness.training.logger import Logger
from cleanrl_utils.harness.training.metrics import Metrics
from cleanrl_utils.harness.training.parent import inherit
from cleanrl_utils.harness.training.rehearsal import Rehearsal, Sizing
from cleanrl_utils.harness.training.replay import Replay
from cleanrl_utils.harness.training.reports import Reporter
from cleanrl_utils.harness.training.seeds import gathered, take_seed
from cleanrl_utils.harness.training.spread import Spread
from cleanrl_utils.harness.training.tracking import Tracker
from cleanrl_utils.harness.training.writer import Writer

NO_EPISODES = Episodes(over=np.zeros((0, 1), bool), returns=np.zeros((0, 1)), lengths=np.zeros((0, 1), int))
BRIEF = 0.02  # seconds. Beside a longer iteration, the time for logging does not count.
MISSPELT = "if that is misspelt, its results are wrong. If the event is only rare, they stand"


class TrainingRun(Run):
    """A run that trains and writes its folders, from `start` on. With `--eval-only`, the script gets a `Replay`."""

    seconds = 0.0
    unwritten: Any = None  # the steps, episodes and metrics of an iteration whose logs lag
    parents: Sequence[Any] = ()  # the record of each seed's
    env_state: Any = None  # for the next checkpoint, if the simulator's state is in it

    def __new__(cls, args: RunArgs, *others: Any, **named: Any) -> Any:
        if args._task:  # Only `load_agent` gives `train` a task.
            return DryRun(args, *others, **named)
        if os.getenv("CLEANRL_DESCRIBE"):
            return (Rehearsal if args._members else Sizing)(args, *others, **named)
        return Replay(args, *others, **named) if args.eval_only else super().__new__(cls)

    def prepare(self) -> None:
        super().prepare()
        args = self.args
        self.cores = self.enter_context(CoreChooser())
        if args.upload_model:
            upload.check_token()
        if jax.process_index() == 0:
            self.folders = [RunFolder(*own, self) for own in zip(self.dirs, self.each_args, strict=True)]
            alike = len({folder.reached for folder in self.folders}) == 1
            require(alike, f"the seeds in {self.dir} are at different steps: resume them from the command line")
            self.step = self.folders[0].saved["step"]
            self.seconds = self.folders[0].saved["seconds"]
        seed_globals(self.each_args[0].seed, self.step)

    def load_dataset(self, held_out_share: float | None = None) -> Dataset:
        """The data set that `--env-id` names, on the device once for all seeds. Pass it to what `jit` returns.

        That share of its episodes is not trained on. If it is None, some are held out only if it has no environment.
        """
        self.is_offline = True
        return self.read(self.args.env_id, held_out_share)

    def load_prior_data(self, name: str, envs: Any) -> Dataset:
        """The same for a script that also plays. The data set minari/ID must have the spaces of these environments."""
        require(envs.backend != NO_SIMULATOR, f"{name} names no environment: give --env-id the task to play")
        return self.read(name, 0, Spaces(envs.observation_space, envs.action_space))

    def read(self, name: str, *options: Any) -> Dataset:
        dataset, spaces, record = read_dataset(name, *options)
        self.dataset = record if name == self.args.env_id else {"name": name, "hash": record["hash"]}
        self.evaluator.task = self.evaluator.task.replace(source=(spaces, record))
        return jax.device_put(dataset, may_alias=True)

    def compute(self, f: Callable[[], Any]) -> Any:
        return run_once(f)

    def start(self, state: Any, envs: Any) -> Any:
        """Take the folder, and return its checkpoint's state if it has one, else `state` or its parent's."""
        args = self.args
        self.simulator = simulator = simulator_of(envs)
        can_spread = self.is_offline or simulator.can_spread  # Python would only take turns.
        self.writer = Writer(args.num_seeds, state)
        self.check(state, envs, simulator.observation_space)
        spaces = Spaces(simulator.observation_space, simulator.action_space, simulator.mask_source)
        buffer_bytes = size_in_bytes([x for keys, x in jax.tree.leaves_with_path(state) if is_in_buffer(keys)])
        for folder in self.folders:
            folder.check(self.project, spaces.as_json(), needs_buffer=buffer_bytes > 0)
        if args.upload_model:
            upload.check_code({code.path: code.source for code in (self.script, *self.project.modules.values())})  # type: ignore[attr-defined]
        self.trains = self.folders[0].has_more_to_do
        self.state = self.first_state(state, spaces)
        trackers = [self.enter_context(Tracker(x)) if args.track and self.trains else None for x in self.folders]
        for folder in self.folders:  # Only now, so that a refusal leaves no new folder behind.
            folder.take()
        if not self.trains:
            return self.state
        simulator.steps = self.step
        if self.step:
            say(f"Resuming at step {self.step}.")
        for index, attributes in enumerate(x for folder in self.folders for x in folder.saved.get("attributes", ())):
            for name, value in attributes.items():
                envs.set_attr(name, value, indices=[index])
        reference_scores = simulator.reference_scores and self.dataset and self.dataset["reference_scores"]
        details = {"device": jax.devices()[0].device_kind, "backend": simulator.backend, "dataset": self.dataset}
        for index, (folder, parent, teacher) in enumerate(zip_longest(self.folders, self.parents, self.teachers)):
            folder.begin(self.project, spaces.as_json(), **details, parent=parent, teacher=teacher)
            self.writer.loggers.append(Logger(index, folder, Reporter(folder.args, reference_scores), trackers[index]))
        if can_spread and args.spread_seeds and args.num_seeds > 1:
            self.spread_seeds(Spread(args.num_seeds, jax.local_devices(), buffer_bytes))
        return self.state

    def first_state(self, state: Any, spaces: Spaces) -> Any:
        if self.step:
            saved = [folder.saved.pop("state") for folder in self.folders]
            # A finished run leaves Atari's frames on the disk.
            skips_buffer = not self.trains and any(getattr(x, "is_frames", False) for x in jax.tree.leaves(saved))
            return restore_state(state, saved, self.dir, skipped=[IN_BUFFER] if skips_buffer else [])
        if self.args.init_from:
            state, self.parents = inherit(self, state, spaces)
        return state

    def spread_seeds(self, spread: Spread) -> None:
        if spread.mesh.size > 1:
            say(f"The {spread.num_seeds} seeds train on {spread.mesh.size} devices.")
            self.spread = spread
            self.state = spread.place_state(self.state)
            if not self.is_offline:
                copies = count_rows(self.simulator.first_obs) // spread.num_seeds
                self.simulator.spread(spread.mesh.size, spread.per_device * copies)

    def resume_envs(self, env_state: Any) -> Any:
        """Where play stood at the checkpoint, if the task is written in JAX. Otherwise, `env_state` as it is."""
        saved = [folder.saved.get("envs") for folder in self.folders]
        if not self.trains or None in saved:
            return env_state
        changed = dict.fromkeys(changed_params(saved[0]))
        like = self.envs.set_params(env_state, **changed) if changed else env_state
        self.env_state = restore_state(like, saved, self.dir)
        return self.env_state

    def iterations(self, batch_size: int, shorten_last: bool = False) -> Iterator[float]:
        """Before each iteration still to do, yield the share of training that remains. Then finish the run.

        The budget is rounded down to whole iterations. With `shorten_last`, what `jit` compiled does the rest of it in
        one more, with a smaller `num_steps`. After a `break`, the run is finished when its `with` block ends.
        """
        args: Any = self.args
        unit = batch_size // args.num_steps if shorten_last else batch_size
        self.total = (args.steps_beyond_budget + args.total_timesteps) // unit * unit
        self.stop_request.listen()
        if not self.trains:
            say("This run has finished already.")
            return self.wind_up()
        if self.step and self.env_state is None and not self.is_offline:
            say("The environments restart, so episodes are logged in the order in which they began.")
            for logger in self.writer.loggers:
                logger.has_restarted = True
                logger.sums = dict.fromkeys(logger.sums, 0.0)
        self.resumable_steps = range(self.step, self.total + 1, batch_size)
        self.progress = Progress(self.step, self.total)
        self.enter_context(self.progress.bar)
        self.push(self.leave_loop)
        self.recorded_at = self.saved_at = time.monotonic()
        self.passes.clear()  # Pretraining and a warm-up are no part of the budget.
        self.played = 0
        first_step = self.step
        while self.step < self.total:
            self.stop_if_signalled()
            if args._members:
                self.drop_pruned()
            if time.monotonic() - self.saved_at >= args.checkpoint_interval:
                self.save()
            is_due = args.eval_frequency and self.step % args.eval_frequency < max(batch_size, self.step - first_step)
            if is_due and any(logger.evaluated != self.step for logger in self.writer.loggers):
                self.evaluate()
            self.steps_due = min(self.total - self.step, batch_size)
            self.last_num_steps = self.steps_due % batch_size // unit
            first_step = self.step
            yield 1 - self.step / self.total
            require(self.step > first_step, "call run.record in every iteration, or its steps are not counted")
            require(self.played <= 0, "steps were played and not counted: call run.record after each compiled call")
        self.finish()

    def record(self, state: Any, episodes: Episodes, metrics: Metrics, env_state: Any = None) -> None:
        """Check and log one iteration. The next checkpoint takes its `state`, and a JAX task's `env_state`."""
        self.played -= episodes.over.size
        self.add(episodes.over.size // self.args.num_seeds, state, episodes, metrics)
        self.env_state = env_state if self.envs.backend == "jax" else None

    def record_updates(self, state: Any, metrics: Metrics) -> None:
        """`record`, for an iteration that played nothing. It counts as the gradient steps that were due in it."""
        calls = max(self.passes.values(), default=0)
        fit = calls in (0, 1, self.steps_due)  # A script may take one gradient step in each.
        require(fit, f"{calls} iterations would count as one: call run.record_updates after each")
        self.passes.clear()
        self.played = 0  # The budget is in gradient steps.
        self.add(self.steps_due, jax.block_until_ready(state), NO_EPISODES, metrics)

    def add(self, steps: int, state: Any, episodes: Episodes, metrics: Metrics) -> None:
        """Brief iterations of a JAX task are logged one behind, so that Python works while the next one runs."""
        self.catch_up(state)
        played = range(self.step, self.step + steps)
        # Meanwhile, the script could donate a part of its state, or change one of NumPy's arrays.
        parts = set(map(id, jax.tree.leaves(state)))
        if self.may_lag and not any(id(x) in parts or type(x) is np.ndarray for x in jax.tree.leaves(metrics)):
            self.unwritten = played, episodes, dict(metrics)
        else:
            self.write(state, played, episodes, metrics)
        self.state, self.step = state, played.stop

    def catch_up(self, state: Any = None) -> None:
        """Before all else that writes. An iteration that fails its checks stays unwritten, and so is never saved."""
        if self.unwritten:
            self.write(self.state if state is None else state, *self.unwritten)
            self.unwritten = None

    def write(self, state: Any, played: range, episodes: Episodes, metrics: Metrics) -> None:
        np.asarray(episodes.over)  # which waits for the iteration
        self.simulator.raise_failure()
        if played.start == self.resumable_steps.start:
            self.store_modules()
            if self.args.save_model:
                self.writer.check_shapes(state)
        now = time.monotonic()
        seconds, self.recorded_at = now - self.recorded_at, now
        self.seconds += seconds
        speeds = {"charts/SPS": played.stop / self.seconds, "charts/SPS_update": len(played) / seconds}
        self.writer.record(played, state, episodes, {**metrics, **speeds})
        self.may_lag = seconds < BRIEF and self.envs.backend == "jax"
        if self.args.pin_threads and not self.spread:
            self.cores.note(seconds, self.may_lag)
        if self.progress.is_due(played.stop):
            self.writer.for_each(Logger.flush)
            self.progress.show(self.writer.recent_return())

    def log(self, step: int, scalars: Metrics) -> None:
        """Log numbers, and any `Histogram` or `Image`. With `--num-seeds`, an array has a row for each seed."""
        self.catch_up()
        self.writer.log(step, scalars)

    def log_recent_games(self, count: int) -> None:
        """Log the mean return and length of the last `count` episodes, once there is one."""
        self.catch_up()
        for logger in self.writer.loggers:
            if logger.recent:
                score, length = logger.average(count)
                logger.log(self.step, {"charts/avg_episodic_return": score, "charts/avg_episodic_length": length})

    def store_modules(self) -> None:
        """Those that were imported meanwhile, and the data files that were read."""
        self.project.find_modules()
        for folder in self.folders:
            folder.require_in_place()
            store_project(folder.path, folder.config, self.project)

    def agent(self) -> Any:
        """The state without its buffer, on one device."""
        return gathered(without_buffer(self.state))

    def videos(self) -> list[Path]:
        return [folder / f"videos/{self.step}.mp4" for folder in self.dirs]

    def evaluate(self) -> None:
        self.catch_up()
        if self.args.eval_episodes and self.envs.backend != NO_SIMULATOR:
            self.cores.close()  # or the threads and processes that start here would stay on one core
            self.writer.for_each(Logger.flush)
            videos = self.videos() if self.args.capture_video else []
            self.writer.record_evaluation(self.step, self.state, self.play(self.agent(), videos), videos)

    def save(self) -> None:
        self.catch_up()
        if self.args.save_model and self.step:
            self.store_modules()
            self.writer.save(self.step, self.seconds, self.state, self.env_state, self.simulator.attributes)
        self.saved_at = time.monotonic()

    def drop_pruned(self) -> None:
        """Their rows train on unlogged, since a smaller program would have to be compiled and restart the others."""
        if pruned := [logger for logger in self.writer.loggers if (logger.folder.path / PRUNED).exists()]:
            self.save()
            self.writer.loggers = [logger for logger in self.writer.loggers if logger not in pruned]
            if not self.writer.loggers:
                sys.exit()

    def stop(self, save: bool) -> None:
        self.catch_up()
        if save:
            self.save()
        saved_step = self.writer.loggers[0].folder.saved["step"]
        advice = f" To go on from step {saved_step}, repeat the command with --run-dir {shlex.quote(str(self.dir))}"
        say(f"Stopped at step {self.step}.{advice if self.args.save_model and saved_step else ''}")

    def leave_loop(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """At the end of the `with` block. A loop that was left early is finished, or after an exception saved."""
        if not isinstance(error, KeyboardInterrupt):
            # An iteration that was not recorded may still be running, and closing its environments would crash it.
            with suppress(jax.errors.JaxRuntimeError):  # if it has failed
                jax.block_until_ready(jax.live_arrays())
        arrays = [x for x in jax.tree.leaves([self.state, self.env_state]) if isinstance(x, jax.Array)]
        is_whole = not any(x.is_deleted() for x in arrays)  # by being donated
        if error is None and self.trains:
            require(is_whole, "call run.record with the last iteration's state before leaving the loop")
            self.finish()
        elif error:
            with suppress(Exception):  # The first one is the one to show.
                self.catch_up()
                is_fault = isinstance(error, Exception) and not isinstance(error, Diverged)
                is_unsaved = self.step > self.writer.loggers[0].folder.saved["step"]
                if is_fault and is_unsaved and self.step in self.resumable_steps:
                    self.stop(save=is_whole)

    def finish(self) -> None:
        self.trains = False
        stopped_early = self.step < self.total
        if stopped_early:
            require(not self.args._members, "the script left its loop, which each run of a sweep must do for itself")
            say(f"The script left its loop at step {self.step} of {self.total}, so the run ends there.")
        self.save()
        self.training_envs.close()  # Some simulators allow only so many copies at a time.
        self.evaluate()
        self.store_modules()
        self.writer.for_each(lambda logger: logger.finish(self.step, self.seconds, stopped_early))
        unseen = self.simulator.unseen_keys
        require(self.resumable_steps.start or not unseen, f"no step of this run had {unseen} in its info: {MISSPELT}")
        self.wind_up()

    def wind_up(self) -> None:
        self.stop_request.close()
        self.training_envs.close()
        if self.args.upload_model:
            self.publish()
        if not self.args._members:  # The launcher sees which are unfinished, and the script goes on for the others.
            self.writer.raise_failures()

    def publish(self) -> None:
        """Upload each seed's folder, with a video of its final agent if the environment can be recorded."""
        videos = self.videos()
        if not videos[0].exists():
            try:
                filmed = with_flags(self.args, eval_episodes=1, capture_video=True)
                self.evaluator.evaluate(filmed, self.agent(), self.step, 1, videos)
            except Exception as error:  # Environments have many ways of not drawing.
                say(f"warning: the model card has no video: {error}")
                for video in videos:
                    video.unlink(missing_ok=True)
        for index, folder in enumerate(self.folders):
            if (folder.path / "result.json").exists():
                upload.upload(folder, take_seed(agent_fields(self.state), index, len(videos)), videos[index])
