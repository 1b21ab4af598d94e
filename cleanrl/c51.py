"""Categorical DQN (C51).

A network learns each action's whole distribution of returns, as probabilities over a fixed set of values, the atoms.
Its target is the next action's distribution, discounted, shifted by the reward, and projected back onto the atoms. The
agent is epsilon-greedy on the means of the distributions, with an epsilon that falls over time.

Paper: Bellemare et al. 2017, https://arxiv.org/abs/1707.06887

    python cleanrl/c51.py --env-id CartPole-v1

It differs from dqn.py in the network's output and the loss, and its target network is always a whole copy.
"""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from cleanrl_utils.harness.backends import open_simulator
from cleanrl_utils.harness.checks import check_range, check_replay_args
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.envs import EnvState, Episodes, Timestep, VectorEnvs, advance, first_env_state
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import TaskArgs
from cleanrl_utils.harness.loops import Metrics, every, for_range
from cleanrl_utils.harness.memory import check_buffer_fits, size_in_bytes
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.sampling import uniform_and_randint
from cleanrl_utils.harness.spaces import count_actions, flatten


@dataclasses.dataclass(frozen=True)
class Args(TaskArgs):
    """Train a C51 agent on an environment with discrete actions."""

    env_id: str = "CartPole-v1"  # an id of EnvPool or Gymnasium, gymnax/ID, or my_module:MyEnv-v0
    total_timesteps: int = 500_000  # the budget, summed over all environments
    num_envs: int = 1  # environments played side by side; the frequencies count the steps of all
    num_steps: int = 100  # steps in each environment per iteration, which is one point of the logs
    buffer_size: int = 10_000  # the most transitions that the replay buffer holds
    batch_size: int = 128  # transitions per gradient step
    learning_starts: int = 10_000  # steps before the first update
    learning_rate: float = 2.5e-4  # Adam's step size
    gamma: float = 0.99  # the discount
    train_frequency: int = 10  # steps between updates
    target_network_frequency: int = 500  # steps between copies to the target network
    start_e: float | None = None  # epsilon, the chance of a random action, at first: 1, or --end-e with --init-from
    end_e: float = 0.05  # epsilon at its lowest, and in evaluations
    exploration_fraction: float = 0.5  # the share of the budget over which epsilon falls
    n_atoms: int = 101  # how many values a return may take, evenly spaced
    v_min: float = -100.0  # the value of the lowest atom
    v_max: float = 100.0  # the value of the highest atom
    hidden_sizes: tuple[int, ...] = (120, 84)  # the widths of the hidden layers

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_e is None:  # Wholly random play suits only an agent that knows nothing.
            object.__setattr__(self, "start_e", self.end_e if self.init_from else 1.0)
        check_range(self, 1, 2**31 - 1, "train_frequency", "target_network_frequency")
        check_replay_args(self)
        check_range(self, 0, 1, "start_e", "end_e")
        check_range(self, 0, math.inf, "learning_rate", "exploration_fraction")
        check_range(self, 2, 10_000, "n_atoms")
        check_range(self, 1, 65_536, "hidden_sizes")
        require(-math.inf < self.v_min < self.v_max < math.inf, "--v-min must be below --v-max, and both finite")


# ---- Mathematics ----


class Experience(NamedTuple):
    """Transitions. Every field is [rows, ...]."""

    obs: Array
    action: Array
    reward: Array
    next_obs: Array  # at an episode's end, its true final observation
    terminated: Array


def td_target(reward: Array, terminated: Array, next_value: Array | np.ndarray, gamma: float) -> Array:
    """The one-step target for the value of an action, element by element."""
    # A time limit is not a termination: the task goes on, so the final observation's value still counts.
    return reward + gamma * jnp.where(terminated, 0.0, next_value)


def make_atoms(args: Args) -> np.ndarray:
    return np.linspace(args.v_min, args.v_max, args.n_atoms, dtype=np.float32)


