"""Playing episodes with a script's `Envs` and `act`."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.simulators.envs import EnvState, Timestep, advance, first_env_state, simulator_of
from cleanrl_utils.harness.simulators.python_env import seeded_globals
from cleanrl_utils.harness.simulators.simulator import SUM, count_rows
from cleanrl_utils.harness.simulators.task import Task
from cleanrl_utils.harness.storage.args import RunArgs, each_seed, with_flags
from cleanrl_utils.harness.system.errors import refusing, require
from cleanrl_utils.harness.system.jaxprs import without_batched_lapack
from cleanrl_utils.harness.training.seeds import env_seeds, for_each_seed
from cleanrl_utils.harness.training.video import Recorder

STEPS_PER_CALL = 32  # of compiled code, where nothing needs Python between the steps
MAX_STEPS = 100_000  # in an episode, unless the flag or the task says otherwise
ENDLESS = 10_000_000  # A time limit above this is a task's way of saying that it has none.
FROM_THE_SIMULATOR = ("simulator", "pool", "raw_step", "first_obs", "handle")  # in any `VectorEnvs`
TOO_MANY_COPIES = "If that is because training's are open too, resume with --eval-frequency 0."


class PlayState(NamedTuple):
    env_state: EnvState
    memory: Any
    key: Array


class Scores(NamedTuple):
    """One seed's evaluation. The arrays are [episodes]."""

    returns: np.ndarray
    seeds: np.ndarray  # of the environments
    cut: np.ndarray  # where the episode had not ended when its steps ran out
    info: dict[str, np.ndarray]  # at each episode's last step, or its sum
    agent_returns: dict[str, np.ndarray]  # in a game; NaN for an agent that did not play


def on_test_set(args: RunArgs, **changes: Any) -> RunArgs:
    return with_flags(args, env_kwargs=args.env_kwargs | args.eval_env_kwargs, **changes)


def for_scores(_: Any, timestep: Timestep) -> Any:
    return timestep.raw_reward, timestep.episode_over, timestep.logs


