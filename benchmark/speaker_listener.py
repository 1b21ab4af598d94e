"""A game that needs memory, with JaxMARL's calls. It pays 1 at best, and 0.5 without memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jax import Array


class State(NamedTuple):
    cue: Array
    sign: Array  # the speaker's last action
    steps: Array


class SpeakerListener:
    """The speaker sees one of two cues, and shows a sign. The listener must name the cue `delay` steps after that sign.

    They see nothing in between, and have to agree on what the signs mean.
    """

    def __init__(self, delay: int = 5) -> None:
        self.delay = delay
        self.agents = ["speaker", "listener"]

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Box(0, 1, (2,))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2)

    def observe(self, state: State) -> dict[str, Array]:
        return {
            "speaker": jax.nn.one_hot(state.cue, 2) * (state.steps == 0),
            "listener": jax.nn.one_hot(state.sign, 2) * (state.steps == 1),
        }

    def reset(self, key: Array) -> tuple[Any, State]:
        state = State(cue=jax.random.randint(key, (), 0, 2), sign=jnp.int32(0), steps=jnp.int32(0))
        return self.observe(state), state

    def step_env(self, key: Array, state: State, actions: dict[str, Array]) -> tuple[Any, State, Any, Any, Any]:
        is_over = state.steps == 1 + self.delay
        reward = 1.0 * (is_over & (actions["listener"] == state.cue))
        state = state._replace(sign=actions["speaker"], steps=state.steps + 1)
        dones = dict.fromkeys([*self.agents, "__all__"], is_over)
        return self.observe(state), state, dict.fromkeys(self.agents, reward), dones, {}


class HonestSpeaker(SpeakerListener):
    """The sign is always the cue, so there is nothing to agree on, and only the listener's memory counts."""

    def step_env(self, key: Array, state: State, actions: dict[str, Array]) -> tuple[Any, State, Any, Any, Any]:
        return super().step_env(key, state, actions | {"speaker": state.cue})