def project(values: Array, probs: Array, atoms: np.ndarray) -> Array:
    """Split each value's probability between its two neighbouring atoms, by nearness. Both are [batch, atoms]."""
    last = len(atoms) - 1
    position = jnp.clip((values - atoms[0]) / ((atoms[-1] - atoms[0]) / last), 0, last)
    if jax.default_backend() != "cpu":  # The plain formula. A GPU would make the additions below one at a time.
        nearness = nn.relu(1 - jnp.abs(position[..., None] - jnp.arange(last + 1)))
        return jnp.sum(probs[..., None] * nearness, axis=1)
    # The atom above is always the next one. Rounding up would name the same atom twice for a value that lies on it.
    below = jnp.minimum(position.astype(int), last - 1)
    upper_part = probs * (position - below)
    rows = jnp.arange(len(values))[:, None]
    shares = jnp.zeros_like(probs).at[rows, below].add(probs - upper_part)
    return shares.at[rows, below + 1].add(upper_part)


def of_action(values: Array, action: Array) -> Array:
    """From `values` [batch, actions, ...], each row's entry for its `action`."""
    # The gradient is a scatter. A GPU in deterministic mode is slow at those, unless told that no index repeats.
    return values.at[jnp.arange(len(action)), action].get(unique_indices=True)


def c51_loss(
    params: Any, target_params: Any, args: Args, network: "CategoricalQNetwork", batch: Experience
) -> tuple[Array, Metrics]:
    """The cross-entropy of the distributions of the actions taken, and what to log."""
    atoms = network.atoms
    next_probs = network.apply(target_params, batch.next_obs, method="distributions")
    best = of_action(next_probs, jnp.argmax(next_probs @ atoms, axis=1))
    shifted_atoms = td_target(batch.reward[:, None], batch.terminated[:, None], atoms, args.gamma)
    target = project(shifted_atoms, best, atoms)
    probs = of_action(network.apply(params, batch.obs, method="distributions"), batch.action)
    loss = -jnp.sum(target * jnp.log(jnp.clip(probs, 1e-5, 1 - 1e-5)), axis=1).mean()
    return loss, {"losses/loss": loss, "losses/q_values": jnp.mean(probs @ atoms)}


def epsilon_at(args: Args, step: Array) -> Array:
    """The probability of a random action, which falls linearly from `start_e` to `end_e` and stays there."""
    progress = jnp.minimum(step / jnp.maximum(args.exploration_fraction * args.total_timesteps, 1), 1)
    return args.start_e + progress * (args.end_e - args.start_e)  # type: ignore[operator]


def epsilon_greedy(q: Array, epsilon: Array | float, uniform: Array, random_action: Array) -> Array:
    """The best action by `q` [batch, actions], or `random_action` with probability `epsilon`, decided by `uniform`."""
    return jnp.where(uniform < epsilon, random_action, q.argmax(axis=1))


# ---- Networks ----


class CategoricalQNetwork(nn.Module):
    """Observations [batch, features] -> the mean return of each action [batch, actions]."""

    num_actions: int
    atoms: np.ndarray
    hidden_sizes: tuple[int, ...]

    @nn.compact
    def distributions(self, obs: Array) -> Array:
        """The probability of each atom, [batch, actions, atoms]."""
        hidden = relu_layers(self.hidden_sizes, obs)
        logits = linear(self.num_actions * len(self.atoms), hidden)
        return nn.softmax(logits.reshape(len(obs), self.num_actions, -1))

    def __call__(self, obs: Array) -> Array:
        return self.distributions(obs) @ self.atoms


def relu_layers(sizes: tuple[int, ...], x: Array) -> Array:
    for size in sizes:
        x = nn.relu(linear(size, x))
    return x


def linear(features: int, x: Array) -> Array:
    """A dense layer initialised like PyTorch's, as in the published runs. Flax's default has 3 times the variance."""
    limit = x.shape[-1] ** -0.5
    uniform = partial(jax.random.uniform, minval=-limit, maxval=limit)
    return nn.Dense(features, kernel_init=uniform, bias_init=uniform)(x)


