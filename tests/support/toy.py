"""A script like the real ones that compiles in a moment: a linear policy, which is pushed towards what paid.

It takes Discrete and Box actions. For a task that is not written in JAX, pass `--env-backend auto` too.
"""

import dataclasses
from collections import namedtuple

import jax
import jax.numpy as jnp

from cleanrl_utils.harness.backends import open_simulator
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.envs import VectorEnvs, advance, first_env_state
from cleanrl_utils.harness.flags import TaskArgs
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.spaces import flatten

TrainState = namedtuple("TrainState", "params opt_state buffer key")  # `opt_state` counts the updates.


@dataclasses.dataclass(frozen=True)
class Args(TaskArgs):
    env_id: str = "jax_walk:make"
    env_backend: str = "jax"
    total_timesteps: int = 128
    eval_episodes: int = 0
    num_envs: int = 2
    num_steps: int = 16
    learning_rate: float = 0.01
    buffer_rows: int = 0  # With any, the state has a buffer of the latest mean rewards, and is donated.


class Envs(VectorEnvs):
    """It takes a score for each action, or for each number of a Box."""

    def __init__(self, args, seeds):
        super().__init__(open_simulator(args, seeds))
        self.first_obs = flatten(self.observation_space, self.first_obs)

    def step(self, handle, scores):
        space = self.action_space
        action = scores.clip(space.low, space.high) if space.shape else scores.argmax(axis=1) + int(space.start)
        handle, timestep = super().step(handle, action)
        return handle, timestep._replace(obs=flatten(self.observation_space, timestep.obs))


def initialise(args, envs):
    key = jax.random.PRNGKey(args.seed)
    params = jnp.zeros((envs.first_obs.shape[1], *(envs.action_space.shape or [envs.action_space.n])))
    buffer = jnp.zeros(args.buffer_rows) if args.buffer_rows else None
    return TrainState(params, jnp.int32(0), buffer, key), first_env_state(envs)


def iterate(args, envs, state, env_state, remaining):
    def play(now, noise):
        after, timestep, episodes = advance(envs, now, now.obs @ state.params + noise)
        return after, (episodes, timestep.reward.mean(), now.obs.T @ (noise * timestep.reward[:, None]))

    key = jax.random.fold_in(state.key, 0)
    noise = jax.random.uniform(state.key, (args.num_steps, args.num_envs, state.params.shape[1]), minval=-1)
    env_state, (episodes, rewards, pushes) = jax.lax.scan(play, env_state, noise)
    params = state.params + args.learning_rate * remaining * pushes.mean(axis=0)
    buffer = jax.tree.map(lambda rows: jnp.append(rows[1:], rewards.mean()), state.buffer)
    metrics = {"losses/loss": -rewards.mean(), "charts/learning_rate": args.learning_rate * remaining}
    state = state._replace(params=params, opt_state=state.opt_state + 1, buffer=buffer, key=key)
    return state, env_state, episodes, metrics


def train(args):
    with TrainingRun(args, Envs, act) as run:
        envs = Envs(args, run.env_seeds(args.num_envs))
        state, env_state = run.once(initialise, args, envs)
        state = run.start(state, envs)
        env_state = run.resume_envs(env_state)
        compiled_iterate = run.jit(iterate, args, envs, donate_argnums=(0,) if args.buffer_rows else ())
        for remaining in run.iterations(args.num_envs * args.num_steps):
            state, env_state, episodes, metrics = compiled_iterate(state, env_state, remaining)
            run.record(state, episodes, metrics, env_state)
    return state


def act(args, envs, state, obs, key):
    scores = obs @ state.params
    return scores if args.eval_greedy else scores + jax.random.uniform(key, scores.shape, minval=-1)


if __name__ == "__main__":
    main(Args, train)
