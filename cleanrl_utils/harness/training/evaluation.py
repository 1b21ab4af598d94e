"""Playing test episodes with a script's `Envs` and `act`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.checks import MOST_COPIES
from cleanrl_utils.harness.envs import EnvState, Simulator, StepLogs, first_env_state, logs_of, tally
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.flags import RunArgs, for_evaluation
from cleanrl_utils.harness.simulators.override import as_opened, overriding, scaling_as
from cleanrl_utils.harness.simulators.python.global_seeds import seeded_globals
from cleanrl_utils.harness.simulators.python.pool import PythonPool, hold_failures, raise_failure
from cleanrl_utils.harness.training.eval_programs import EvalProgram
from cleanrl_utils.harness.training.seeds import all_env_seeds, for_each_seed
from cleanrl_utils.harness.training.spread import Spread
from cleanrl_utils.harness.training.video import Recorder

STEPS_PER_CALL = 32  # of compiled code, where nothing needs Python between the steps
MAX_STEPS = 100_000  # in an episode, unless the flag or the task says otherwise
ENDLESS = 10_000_000  # A time limit above this is a task's way of saying that it has none.


class EvalState(NamedTuple):
    """What is carried from one step of an evaluation to the next."""

    env_state: EnvState
    recurrent_state: Any
    key: Array


class EvalSteps(NamedTuple):
    reward: Any
    over: Any
    logs: StepLogs


class Scores(NamedTuple):
    """The arrays are [seeds, episodes]."""

    returns: np.ndarray
    env_seeds: np.ndarray
    cut: np.ndarray  # where the episode had not ended when its steps ran out
    info: dict[str, np.ndarray]  # at each episode's last step
    agent_returns: dict[str, np.ndarray]  # in a game; NaN for an agent that did not play


class Evaluator(NamedTuple):
    """A script's environments and policy.

    The policy is `act(args, envs, state, obs, key) -> action`. A recurrent one also takes its recurrent state and the
    copies that are resetting, and also returns its next recurrent state. `blank_memory(copies)` gives the first.
    """

    make_envs: Callable
    act: Callable
    blank_memory: Callable | None = None
    trained_space: Any = None  # of the observations
    programs: dict[str, EvalProgram] | None = None  # where to keep compiled code for later evaluations

    def evaluate(
        self,
        args: RunArgs,
        state: Any,
        step: int = 0,
        videos: Sequence[Path] = (),
        each_step: Callable = lambda: None,
        at_once: int | None = None,
        beside_training: bool = False,
    ) -> Scores:
        """On environment seeds that belong to this training `step`, with up to `at_once` copies for each seed."""
        args = for_evaluation(args)
        # One episode from each environment seed, because the first episodes to end would be the short ones.
        occasion = step + (args.eval_seed << 64)
        seeds = np.reshape(all_env_seeds(args, "eval", occasion, args.eval_episodes), (args.num_seeds, -1))
        num_rounds = math.ceil(args.eval_episodes / (at_once or args.eval_episodes))
        spare = -args.eval_episodes % num_rounds  # These fill up the last round, and do not count.
        rounds = np.split(np.pad(seeds, [(0, 0), (0, spare)], "edge"), num_rounds, axis=1)
        parts: list[Scores] = []
        programs = {} if self.programs is None else self.programs
        program = programs.setdefault(f"{args!r} {num_rounds} {bool(videos)}", EvalProgram(args.num_seeds))
        with seeded_globals(args.seed, occasion, 1), scaling_as(self.trained_space), ExitStack() as pools:
            opened = None
            for round_seeds in rounds:
                if opened and isinstance(opened.pool, PythonPool):  # The same copies serve.
                    envs = self.reset_envs(args, opened, round_seeds.ravel().tolist())
                else:
                    pools.close()
                    with program.reuse.opening():
                        envs = self.open_envs(args, round_seeds.ravel().tolist(), beside_training)
                    pools.callback(envs.pool.close)
                    opened = as_opened(envs)
                num_steps = STEPS_PER_CALL if envs.handle is not None and not videos else 1
                initialise, play = program.compiled(envs, self.initialise, self.player(args, num_steps))
                first = initialise(np.uint32(round_seeds[:, 0]).squeeze())
                scores = play_episodes(args, envs, first, partial(play, state), () if parts else videos, each_step)
                parts.append(scores._replace(env_seeds=round_seeds))
        return jax.tree.map(lambda *x: np.hstack(x)[:, : args.eval_episodes], *parts)

    def open_envs(self, args: RunArgs, seeds: list[int], beside_training: bool) -> Any:
        try:
            envs = self.make_envs(args, seeds)
        except Exception as error:
            if not beside_training:
                raise
            fix = "Resume with --eval-frequency 0, which evaluates only after training's copies are closed"
            raise UserError(
                f"an evaluation cannot open its environments beside training's: {error!r}\n{fix}"
            ) from error
        hold_failures(envs.pool)
        return envs

    def reset_envs(self, args: RunArgs, opened: Simulator, seeds: list[int]) -> Any:
        first_obs, _ = opened.pool.reset(seed=seeds)
        with overriding(lambda _: opened._replace(first_obs=first_obs)):
            return self.make_envs(args, seeds)

    def try_test_set(self, args: RunArgs) -> Any:
        """The environments of `--eval-env-kwargs`, opened and closed again before training's are opened."""
        with seeded_globals(args.seed):
            try:
                envs = self.make_envs(for_evaluation(args), list(range(args.num_seeds)))
            except UserError as error:
                raise UserError(f"with --eval-env-kwargs, {error}") from error
            envs.pool.close()
        return envs

    def trace(self, args: RunArgs, state: Any, example_envs: Any, spread: Spread | None) -> None:
        """Trace a step of an evaluation, so that a fault in its code shows before training and not after."""
        args = for_evaluation(args)
        opened = as_opened(example_envs)
        copies = len(jax.tree.leaves(opened.first_obs)[0]) if opened else args.num_seeds
        with overriding((lambda _: opened) if opened else None), scaling_as(self.trained_space):
            envs = self.make_envs(args, list(range(copies)))

        def first_step(envs: Any, state: Any) -> EvalSteps:
            _, steps = self.play(args, envs, 1, state, self.initialise(envs, np.uint32(0)), 0)
            return steps

        steps = jax.eval_shape(for_each_seed(args.num_seeds, first_step, envs, spread=spread), state)
        if not opened:
            envs.pool.close()
        require(set(steps.logs.logged) == set(args.log_info), "--log-info: this script's `Envs` passes on no info")

    def initialise(self, envs: Any, seed: Any) -> EvalState:
        env_state = first_env_state(envs)
        recurrent_state = self.blank_memory(len(env_state.resetting)) if self.blank_memory else None
        return EvalState(env_state, recurrent_state, jax.random.key(seed))

    def player(self, args: RunArgs, num_steps: int) -> Callable:
        return lambda envs, *rest: self.play(args, envs, num_steps, *rest)

    def play(
        self, args: RunArgs, envs: Any, num_steps: int, state: Any, start: EvalState, first_step: Any
    ) -> tuple[EvalState, EvalSteps]:
        def step(carry: EvalState, t: Array) -> tuple[EvalState, EvalSteps]:
            now, recurrent_state = carry.env_state, carry.recurrent_state
            key = jax.random.fold_in(carry.key, t)
            if self.blank_memory:
                action, recurrent_state = self.act(args, envs, state, now.obs, key, recurrent_state, now.resetting)
            else:
                action = self.act(args, envs, state, now.obs, key)
            handle, timestep = envs.step(now.handle, action)
            after, _ = tally(now._replace(handle=handle), timestep)
            outcome = EvalSteps(timestep.raw_reward, timestep.episode_over, logs_of(timestep))
            return EvalState(after, recurrent_state, carry.key), outcome

        return lax.scan(step, start, first_step + np.arange(num_steps))