class Evaluator:
    """A script's environments and policy.

    The policy is `act(args, envs, state, obs, key) -> action`. A recurrent one also takes its recurrent state and the
    copies that are resetting, and also returns its next recurrent state. `blank_memory(copies)` gives the first.
    """

    def __init__(self, make_envs: Callable, act: Callable, blank_memory: Callable | None = None) -> None:
        self.make_envs = make_envs
        self.act = act if blank_memory else lambda *inputs: (act(*inputs[:5]), None)
        self.blank_memory = blank_memory or (lambda copies: None)
        self.task = Task()
        self.stop_if_signalled = lambda: None  # is called at each step of an evaluation

    def open(self, args: RunArgs, seeds: list[int], stand_in: Callable | None = None) -> Any:
        """The script's `Envs` on the test set, or on the simulator that `stand_in(seeds)` gives."""
        return self.make_envs(on_test_set(args, _task=self.task.replace(stand_in=stand_in)), seeds)

    def begin(self, envs: Any, seed: Array) -> PlayState:
        return PlayState(first_env_state(envs), self.blank_memory(count_rows(envs.first_obs)), jax.random.key(seed))

    def player(self, args: RunArgs, envs: Any, num_steps: int, keep: Callable) -> Callable:
        """For each seed, `play`, which gives `keep(action, timestep)` of each step. It serves any first state."""

        def play(args: RunArgs, envs: Any, state: Any, start: PlayState, first_step: int) -> tuple[PlayState, Any]:
            def step(carry: PlayState, t: Array) -> tuple[PlayState, Any]:
                now = carry.env_state
                key = jax.random.fold_in(carry.key, t)
                action, memory = self.act(args, envs, state, now.obs, key, carry.memory, now.resetting)
                after, timestep, _ = advance(envs, now, action)
                return PlayState(after, memory, carry.key), keep(action, timestep)

            return lax.scan(step, start, first_step + jnp.arange(num_steps))

        def play_all(first_obs: Any, handle: Any, *arguments: Any) -> Any:
            own = copy.copy(envs)
            own.first_obs, own.handle = first_obs, handle
            return for_each_seed(args.num_seeds, play, on_test_set(args), own)(*arguments)

        return jax.jit(without_batched_lapack(play_all))

    def trace(self, args: RunArgs, state: Any, example: Any) -> None:
        """A step on the simulator of these environments, so that a fault shows before training and not after."""
        simulator = simulator_of(example)
        is_ours = simulator.first_obs is not None
        copies = count_rows(simulator.first_obs) if is_ours else args.num_seeds
        envs = self.open(args, list(range(copies)), (lambda _: simulator) if is_ours else None)
        start = jax.eval_shape(for_each_seed(args.num_seeds, self.begin, envs), np.uint32(0))
        play = self.player(args, envs, 1, for_scores)
        _, (_, _, logs) = jax.eval_shape(play, envs.first_obs, envs.handle, state, start, 0)
        if not is_ours:
            envs.pool.close()
        require(set(logs.logged) == set(args.log_info), "--log-info: this script's `Envs` passes on no info")

    def steps(self, args: RunArgs, envs: Any, state: Any, seed: Any, keep: Callable, singly: bool = False) -> Iterator:
        """For ever, where play stands and what `keep` takes of each step. The first is current if they go `singly`."""
        simulator = simulator_of(envs)
        num_steps = 1 if singly or envs.handle is None else STEPS_PER_CALL
        play = self.player(args, envs, num_steps, keep)
        # A simulator that is opened again keeps its program, unless `Envs` now holds something else of its own.
        with suppress(Exception):
            own = {name: x for name, x in vars(envs).items() if name not in FROM_THE_SIMULATOR}
            key = cloudpickle.dumps([repr(each_seed(args)[0]), num_steps, own])
            play = simulator.programs.get(key, play)
            simulator.programs = {key: play}
        first = jax.device_put([envs.first_obs, envs.handle])
        now = for_each_seed(args.num_seeds, self.begin, envs)(seed)
        for first_step in itertools.count(0, num_steps):
            now, kept = play(*first, state, now, first_step)
            leaves, structure = jax.tree.flatten(kept)
            by_step = [np.asarray(x).swapaxes(0, int(args.num_seeds > 1)) for x in leaves]
            simulator.raise_failure()
            for row in zip(*by_step, strict=True):
                yield now.env_state, jax.tree.unflatten(structure, row)

    def evaluate(self, args: RunArgs, state: Any, step: int, at_once: int, videos: Sequence[Path] = ()) -> list[Scores]:
        """On environment seeds that belong to this training `step`, with up to `at_once` copies for each seed."""
        # One episode from each environment seed, because the first episodes to end would be the short ones.
        occasion = step + (args.eval_seed << 64)
        count = args.eval_episodes
        seeds = np.array([env_seeds(own.seed, "eval", occasion, count) for own in each_seed(args)])
        rounds = math.ceil(count / at_once)
        seeds = np.pad(seeds, [(0, 0), (0, -count % rounds)], "edge")  # These fill up the last round, and do not count.
        parts: list[Scores] = []
        with seeded_globals(each_seed(args)[0].seed, occasion, 1), ExitStack() as pools:
            reset = None
            for own_seeds in np.hsplit(seeds, rounds):
                if not reset:  # Otherwise the same copies serve again.
                    pools.close()
                with refusing("an evaluation cannot open its environments", Exception, fix=TOO_MANY_COPIES):
                    envs = self.open(args, own_seeds.ravel().tolist(), reset)
                pools.callback(envs.pool.close)
                reset = getattr(simulator_of(envs), "reset", None)
                parts.append(self.first_episodes(args, envs, state, own_seeds, () if parts else videos))
        return [jax.tree.map(lambda *x, i=i: np.hstack(x)[i, :count], *parts) for i in range(args.num_seeds)]

    def first_episodes(self, args: RunArgs, envs: Any, state: Any, seeds: np.ndarray, videos: Sequence[Path]) -> Scores:
        """Of each copy. The arrays are [seeds, copies]."""
        playing = np.ones(seeds.shape, bool)
        returns = np.zeros(seeds.shape)
        info: dict[str, Any] = {}
        agent_returns: dict[str, Any] = {}
        time_limit = simulator_of(envs).time_limit
        max_steps = args.eval_max_steps or max(MAX_STEPS, math.ceil(time_limit if time_limit <= ENDLESS else 0))
        steps = self.steps(args, envs, state, np.uint32(seeds[:, 0]).squeeze(), for_scores, singly=bool(videos))
        with ExitStack() as files:
            recorders = [files.enter_context(Recorder(path, envs, i * len(seeds[0]))) for i, path in enumerate(videos)]
            for count, (env_state, (reward, over, logs)) in enumerate(steps, start=1):
                self.stop_if_signalled()
                for fault, where in logs.faults.items():
                    require(not (where & playing).any(), f"{fault} in an evaluation")
                for found, values in [(info, logs.logged), (agent_returns, logs.agent_returns)]:
                    for name, x in values.items():
                        before = found.get(name, 0.0)
                        found[name] = np.where(playing, before + x if name.endswith(SUM) else x, before)
                returns += np.where(playing, reward, 0)
                playing &= ~over
                if count == max_steps or not playing.any():
                    break
                for recorder in itertools.compress(recorders, playing[:, 0]):
                    recorder.add_frame(env_state)
        return Scores(returns, seeds, playing, {word.removesuffix(SUM): x for word, x in info.items()}, agent_returns)