def make_network(args: Args, envs: "Envs") -> CategoricalQNetwork:
    return CategoricalQNetwork(envs.num_actions, make_atoms(args), args.hidden_sizes)


# ---- One iteration: play, and learn after each step ----


def make_optimiser(learning_rate: Array | float, eps: float = 1e-8) -> optax.GradientTransformation:
    return optax.adam(learning_rate, eps=eps)


class Weights(NamedTuple):
    """Parameters with their optimiser's state, and the target network that follows them if they have one."""

    params: Any
    target: Any
    opt_state: optax.OptState

    @staticmethod
    def initial(params: Any, has_target: bool = True) -> "Weights":
        opt_state = make_optimiser(learning_rate=0.0).init(params)
        return Weights(params=params, target=params if has_target else None, opt_state=opt_state)

    def descend(self, grads: Any, learning_rate: Array | float, eps: float = 1e-8) -> "Weights":
        change, opt_state = make_optimiser(learning_rate, eps).update(grads, self.opt_state, self.params)
        return self._replace(params=optax.apply_updates(self.params, change), opt_state=opt_state)

    def move_target(self, tau: Array | float) -> "Weights":
        return self._replace(target=optax.incremental_update(self.params, self.target, tau))


class ReplayBuffer(NamedTuple):
    """The latest transitions, in a ring buffer on the device."""

    rows: Experience
    added: Array  # how many it has ever been given

    @staticmethod
    def empty(args: Args, obs: Array, action: Array) -> "ReplayBuffer":
        """For transitions shaped like one observation and action."""
        row = Experience(obs=obs, action=action, reward=jnp.zeros(()), next_obs=obs, terminated=jnp.array(False))
        check_buffer_fits(args, args.buffer_size * size_in_bytes(row))
        rows = jax.tree.map(lambda x: jnp.zeros((args.buffer_size, *x.shape), x.dtype), row)
        return ReplayBuffer(rows=rows, added=jnp.int32(0))

    def add(self, new: Experience, valid: Array) -> "ReplayBuffer":
        size = len(self.rows.reward)
        dropped = size + np.arange(len(valid))  # past the end
        slots = jnp.where(valid, (self.added + jnp.cumsum(valid) - 1) % size, dropped)
        rows = jax.tree.map(lambda field, x: field.at[slots].set(x, mode="drop", unique_indices=True), self.rows, new)
        return ReplayBuffer(rows=rows, added=self.added + valid.sum())

    def sample(self, key: Array, count: int) -> Experience:
        slots = jax.random.randint(key, (count,), 0, jnp.minimum(self.added, len(self.rows.reward)))
        return jax.tree.map(lambda field: field[slots], self.rows)


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    q: Weights
    buffer: ReplayBuffer
    key: Array  # never changes: each iteration folds its first step into it

    @staticmethod
    def initial(args: Args, network: nn.Module, obs: Array) -> "TrainState":
        key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
        buffer = ReplayBuffer.empty(args, obs[0], jnp.int32(0))
        return TrainState(q=Weights.initial(network.init(init_key, obs)), buffer=buffer, key=key)


def learn(args: Args, network: nn.Module, state: TrainState, step: Array, key: Array) -> tuple[TrainState, Metrics]:
    """The updates that are due after one step of one environment."""

    def update(state: TrainState, key: Array) -> tuple[TrainState, Metrics]:
        batch = state.buffer.sample(key, args.batch_size)
        grads, metrics = jax.grad(c51_loss, has_aux=True)(state.q.params, state.q.target, args, network, batch)
        return state._replace(q=state.q.descend(grads, args.learning_rate, eps=0.01 / args.batch_size)), metrics

    def move_target(state: TrainState) -> tuple[TrainState, Metrics]:
        return state._replace(q=state.q.move_target(1.0)), {}

    state, metrics = every(args.train_frequency, step, update, state, key)
    state, _ = every(args.target_network_frequency, step, move_target, state)
    return state, metrics