def play_episodes(
    args: RunArgs, envs: Any, first: EvalState, play: Callable, videos: Sequence[Path], each_step: Callable
) -> Scores:
    """The first episode of each copy."""
    playing = np.ones(first.env_state.resetting.shape, bool).reshape(args.num_seeds, -1)
    info = {key: np.full(playing.shape, np.nan) for key in args.log_info}
    returns = np.zeros(playing.shape)
    agent_returns: dict[str, np.ndarray] = {}

    def steps() -> Iterator[EvalSteps]:
        now = first
        t = 0
        while True:
            each_step()
            for i, recorder in enumerate(recorders):
                if playing[i, 0]:
                    recorder.add_frame(now.env_state)
            now, outcomes = play(now, t)
            leaves, structure = jax.tree.flatten(outcomes)
            by_step = [np.asarray(x).reshape(args.num_seeds, -1, playing.shape[1]).swapaxes(0, 1) for x in leaves]
            raise_failure(envs.pool)
            for row in zip(*by_step, strict=True):
                yield jax.tree.unflatten(structure, row)
                t += 1

    with ExitStack() as files:
        recorders = [files.enter_context(Recorder(path, envs, i * playing.shape[1])) for i, path in enumerate(videos)]
        for _, outcome in zip(range(max_steps(args, envs)), steps(), strict=False):
            for fault, where in outcome.logs.faults.items():
                if (where & playing).any():
                    raise UserError(f"{fault} in an evaluation")
            for key, values in outcome.logs.logged.items():
                np.copyto(info[key], values, where=playing)
            for name, values in outcome.logs.agent_returns.items():
                agent_returns[name] = np.where(playing, values, agent_returns.get(name, np.nan))
            returns[playing] += outcome.reward[playing]
            playing &= ~outcome.over
            if not playing.any():
                break
    return Scores(returns, env_seeds=np.zeros(0), cut=playing, info=info, agent_returns=agent_returns)


def max_steps(args: RunArgs, envs: Any) -> int:
    opened = as_opened(envs)
    own_limit = opened.time_limit if opened and opened.time_limit <= ENDLESS else 0
    return args.eval_max_steps or max(MAX_STEPS, math.ceil(own_limit))


def check_same_shapes(training_envs: Any, test_envs: Any) -> None:
    def shapes(envs: Any) -> str:
        observations = jax.tree.map(lambda x: x.shape[1:], envs.first_obs)
        return f"observations of {observations} and actions of {getattr(envs, 'action_space', 'its game')}"

    trained, tested = shapes(training_envs), shapes(test_envs)
    require(trained == tested, f"with --eval-env-kwargs the task has {tested}, and in training {trained}")


def copies_per_seed(envs: Any, num_seeds: int) -> int:
    return len(jax.tree.leaves(envs.first_obs)[0]) // num_seeds


def copies_at_once(training_envs: Any, num_seeds: int) -> int:
    """An evaluation opens no more Python environments than training has, since some allow only so many."""
    if training_envs.backend in ("envpool", "jax"):
        return MOST_COPIES["envpool"] // num_seeds
    return copies_per_seed(training_envs, num_seeds)
