"""Small tasks that need memory, written in JAX: --env-backend jax --env-id benchmark.memory_tasks:t_maze."""

from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
from jax import Array

Step = tuple[Array, Any, Array, Array, dict]  # the observation, the state, the reward, whether it terminated, and info


class Walker(NamedTuple):
    time: Array
    cell: Array
    cue: Array  # 0 or 1


class Limit(NamedTuple):
    max_steps_in_episode: int = 16


class ProofOfMemory:
    """Two goals lie at the ends of a line, and the first three observations show which is the good one.

    The first two steps are frozen and free. Each later one costs 0.1, unless it reaches a goal, which pays 1.6 or
    -1.6. The best mean return is 1.2.
    """

    def reset(self, key: Array, params: Limit) -> tuple[Array, Walker]:
        cell_key, cue_key = jax.random.split(key)
        walker = Walker(jnp.int32(0), jax.random.randint(cell_key, (), -2, 3), jax.random.randint(cue_key, (), 0, 2))
        return self.observe(walker), walker

    def step_env(self, key: Array, walker: Walker, action: Array, params: Limit) -> Step:
        moves = walker.time >= 2
        cell = walker.cell + moves * (2 * action - 1)
        arrived = jnp.abs(cell) == 5
        reward = jnp.where(arrived, 1.6 * jnp.sign(cell) * (2 * walker.cue - 1), -0.1 * moves)
        walker = walker._replace(time=walker.time + 1, cell=cell)
        return self.observe(walker), walker, reward, arrived, {}

    def observe(self, walker: Walker) -> Array:
        right_goal = (2 * walker.cue - 1) * (walker.time < 3)
        return jnp.array([-right_goal, walker.cell / 5, right_goal])

    def action_space(self, params: Limit) -> gym.Space:
        return gym.spaces.Discrete(2)

    def observation_space(self, params: Limit) -> gym.Space:
        return gym.spaces.Box(-1, 1, (3,))


class Maze(NamedTuple):
    max_steps_in_episode: int = 1000
    corridor: int = 10  # the cells between the first and the junction
    discount: float = 1.0  # for an evaluation that reports the discounted return


class TMaze:
    """Only the first cell shows whether to turn north or south at the junction (Bakker 2001).

    The right turn pays 4, and the wrong one -0.1. Discounted by 0.99, the best return is 3.58.
    """

    def reset(self, key: Array, params: Maze) -> tuple[Array, Walker]:
        walker = Walker(time=jnp.int32(0), cell=jnp.int32(0), cue=jax.random.randint(key, (), 0, 2))
        return self.observe(walker, params), walker

    def step_env(self, key: Array, walker: Walker, action: Array, params: Maze) -> Step:
        junction = params.corridor + 1
        turns = (walker.cell == junction) & (action < 2)
        reward = turns * jnp.where(action == walker.cue, 4, -0.1) * params.discount**walker.time
        cell = jnp.clip(walker.cell + (action == 2) - (action == 3), 0, junction)
        walker = walker._replace(time=walker.time + 1, cell=cell)
        return self.observe(walker, params), walker, reward, turns, {}

    def observe(self, walker: Walker, params: Maze) -> Array:
        at_junction = walker.cell == params.corridor + 1
        return jnp.array([walker.cue * (walker.cell == 0), ~at_junction, at_junction, 0], float)

    def action_space(self, params: Maze) -> gym.Space:
        return gym.spaces.Discrete(4)  # north, south, east and west

    def observation_space(self, params: Maze) -> gym.Space:
        return gym.spaces.Box(0, 1, (4,))


class Deck(NamedTuple):
    time: Array
    suits: Array  # [52]


class RepeatPrevious:
    """POPGym's RepeatPreviousEasy: see the suits of a shuffled deck, and name the one from three steps ago.

    The last 48 of the 51 steps pay 1/48 or -1/48. The best return is 1, and guessing earns -0.5.
    """

    def reset(self, key: Array, params: None) -> tuple[Array, Deck]:
        deck = Deck(time=jnp.int32(0), suits=jax.random.permutation(key, 52) % 4)
        return deck.suits[0], deck

    def step_env(self, key: Array, deck: Deck, action: Array, params: None) -> Step:
        reward = (deck.time >= 3) * jnp.where(action == deck.suits[deck.time - 3], 1, -1) / 48
        deck = deck._replace(time=deck.time + 1)
        return deck.suits[deck.time], deck, reward, deck.time == 51, {}

    def action_space(self, params: None) -> gym.Space:
        return gym.spaces.Discrete(4)

    observation_space = action_space


def proof_of_memory(**params: Any) -> tuple[ProofOfMemory, Limit]:
    return ProofOfMemory(), Limit(**params)


def t_maze(**params: Any) -> tuple[TMaze, Maze]:
    return TMaze(), Maze(**params)


def repeat_previous() -> tuple[RepeatPrevious, None]:
    return RepeatPrevious(), None
