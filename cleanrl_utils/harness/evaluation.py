"""Playing test episodes with a script's `Envs` and `act`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from cleanrl_utils.harness.envs import EnvState, first_env_state, tally
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.seeds import all_env_seeds, for_each_seed
from cleanrl_utils.harness.video import open_film

STRETCH = 32  # steps in one compiled call, where nothing needs Python between them


class Table(NamedTuple):
    """What is carried from one step of an evaluation to the next."""

    now: EnvState
    memory: Any
    key: Array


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
    ) -> np.ndarray:
        """The raw returns [seeds, `eval_episodes`], on environment seeds that belong to this training `step`."""
        # One episode from each copy, because the first episodes to end would be the short ones.
        seeds = all_env_seeds(args, "eval", step, args.eval_episodes)
        envs = self.make_envs(args, seeds)
        stretch = STRETCH if envs.handle is not None and not videos else 1
        first_seeds = np.array(seeds[:: args.eval_episodes], np.uint32).squeeze()
        table = jax.jit(for_each_seed(args.num_seeds, self.sit_down, envs))(first_seeds)
        play = jax.jit(for_each_seed(args.num_seeds, self.play, args, envs, stretch))

        returns = np.zeros((args.num_seeds, args.eval_episodes))
        playing = np.ones(returns.shape, bool)
        with closing(envs.pool), ExitStack() as open_films:
            films = [open_films.enter_context(open_film(path)) for path in videos]
            for t in range(args.eval_max_steps):
                if t % stretch == 0:
                    each_step()
                    for i, film in enumerate(films):
                        if playing[i, 0]:
                            film.append_data(envs.render(i * args.eval_episodes) if i else envs.render())
                    table, played = play(state, table, t)
                    rewards, ends = (np.asarray(x).reshape(args.num_seeds, stretch, -1) for x in played)
                returns += np.where(playing, rewards[:, t % stretch], 0.0)
                playing &= ~ends[:, t % stretch]
                if not playing.any():
                    break
        return returns

    def sit_down(self, envs: Any, seed: Array) -> Table:
        now = first_env_state(envs)
        memory = self.blank_memory(len(now.resetting)) if self.blank_memory else None
        return Table(now, memory, jax.random.key(seed))

    def play(self, args: RunArgs, envs: Any, stretch: int, state: Any, table: Table, first: Array) -> tuple[Table, Any]:
        """`stretch` steps from step `first`: their raw rewards, and where they ended an episode."""

        def turn(table: Table, t: Array) -> tuple[Table, tuple[Array, Array]]:
            now, memory = table.now, table.memory
            key = jax.random.fold_in(table.key, t)
            if self.blank_memory:
                action, memory = self.act(args, envs, state, now.obs, key, memory, now.resetting)
            else:
                action = self.act(args, envs, state, now.obs, key)
            handle, timestep = envs.step(now.handle, action)
            after, _ = tally(now._replace(handle=handle), timestep)
            return table._replace(now=after, memory=memory), (timestep.raw_reward, timestep.episode_over)

        return lax.scan(turn, table, first + np.arange(stretch))
