"""Writing the folders of all a run's seeds. A seed that diverges is dropped, and the others go on."""

import csv
import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cleanrl_utils.harness.envs import Episodes
from cleanrl_utils.harness.errors import Diverged, require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.loops import Metrics
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.projects.project import Project
from cleanrl_utils.harness.simulators.override import as_opened
from cleanrl_utils.harness.storage.description import store_modules
from cleanrl_utils.harness.storage.folder import RunFolder
from cleanrl_utils.harness.storage.parents import Parent
from cleanrl_utils.harness.storage.pytrees import has_buffer, named_leaves, not_finite, to_fields, without_buffer
from cleanrl_utils.harness.training.evaluation import Scores
from cleanrl_utils.harness.training.logger import Logger
from cleanrl_utils.harness.training.seeds import take_seed
from cleanrl_utils.harness.training.summaries import read_metrics


class RunWriter(ExitStack):
    """Making one tries whether checkpoints can hold `first_state`, and writes nothing."""

    def __init__(self, args: RunArgs, project: Project, first_state: Any) -> None:
        super().__init__()
        self.args = args
        self.project = project
        self.loggers: list[Logger] = []  # of the seeds that have not diverged
        self.failures: list[str] = []
        fields = to_fields(first_state)
        self.has_buffer = has_buffer(fields)
        self.first_shapes = shapes_of(fields)
        self.first_not_finite = not_finite(fields)  # Such as scores that start at -inf. These are no divergence.
        self.has_recorded = False

    def take_folders(self, folders: list[RunFolder], envs: Any) -> None:
        modules = self.project.modules()
        reference_scores = opened.reference_scores if (opened := as_opened(envs)) else None
        for index, folder in enumerate(folders):
            own_args = dataclasses.replace(self.args, seed=self.args.seed + index)
            if folder.path.exists():
                folder.create()
            folder.check(own_args, self.project, modules, envs, self.has_buffer)
            self.loggers.append(self.enter_context(Logger(index, own_args, folder, reference_scores)))
        for folder in folders:  # Only now, so that a refusal leaves no new folder behind.
            folder.create()

    def open_logs(self, envs: Any, parents: list[Parent]) -> None:
        for logger in self.loggers:
            logger.folder.begin(logger.args, self.project, parents[logger.index].record if parents else None, envs)
        self.store_modules()
        for logger in self.loggers:
            logger.open()

    def store_modules(self) -> None:
        """Again after the first iteration and at the end, for those that were imported meanwhile."""
        modules = self.project.modules()
        environment_files = self.project.environment_files()
        for logger in self.loggers:
            logger.folder.require_in_place()
            store_modules(logger.folder.path, modules, environment_files)

    def for_each(self, write: Callable[[Logger], None]) -> None:
        for logger in list(self.loggers):
            try:
                write(logger)
            except Diverged as error:
                if self.args.num_seeds == 1:
                    raise
                self.loggers.remove(logger)
                logger.__exit__(Diverged, error, error.__traceback__)
                self.failures.append(f"seed {logger.args.seed}: {error}")
                say(f"Seed {logger.args.seed} has failed: {error}")
        if not self.loggers:
            self.raise_failures()

    def raise_failures(self) -> None:
        if self.failures:
            raise Diverged("; ".join(self.failures))

    def own_part(self, logger: Logger, stacked: Any) -> Any:
        return take_seed(stacked, logger.index, self.args.num_seeds)

    def agent_fields(self, logger: Logger, state: Any) -> Any:
        return self.own_part(logger, without_buffer(to_fields(state)))

    def check_shapes(self, state: Any) -> None:
        """A checkpoint is restored into the first state, so a state that has grown could never be resumed."""
        shapes = shapes_of(to_fields(state))
        for path in sorted(shapes.keys() | self.first_shapes.keys()):
            before, after = self.first_shapes.get(path, "absent"), shapes.get(path, "absent")
            fix = "give it its final shape from the start, or checkpoints cannot be resumed"
            require(before == after, f"{path} was {before} in run.start, and is {after} in run.record: {fix}")

    def record(self, steps: range, state: Callable[[], Any], episodes: Episodes, metrics: Metrics) -> None:
        """One iteration. Its `state` is seldom needed."""
        num_seeds = self.args.num_seeds
        if not self.has_recorded:
            self.has_recorded = True
            self.store_modules()
            if self.args.save_model:
                self.check_shapes(state())
        copies = np.shape(episodes.over)[-1]
        leaves, structure = jax.tree.flatten(episodes)
        rows = [np.asarray(x).reshape(num_seeds, -1) for x in leaves]  # an entry for each step
        by_seed = read_metrics(metrics, num_seeds)

        def write(logger: Logger) -> None:
            def has_diverged() -> bool:
                return bool(not_finite(self.agent_fields(logger, state())) - self.first_not_finite)

            own_episodes = jax.tree.unflatten(structure, [x[logger.index] for x in rows])
            logger.record(steps, copies, own_episodes, by_seed[logger.index], has_diverged)

        self.for_each(write)

    def log(self, step: int, metrics: Metrics) -> None:
        by_seed = read_metrics(metrics, self.args.num_seeds)
        self.for_each(lambda logger: logger.log(step, by_seed[logger.index]))

    def recent_return(self) -> str:
        """For the progress bar."""
        returns = [logger.average(20)[0] for logger in self.loggers if logger.recent]
        return f"return {np.mean(returns):.1f}" if returns else ""

    def record_evaluation(
        self, step: int, state: Any, scores: Scores, unseen: Scores | None, videos: list[Path]
    ) -> None:
        """Log it, and keep each agent that is its seed's best."""
        args = self.args

        def write(logger: Logger) -> None:
            logger.record_evaluation(step, scores, videos[logger.index] if videos else None, held_out=False)
            if unseen:
                logger.record_evaluation(step, unseen, None, held_out=True)
            logger.evaluated = step
            if args.save_model and not args.eval_only:
                score = float(scores.returns[logger.index].mean())
                logger.folder.keep_agent(self.agent_fields(logger, state), step, score, args.keep_checkpoints)

        self.for_each(write)
        if args.eval_out:
            write_episodes(args, scores)

    def save(self, step: int, seconds: float, state: Any, env_state: Any) -> None:
        self.check_shapes(state)
        fields = to_fields(state)
        env_fields = to_fields(env_state, "env_state")

        def write(logger: Logger) -> None:
            own = self.own_part(logger, fields)
            if faults := not_finite(own) - self.first_not_finite:
                raise Diverged(f"the training state is not finite at step {step}: {min(faults)}")
            logger.flush()
            details = {"step": step, "seconds": seconds, "recent": logger.recent, "evaluated": logger.evaluated}
            logger.folder.save(own, self.own_part(logger, env_fields), **details)

        self.for_each(write)

    @property
    def saved_step(self) -> int:
        return self.loggers[0].folder.saved["step"]


def shapes_of(fields: Any) -> dict[str, Any]:
    return {path: np.shape(leaf) for path, leaf in named_leaves(fields).items()}


def write_episodes(args: RunArgs, scores: Scores) -> None:
    """A row for each episode, added to `--eval-out`."""
    path = Path(str(args.eval_out))
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a", newline="", encoding="utf-8") as file:
        table = csv.writer(file, lineterminator="\n")
        if not file.tell():
            table.writerow(["seed", "episode", "return", *(f"info/{key}" for key in scores.info), "env_seed", "cut"])
        for (index, episode), score in np.ndenumerate(scores.returns):
            info = [values[index, episode] for values in scores.info.values()]
            details = [scores.env_seeds[index, episode], int(scores.cut[index, episode])]
            table.writerow([args.seed + index, episode, score, *info, *details])
