"""Deep Q-Network (DQN) for Atari games.

A network learns the value of each action: its reward, plus the value of the best next action according to an older
copy, the target network. It trains on batches drawn from a replay buffer of the latest steps. The agent is
epsilon-greedy, with an epsilon that falls over time.

Paper: Mnih et al. 2015, https://www.nature.com/articles/nature14236

    python cleanrl/dqn_atari.py --env-id Breakout-v5

It differs from dqn.py in its games, its convolutional network, and a replay buffer that holds each frame once.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from cleanrl_utils.harness.atari import EnvPoolGames
from cleanrl_utils.harness.checks import check_one_seed, check_range, check_replay_args
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.convolutions import conv
from cleanrl_utils.harness.envs import EnvState, Episodes, advance, first_env_state
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.loops import Metrics, every, for_range
from cleanrl_utils.harness.memory import check_buffer_fits
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.sampling import uniform_and_randint


@dataclasses.dataclass(frozen=True)
class Args(RunArgs):
    """Train a DQN agent on an Atari game."""

    env_id: str = "BreakoutNoFrameskip-v4"  # an Atari game; EnvPool plays it as Breakout-v5
    total_timesteps: int = 10_000_000  # the budget, summed over all environments
    num_envs: int = 1  # environments played side by side; the frequencies count the steps of all
    num_steps: int = 100  # steps in each environment per iteration, which is one point of the logs
    buffer_size: int = 1_000_000  # the most transitions that the replay buffer holds
    batch_size: int = 32  # transitions per gradient step
    learning_starts: int = 80_000  # steps before the first update
    learning_rate: float = 1e-4  # Adam's step size
    gamma: float = 0.99  # the discount
    train_frequency: int = 4  # steps between updates
    target_network_frequency: int = 1_000  # steps between updates of the target network
    tau: float = 1.0  # the share of the way that the target network moves towards the network in an update
    start_e: float | None = None  # epsilon, the chance of a random action, at first: 1, or --end-e with --init-from
    end_e: float = 0.01  # epsilon at its lowest, and in evaluations
    exploration_fraction: float = 0.1  # the share of the budget over which epsilon falls

    eval_frequency: int = 1_000_000  # steps between evaluations; 0 for the final one alone

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_e is None:  # Wholly random play suits only an agent that knows nothing.
            object.__setattr__(self, "start_e", self.end_e if self.init_from else 1.0)
        check_range(self, 1, 2**31 - 1, "train_frequency", "target_network_frequency")
        check_replay_args(self)
        check_range(self, 0, 1, "tau", "start_e", "end_e")
        check_range(self, 0, math.inf, "learning_rate", "exploration_fraction")
        check_range(self, 2 * self.num_envs, math.inf, "buffer_size")  # Every second row may only reset its game.
        check_one_seed(self, "each seed needs a buffer of images")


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


def of_action(values: Array, action: Array) -> Array:
    """From `values` [batch, actions, ...], each row's entry for its `action`."""
    # The gradient is a scatter. A GPU in deterministic mode is slow at those, unless told that no index repeats.
    return values.at[jnp.arange(len(action)), action].get(unique_indices=True)


def dqn_loss(
    params: Any, target_params: Any, args: Args, network: nn.Module, batch: Experience
) -> tuple[Array, Metrics]:
    """The mean squared error of the values of the actions taken, and what to log."""
    next_value = network.apply(target_params, batch.next_obs).max(axis=1)
    target = td_target(batch.reward, batch.terminated, next_value, args.gamma)
    q = of_action(network.apply(params, batch.obs), batch.action)
    loss = jnp.mean((q - target) ** 2)
    return loss, {"losses/td_loss": loss, "losses/q_values": q.mean()}


def epsilon_at(args: Args, step: Array) -> Array:
    """The probability of a random action, which falls linearly from `start_e` to `end_e` and stays there."""
    progress = jnp.minimum(step / jnp.maximum(args.exploration_fraction * args.total_timesteps, 1), 1)
    return args.start_e + progress * (args.end_e - args.start_e)  # type: ignore[operator]


def epsilon_greedy(q: Array, epsilon: Array | float, uniform: Array, random_action: Array) -> Array:
    """The best action by `q` [batch, actions], or `random_action` with probability `epsilon`, decided by `uniform`."""
    return jnp.where(uniform < epsilon, random_action, q.argmax(axis=1))


# ---- Networks ----