def explore(args: Args, network: nn.Module, state: TrainState, obs: Array, steps: Array, keys: Array) -> Array:
    """The actions for training. There is a step and a key for each environment."""
    q = network.apply(state.q.params, obs)
    uniform, random_action = uniform_and_randint(keys, (len(obs),), q.shape[1])
    return epsilon_greedy(q, epsilon_at(args, steps), uniform, random_action)


def play_and_learn(
    args: Args, network: nn.Module, envs: "Envs", state: TrainState, env_state: EnvState, first_step: Array
) -> tuple[TrainState, EnvState, Episodes, Metrics]:
    """Play `num_steps` steps in every environment. After `learning_starts`, each step of each calls `learn`."""
    steps = first_step + jnp.arange(args.num_steps * args.num_envs).reshape(args.num_steps, args.num_envs)
    play_key, learn_key = jax.random.split(jax.random.fold_in(state.key, first_step))
    play_keys = jax.random.split(play_key, steps.shape)
    learn_keys = jax.random.split(learn_key, steps.size)

    def learn_at(state: TrainState, step: Array) -> tuple[TrainState, Metrics]:
        return learn(args, network, state, step, learn_keys[step - first_step])

    def play(carry: tuple[TrainState, EnvState], row: tuple[Array, Array]) -> tuple[Any, Any]:
        state, now = carry
        steps, keys = row
        action = explore(args, network, state, now.obs, steps, keys)
        after, timestep, episodes = advance(envs, now, action)
        new = Experience(
            obs=now.obs, action=action, reward=timestep.reward, next_obs=timestep.obs, terminated=timestep.terminated
        )
        # The step after an episode's last only resets, and is no transition.
        state = state._replace(buffer=state.buffer.add(new, valid=~now.resetting))
        first_due = jnp.maximum(steps[0], args.learning_starts + 1)
        state, metrics = for_range(first_due, steps[-1] + 1, learn_at, state)
        return (state, after), (episodes, metrics)

    (state, env_state), (episodes, metrics) = lax.scan(play, (state, env_state), (steps, play_keys))
    return state, env_state, episodes, jax.tree.map(jnp.sum, metrics)


# ---- Environment ----


class Envs(VectorEnvs):
    """One copy of the environment per seed, with flat observations, and actions from 0."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        super().__init__(open_simulator(args, seeds))
        self.num_actions = count_actions(args.env_id, self.action_space)
        self.first_obs = flatten(self.observation_space, self.first_obs)

    def step(self, handle: Any, action: Array) -> tuple[Any, Timestep]:
        handle, timestep = super().step(handle, action + int(self.action_space.start))
        return handle, timestep._replace(obs=flatten(self.observation_space, timestep.obs))


# ---- Training and acting ----


def initialise(args: Args, network: nn.Module, envs: Envs) -> tuple[TrainState, EnvState]:
    return TrainState.initial(args, network, envs.first_obs), first_env_state(envs)


def train(args: Args) -> TrainState:
    """Train, resuming from the checkpoint in the run folder if there is one, and return the final state."""
    with TrainingRun(args, Envs, act) as run:
        envs = Envs(args, run.env_seeds(args.num_envs))
        network = make_network(args, envs)
        state, env_state = run.once(initialise, args, network, envs)
        state = run.start(state, envs)
        env_state = run.resume_envs(env_state)
        # The state is donated, so that the buffer is changed in place and not copied.
        compiled = run.jit(play_and_learn, args, network, envs, donate_argnums=0)
        for _ in run.iterations(args.num_steps * args.num_envs, shorten_last=True):
            state, env_state, episodes, metrics = compiled(state, env_state, run.step)
            run.record(state, episodes, metrics, env_state)
    return state


def act(args: Args, envs: Envs, state: TrainState, obs: Array, key: Array) -> Array:
    """The agent's actions in an evaluation, which are epsilon-greedy with epsilon `end_e`."""
    q = make_network(args, envs).apply(state.q.params, obs)
    uniform, random_action = uniform_and_randint(key, (len(obs),), envs.num_actions)
    return epsilon_greedy(q, 0.0 if args.eval_greedy else args.end_e, uniform, random_action)


if __name__ == "__main__":
    main(Args, train)
