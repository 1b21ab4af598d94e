"""Playing test episodes with a script's `Envs` and `act`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.chance import own_globals
from cleanrl_utils.harness.envs import EnvState, Notes, first_env_state, notes_of, tally
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.python_pool import PythonPool, hold_failures, raise_failure
from cleanrl_utils.harness.seeds import all_env_seeds, for_each_seed
from cleanrl_utils.harness.standins import as_opened, standing_in
from cleanrl_utils.harness.video import open_film

STRETCH = 32  # steps in one compiled call, where nothing needs Python between them


class CannotOpen(Exception):
    """The environments of an evaluation could not be opened. The reason is its cause."""


class Table(NamedTuple):
    """What is carried from one step of an evaluation to the next."""

    now: EnvState
    memory: Any
    key: Array


class Played(NamedTuple):
    """Of some steps."""

    reward: Any
    over: Any
    notes: Notes


class Scores(NamedTuple):
    """The arrays are [seeds, episodes]."""

    returns: np.ndarray
    info: dict[str, np.ndarray]  # at each episode's last step


class Player(NamedTuple):
    """A script's environments and policy.

    The policy is `act(args, envs, state, obs, key) -> action`. One with a memory is
    `act(args, envs, state, obs, key, memory, resetting) -> action, memory`, and `blank_memory(copies)` gives its first.
    """

    make_envs: Callable
    act: Callable
    blank_memory: Callable | None = None

    def evaluate(
        self,
        args: RunArgs,
        state: Any,
        step: int = 0,
        videos: Sequence[Path] = (),
        each_step: Callable = lambda: None,
        at_once: int | None = None,
    ) -> Scores:
        """On environment seeds that belong to this training `step`, with up to `at_once` copies for each seed."""
        # One episode from each environment seed, because the first episodes to end would be the short ones.
        occasion = step + (args.eval_seed << 64)
        seeds = np.reshape(all_env_seeds(args, "eval", occasion, args.eval_episodes), (args.num_seeds, -1))
        rounds = math.ceil(args.eval_episodes / (at_once or args.eval_episodes))
        spare = -args.eval_episodes % rounds  # These fill up the last round, and do not count.
        tables = np.split(np.pad(seeds, [(0, 0), (0, spare)], "edge"), rounds, axis=1)
        parts = []
        with own_globals(args.seed, occasion, 1), closing(self.sittings(args, tables, bool(videos))) as sittings:
            for envs, table, play in sittings:
                parts.append(play_out(args, envs, table, lambda *now, f=play: f(state, *now), videos, each_step))
                videos = ()
        return jax.tree.map(lambda *x: np.hstack(x)[:, : args.eval_episodes], *parts)

    def sittings(self, args: RunArgs, rounds: list[np.ndarray], filmed: bool) -> Any:
        """For each round's seeds: the environments, the start of play, and the compiled `play`."""
        opened = None
        with ExitStack() as pools:
            for seeds in rounds:
                if opened and isinstance(opened.pool, PythonPool):  # The same copies serve, and the same compiled code.
                    first_obs, _ = opened.pool.reset(seed=seeds.ravel().tolist())
                    with standing_in(opened._replace(first_obs=first_obs)):
                        envs = self.make_envs(args, seeds.ravel().tolist())
                else:
                    pools.close()
                    envs = self.open(args, seeds.ravel().tolist())
                    pools.callback(envs.pool.close)
                    opened = as_opened(envs)
                    stretch = STRETCH if envs.handle is not None and not filmed else 1
                    play = jax.jit(for_each_seed(args.num_seeds, self.play, args, envs, stretch))
                sit_down = for_each_seed(args.num_seeds, self.sit_down, envs)
                yield envs, (sit_down if len(rounds) > 1 else jax.jit(sit_down))(np.uint32(seeds[:, 0]).squeeze()), play

    def open(self, args: RunArgs, seeds: list[int]) -> Any:
        try:
            envs = self.make_envs(args, seeds)
        except Exception as error:
            raise CannotOpen from error
        hold_failures(envs.pool)
        return envs

    def rehearse(self, args: RunArgs, state: Any, training_envs: Any) -> None:
        """Trace a step of an evaluation, so that a fault in its code shows before training and not after."""
        opened = as_opened(training_envs)
        copies = len(jax.tree.leaves(opened.first_obs)[0]) if opened else args.num_seeds
        with standing_in(opened):
            envs = self.make_envs(args, list(range(copies)))

        def first_step(envs: Any, state: Any) -> Played:
            _, played = self.play(args, envs, 1, state, self.sit_down(envs, np.uint32(0)), 0)
            return played

        played = jax.eval_shape(for_each_seed(args.num_seeds, first_step, envs), state)
        if not opened:
            envs.pool.close()
        require(set(played.notes.logged) == set(args.log_info), "--log-info: this script's `Envs` passes on no info")

    def sit_down(self, envs: Any, seed: Any) -> Table:
        now = first_env_state(envs)
        memory = self.blank_memory(len(now.resetting)) if self.blank_memory else None
        return Table(now, memory, jax.random.key(seed))

    def play(
        self, args: RunArgs, envs: Any, stretch: int, state: Any, table: Table, first: Any
    ) -> tuple[Table, Played]:
        """`stretch` steps from step `first`."""

        def turn(table: Table, t: Array) -> tuple[Table, Played]:
            now, memory = table.now, table.memory
            key = jax.random.fold_in(table.key, t)
            if self.blank_memory:
                action, memory = self.act(args, envs, state, now.obs, key, memory, now.resetting)
            else:
                action = self.act(args, envs, state, now.obs, key)
            handle, timestep = envs.step(now.handle, action)
            after, _ = tally(now._replace(handle=handle), timestep)
            played = Played(timestep.raw_reward, timestep.episode_over, notes_of(timestep))
            return table._replace(now=after, memory=memory), played

        return lax.scan(turn, table, first + np.arange(stretch))


def play_out(
    args: RunArgs, envs: Any, table: Table, play: Callable, videos: Sequence[Path], each_step: Callable
) -> Scores:
    """The first episode of each copy."""
    playing = np.ones(table.now.resetting.shape, bool).reshape(args.num_seeds, -1)
    scores = Scores(np.zeros(playing.shape), {key: np.full(playing.shape, np.nan) for key in args.log_info})

    def steps() -> Iterator[Played]:
        now = table
        t = 0
        while True:
            each_step()
            for i, film in enumerate(films):
                if playing[i, 0]:
                    film.append_data(envs.render(i * playing.shape[1]) if i else envs.render())
            now, played = play(now, t)
            leaves, structure = jax.tree.flatten(played)
            by_step = [np.asarray(x).reshape(args.num_seeds, -1, playing.shape[1]).swapaxes(0, 1) for x in leaves]
            raise_failure(envs.pool)
            for row in zip(*by_step, strict=True):
                yield jax.tree.unflatten(structure, row)
                t += 1

    with ExitStack() as open_films:
        films = [open_films.enter_context(open_film(path)) for path in videos]
        for _, played in zip(range(args.eval_max_steps), steps(), strict=False):
            for fault, where in played.notes.faults.items():
                if (where & playing).any():
                    raise UserError(f"{fault} in an evaluation")
            for key, values in played.notes.logged.items():
                np.copyto(scores.info[key], values, where=playing)
            scores.returns[playing] += played.reward[playing]
            playing &= ~played.over
            if not playing.any():
                break
    return scores