class NatureQNetwork(nn.Module):
    """Frames [batch, 4, 84, 84] -> the value of each action [batch, actions]."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        features = nature_cnn(UniformConv)(scale_frames(obs))
        hidden = nn.relu(linear(512, features))
        return linear(self.num_actions, hidden)


def nature_cnn(conv_layer: Callable, activation: Callable = nn.relu) -> Callable:
    """The convolutions of Mnih et al. 2015, each a `conv_layer(features, size, stride)`.

    They take images [batch, 84, 84, channels] to features [batch, 3136].
    """
    layers = []
    for features, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
        layers += [conv_layer(features, size, stride), activation]
    return nn.Sequential([*layers, lambda x: x.reshape(len(x), -1)])


def scale_frames(obs: Array) -> Array:
    """Stacked frames of bytes [batch, frames, height, width] -> images from 0 to 1, with the frames as channels."""
    return jnp.moveaxis(obs, 1, -1) / 255


class UniformConv(nn.Module):
    """A square convolution without padding, initialised like PyTorch's."""

    features: int
    size: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        limit = (self.size**2 * x.shape[-1]) ** -0.5
        uniform = partial(jax.random.uniform, minval=-limit, maxval=limit)
        kernel = self.param("kernel", uniform, (self.size, self.size, x.shape[-1], self.features))
        bias = self.param("bias", uniform, (self.features,))
        return conv(x, kernel, bias, self.stride)


def linear(features: int, x: Array) -> Array:
    """A dense layer initialised like PyTorch's, as in the published runs. Flax's default has 3 times the variance."""
    limit = x.shape[-1] ** -0.5
    uniform = partial(jax.random.uniform, minval=-limit, maxval=limit)
    return nn.Dense(features, kernel_init=uniform, bias_init=uniform)(x)


def make_network(args: Args, envs: "Envs") -> NatureQNetwork:
    return NatureQNetwork(envs.num_actions)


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


class FrameBuffer(NamedTuple):
    """The latest steps, in a ring buffer on the device. Each field but the last is [rows, envs, ...].

    A row has only the newest frame of its observation. The other three are in the rows before it, and the observation
    that followed is the next row's. That holds at an episode's end too, since the next step only resets.
    """

    frame: Array
    earlier: Array  # how many of the rows before are part of its stack. A new game starts with 4 copies of one frame.
    action: Array
    reward: Array
    terminated: Array
    valid: Array  # false for a step that only reset its game
    added: Array  # how many rows it has ever been given

    @staticmethod
    def empty(args: Args, obs: Array) -> "FrameBuffer":
        """For observations shaped like `obs` [envs, 4, height, width]."""
        shape = (args.buffer_size // len(obs) + 4, len(obs))  # 3 more rows for the oldest stack, and 1 for the newest
        check_buffer_fits(args, math.prod(shape) * (obs[0, 0].size + 14))
        return FrameBuffer(
            frame=jnp.zeros(shape + obs.shape[2:], obs.dtype),
            earlier=jnp.zeros(shape, int),
            action=jnp.zeros(shape, int),
            reward=jnp.zeros(shape),
            terminated=jnp.zeros(shape, bool),
            valid=jnp.zeros(shape, bool),
            added=jnp.int32(0),
        )

    def add(self, new: Experience, valid: Array) -> "FrameBuffer":
        row = self.added % len(self.frame)
        next_row = (self.added + 1) % len(self.frame)
        same_game = jnp.all(new.next_obs[:, :-1] == new.obs[:, 1:], axis=(1, 2, 3))
        return FrameBuffer(
            frame=self.frame.at[row].set(new.obs[:, -1]).at[next_row].set(new.next_obs[:, -1]),
            earlier=self.earlier.at[next_row].set(jnp.where(same_game, jnp.minimum(self.earlier[row] + 1, 3), 0)),
            action=self.action.at[row].set(new.action),
            reward=self.reward.at[row].set(new.reward),
            terminated=self.terminated.at[row].set(new.terminated),
            valid=self.valid.at[row].set(valid),
            added=self.added + 1,
        )

    def stack(self, row: Array, env: Array) -> Array:
        """The observations of these [batch] rows and environments."""
        rows = len(self.frame)
        back = jnp.minimum(jnp.array([3, 2, 1, 0]), self.earlier[row % rows, env][:, None])
        return self.frame[(row[:, None] - back) % rows, env[:, None]]

    def sample(self, key: Array, count: int) -> Experience:
        """Transitions drawn uniformly. A draw that hits a reset step is made again."""
        rows, envs = self.valid.shape

        def draw(attempt: Array | int) -> Array:
            oldest = jnp.maximum(self.added - (rows - 4), 0)
            slots = jax.random.randint(jax.random.fold_in(key, attempt), (count,), oldest * envs, self.added * envs)
            return slots % (rows * envs)

        def has_reset_step(carry: tuple[Any, Array]) -> Array:
            _, slots = carry
            return ~self.valid.ravel()[slots].all()

        def redraw(carry: tuple[Any, Array]) -> tuple[Any, Array]:
            attempt, slots = carry
            return attempt + 1, jnp.where(self.valid.ravel()[slots], slots, draw(attempt))

        _, slots = lax.while_loop(has_reset_step, redraw, (1, draw(0)))
        row, env = jnp.divmod(slots, envs)
        return Experience(
            obs=self.stack(row, env),
            action=self.action[row, env],
            reward=self.reward[row, env],
            next_obs=self.stack(row + 1, env),
            terminated=self.terminated[row, env],
        )


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    q: Weights
    key: Array  # never changes: each iteration folds its first step into it
    buffer: FrameBuffer

    @staticmethod
    def initial(args: Args, network: nn.Module, obs: Array) -> "TrainState":
        key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
        q = Weights.initial(network.init(init_key, obs))
        return TrainState(q=q, key=key, buffer=FrameBuffer.empty(args, obs))


def learn(args: Args, network: nn.Module, state: TrainState, step: Array, key: Array) -> tuple[TrainState, Metrics]:
    """The updates that are due after one step of one environment."""

    def update(state: TrainState, key: Array) -> tuple[TrainState, Metrics]:
        batch = state.buffer.sample(key, args.batch_size)
        grads, metrics = jax.grad(dqn_loss, has_aux=True)(state.q.params, state.q.target, args, network, batch)
        return state._replace(q=state.q.descend(grads, args.learning_rate)), metrics

    def move_target(state: TrainState) -> tuple[TrainState, Metrics]:
        return state._replace(q=state.q.move_target(args.tau)), {}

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


class Envs(EnvPoolGames):
    """One game per seed. An observation is the 4 grey frames that `FrameBuffer` expects, as uint8."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        # The learner sees an episode for each life, and only the sign of each reward.
        super().__init__(args, seeds, episodic_life=True, reward_clip=True)
        require(self.first_obs.shape[1] == 4, "the replay buffer holds stacks of 4 grey frames: check --env-kwargs")


# ---- Training and acting ----


def initialise(args: Args, network: nn.Module, envs: Envs) -> tuple[TrainState, EnvState]:
    return TrainState.initial(args, network, envs.first_obs), first_env_state(envs)


def add_restart(state: TrainState, first_obs: Array) -> TrainState:
    """A resumed run starts new games. The buffer gets a step that only resets them, so no transition spans the gap."""
    frames = state.buffer
    env = jnp.arange(len(first_obs))
    last_obs = frames.stack(jnp.full_like(env, frames.added), env)
    zeros = jnp.zeros_like(env)
    reset = Experience(obs=last_obs, action=zeros, reward=zeros, next_obs=first_obs, terminated=zeros.astype(bool))
    return state._replace(buffer=state.buffer.add(reset, valid=zeros.astype(bool)))


def train(args: Args) -> TrainState:
    """Train, resuming from the checkpoint in the run folder if there is one, and return the final state."""
    with TrainingRun(args, Envs, act) as run:
        envs = Envs(args, run.env_seeds(args.num_envs))
        network = make_network(args, envs)
        state, env_state = run.once(initialise, args, network, envs)
        state = run.start(state, envs)
        first_step = run.step
        # The state is donated, so that the buffer is changed in place and not copied.
        compiled = run.jit(play_and_learn, args, network, envs, convolutions=True, donate_argnums=0)
        for _ in run.iterations(args.num_steps * args.num_envs, shorten_last=True):
            if run.step == first_step > 0:
                state = run.jit(add_restart, donate_argnums=0)(state, env_state.obs)
            state, env_state, episodes, metrics = compiled(state, env_state, run.step)
            run.record(state, episodes, metrics)
    return state


def act(args: Args, envs: Envs, state: TrainState, obs: Array, key: Array) -> Array:
    """The agent's actions in an evaluation, which are epsilon-greedy with epsilon `end_e`."""
    q = make_network(args, envs).apply(state.q.params, obs)
    uniform, random_action = uniform_and_randint(key, (len(obs),), envs.num_actions)
    return epsilon_greedy(q, 0.0 if args.eval_greedy else args.end_e, uniform, random_action)


if __name__ == "__main__":
    main(Args, train)
