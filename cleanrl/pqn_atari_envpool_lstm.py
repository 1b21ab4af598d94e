"""Parallelised Q-Network (PQN) on Atari, with an LSTM in place of stacked frames.

Q-learning with neither a replay buffer nor a target network. Play a batch of steps in many environments, work out each
one's lambda-return, and fit the values of the actions taken to those, over a few epochs of minibatches. Layer
normalisation keeps that stable.

Paper: Gallici et al. 2024, https://arxiv.org/abs/2407.04811

    python cleanrl/pqn_atari_envpool_lstm.py --env-id Pong-v5

It differs from pqn_atari_envpool.py in showing the agent one frame, and giving it an LSTM. So a minibatch is whole
sequences, unrolled from the recurrent state at their start. It also clips gradients to a smaller norm.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from cleanrl_utils.harness.atari import EnvPoolGames
from cleanrl_utils.harness.checks import check_batch, check_range
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.convolutions import conv, in_chunks
from cleanrl_utils.harness.envs import EnvState, Episodes, advance, first_env_state
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.loops import Metrics
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.sampling import uniform_and_randint
from cleanrl_utils.harness.shuffling import permutation


@dataclasses.dataclass(frozen=True)
class Args(RunArgs):
    """Train a recurrent PQN agent on an Atari game."""

    env_id: str = "Breakout-v5"  # one of EnvPool's Atari games
    total_timesteps: int = 10_000_000  # the budget, summed over all environments
    num_envs: int = 8  # environments played side by side
    num_steps: int = 128  # steps in each environment per iteration
    num_minibatches: int = 4  # gradient steps per epoch, each on the whole rollouts of some environments
    update_epochs: int = 4  # passes over each rollout
    learning_rate: float = 2.5e-4  # RAdam's step size at the start
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: float = 0.99  # the discount
    q_lambda: float = 0.65  # the targets' lambda, from one-step targets (0) to Monte Carlo returns (1)
    max_grad_norm: float = 0.5  # gradients are clipped to this global norm
    start_e: float | None = None  # epsilon, the chance of a random action, at first: 1, or --end-e with --init-from
    end_e: float = 0.01  # epsilon at its lowest, and in evaluations
    exploration_fraction: float = 0.1  # the share of the budget over which epsilon falls

    eval_frequency: int = 1_000_000  # steps between evaluations; 0 for the final one alone

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_e is None:  # Wholly random play suits only an agent that knows nothing.
            object.__setattr__(self, "start_e", self.end_e if self.init_from else 1.0)
        check_range(self, 0, 1, "gamma", "q_lambda", "start_e", "end_e")
        check_range(self, 0, math.inf, "learning_rate", "max_grad_norm", "exploration_fraction")
        check_range(self, 1, 10_000, "update_epochs")
        check_range(self, 1, 2**31 - 1, "total_timesteps")  # Compiled code counts steps in 32 bits.
        check_batch(self)
        require(self.num_envs % self.num_minibatches == 0, "--num-minibatches must divide --num-envs")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


# ---- Mathematics ----


class Transition(NamedTuple):
    """One step of experience. Arrays are [steps, envs, ...] in a rollout and [samples, ...] in a minibatch."""

    obs: Array
    action: Array
    value: Array  # of the best action in `obs`, by the network of that time
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array  # false for a step that only reset its environment


def lambda_returns(rollout: Transition, next_value: Array, gamma: float, q_lambda: float) -> Array:
    """Targets by Peng's Q(lambda), in which random actions do not cut the trace. All arrays are [steps, envs]."""

    def accumulate(later: Array, now: tuple[Transition, Array]) -> tuple[Array, Array]:
        step, next_value = now
        # At a time limit the task goes on, so the final observation's value counts. `later` is another episode's.
        ahead = jnp.where(step.truncated, next_value, q_lambda * later + (1 - q_lambda) * next_value)
        target = step.reward + gamma * jnp.where(step.terminated, 0.0, ahead)
        return target, target

    _, targets = lax.scan(accumulate, next_value[-1], (rollout, next_value), reverse=True)
    return targets


def pqn_loss(q: Array, old: Transition, target: Array) -> tuple[Array, Metrics]:
    """The mean squared error of the values of the actions taken, and what to log. `q` is [samples, actions]."""
    taken = jnp.sum(q, axis=1, where=nn.one_hot(old.action, q.shape[1], dtype=bool))
    loss = masked_mean((taken - target) ** 2, old.valid)
    return loss, {"losses/td_loss": loss, "losses/q_values": masked_mean(taken, old.valid)}


def masked_mean(x: Array, mask: Array) -> Array:
    """The mean of `x` where `mask` is true, and 0 if that is nowhere."""
    return jnp.sum(x, where=mask) / jnp.maximum(mask.sum(), 1)


def epsilon_at(args: Args, step: Array) -> Array:
    """The probability of a random action, which falls linearly from `start_e` to `end_e` and stays there."""
    progress = jnp.minimum(step / jnp.maximum(args.exploration_fraction * args.total_timesteps, 1), 1)
    return args.start_e + progress * (args.end_e - args.start_e)  # type: ignore[operator]


def epsilon_greedy(q: Array, epsilon: Array | float, uniform: Array, random_action: Array) -> Array:
    """The best action by `q` [batch, actions], or `random_action` with probability `epsilon`, decided by `uniform`."""
    return jnp.where(uniform < epsilon, random_action, q.argmax(axis=1))


# ---- Networks ----


class LSTMState(NamedTuple):
    """An LSTM's recurrent state. Both fields are [envs, 128]."""

    cell: Array
    hidden: Array

    @staticmethod
    def initial(num_envs: int) -> "LSTMState":
        return LSTMState(cell=jnp.zeros((num_envs, 128)), hidden=jnp.zeros((num_envs, 128)))


def lstm_step(kernel: Array, lstm_state: LSTMState, step: tuple[Array, Array]) -> tuple[LSTMState, Array]:
    """One step of an LSTM (Hochreiter and Schmidhuber 1997): its next state, and its output."""
    inputs, resetting = step
    input_gate, forget_gate, candidate, output_gate = jnp.split(inputs + lstm_state.hidden @ kernel, 4, axis=-1)
    cell = nn.sigmoid(forget_gate) * lstm_state.cell + nn.sigmoid(input_gate) * nn.tanh(candidate)
    hidden = nn.sigmoid(output_gate) * nn.tanh(cell)
    # A step that only resets shows an episode's final observation. Its value, to bootstrap from, needs the old state.
    # So the state is zeroed after it, which is just before the next episode's first observation.
    kept = ~resetting[:, None]
    return LSTMState(cell=cell * kept, hidden=hidden * kept), hidden


class RecurrentQNetwork(nn.Module):
    """The Nature CNN with layer normalisation, followed by an LSTM.

    Frames [steps, envs, 1, 84, 84] -> the value of each action [steps * envs, actions], and the last recurrent state.
    """

    num_actions: int

    @nn.compact
    def __call__(self, obs: Array, resetting: Array, lstm_state: LSTMState) -> tuple[Array, LSTMState]:
        # All that does not depend on the recurrent state runs once, outside the loop over time.
        cnn = nn.Sequential([scale_frames, nature_cnn(normalised_conv)])
        features = dense(512)(in_chunks(cnn, lax.collapse(obs, 0, 2)))
        features = nn.relu(nn.LayerNorm(epsilon=1e-5)(features))
        inputs = dense(4 * 128, gain=1.0)(features).reshape(*resetting.shape, -1)
        kernel = self.param("recurrent", nn.initializers.orthogonal(), (128, 4 * 128))
        lstm_state, hidden = lax.scan(partial(lstm_step, kernel), lstm_state, (inputs, resetting))
        return dense(self.num_actions)(lax.collapse(hidden, 0, 2)), lstm_state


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


def normalised_conv(features: int, size: int, stride: int) -> Callable:
    """A convolution, followed by layer normalisation."""
    norm = nn.LayerNorm(epsilon=1e-5)

    def normalise(x: Array) -> Array:
        # A sample's whole feature map is normalised as one, with a scale and a bias for each of its elements.
        return norm(x.reshape(len(x), -1)).reshape(x.shape)

    return nn.Sequential([Conv(features, size, stride), normalise])


class Conv(nn.Module):
    """A square convolution without padding, with orthogonal initialisation."""

    features: int
    size: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.orthogonal(math.sqrt(2)), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return conv(x, kernel, bias, self.stride)


def dense(features: int, gain: float = math.sqrt(2)) -> nn.Dense:
    return nn.Dense(features, kernel_init=nn.initializers.orthogonal(gain))


def make_network(args: Args, envs: "Envs") -> RecurrentQNetwork:
    return RecurrentQNetwork(envs.num_actions)


# ---- One iteration: collect, then update ----


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    params: Any
    opt_state: optax.OptState
    key: Array


def radam(
    learning_rate: Array | float, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> optax.GradientTransformation:
    """Rectified Adam (Liu et al. 2020) as in PyTorch. Optax's adds `eps` after the bias correction, and not before."""
    rho_inf = 2 / (1 - b2) - 1

    def scale(grads: Any, state: Any, params: Any = None) -> tuple[Any, optax.ScaleByAdamState]:
        t = state.count + 1
        mu = optax.tree.update_moment(grads, state.mu, b1, order=1)
        nu = optax.tree.update_moment(grads, state.nu, b2, order=2)
        correction = -jnp.expm1(t * math.log(b2))  # 1 - b2**t, which in float32 would leave rho two good digits
        rho = rho_inf - 2 * t * jnp.exp(t * math.log(b2)) / correction
        rectifier = jnp.sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))

        def direction(mu: Array, nu: Array) -> Array:
            # The first five steps have seen too few gradients to adapt to their size.
            adaptive = jnp.where(rho > 5, rectifier * jnp.sqrt(correction) / (jnp.sqrt(nu) + eps), 1.0)
            return adaptive * mu / (1 - b1**t)

        return jax.tree.map(direction, mu, nu), optax.ScaleByAdamState(count=t, mu=mu, nu=nu)

    rectify = optax.GradientTransformation(optax.scale_by_adam().init, scale)
    return optax.chain(rectify, optax.scale_by_learning_rate(learning_rate))


def make_optimiser(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    # `flatten` is for speed: a few operations on one vector take the place of many on small arrays.
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, radam(learning_rate)))


def collect(
    args: Args,
    network: nn.Module,
    envs: "Envs",
    params: Any,
    start: tuple[EnvState, LSTMState],
    first_step: Array,
    key: Array,
) -> tuple[tuple[EnvState, LSTMState], tuple[Transition, Episodes]]:
    """Play `num_steps` steps in every environment. After an episode's last step comes one that only resets."""

    def play(carry: tuple[EnvState, LSTMState], row: tuple[Array, Array, Array]) -> tuple[Any, Any]:
        now, lstm_state = carry
        epsilon, uniform, random_action = row
        q, lstm_state = network.apply(params, now.obs[None], now.resetting[None], lstm_state)
        action = epsilon_greedy(q, epsilon, uniform, random_action)
        after, timestep, episodes = advance(envs, now, action)
        transition = Transition(
            obs=now.obs,
            action=action,
            value=q.max(axis=1),
            reward=timestep.reward,
            terminated=timestep.terminated,
            truncated=timestep.truncated,
            valid=~now.resetting,
        )
        return (after, lstm_state), (transition, episodes)

    epsilons = epsilon_at(args, first_step + args.num_envs * jnp.arange(args.num_steps))
    # One draw of random numbers for the whole rollout is far cheaper than one a step.
    uniforms, random_actions = uniform_and_randint(key, (args.num_steps, args.num_envs), envs.num_actions)
    return lax.scan(play, start, (epsilons, uniforms, random_actions))


def update(
    args: Args,
    network: nn.Module,
    state: TrainState,
    batch: tuple[Transition, Array, LSTMState],
    remaining: Array,
    key: Array,
) -> tuple[TrainState, Metrics]:
    """Run `update_epochs` epochs of gradient steps. `remaining` is the share of training left, from 1 towards 0."""
    learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    rollout, targets, first_lstm_state = batch

    def loss(params: Any, chosen: Array) -> tuple[Array, Metrics]:
        old, target = jax.tree.map(lambda x: x[:, chosen], (rollout, targets))
        lstm_state = jax.tree.map(lambda x: x[chosen], first_lstm_state)
        q, _ = network.apply(params, old.obs, ~old.valid, lstm_state)
        old, target = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (old, target))
        return pqn_loss(q, old, target)

    def descend(state: TrainState, chosen: Array) -> tuple[TrainState, Metrics]:
        grads, metrics = jax.grad(loss, has_aux=True)(state.params, chosen)
        change, opt_state = make_optimiser(args, learning_rate).update(grads, state.opt_state, state.params)
        return state._replace(params=optax.apply_updates(state.params, change), opt_state=opt_state), metrics

    def epoch(state: TrainState, key: Array) -> tuple[TrainState, Metrics]:
        # A minibatch is the whole sequences of some environments, since the LSTM has to be unrolled over them.
        minibatches = permutation(key, args.num_envs).reshape(args.num_minibatches, -1)
        return lax.scan(descend, state, minibatches)

    state, history = lax.scan(epoch, state, jax.random.split(key, args.update_epochs))
    return state, jax.tree.map(jnp.mean, history) | {"charts/learning_rate": learning_rate}


def iterate(
    args: Args,
    network: nn.Module,
    envs: "Envs",
    state: TrainState,
    start: tuple[EnvState, LSTMState],
    step: Array,
    remaining: Array,
) -> tuple[TrainState, tuple[EnvState, LSTMState], Episodes, Metrics]:
    """Play a rollout, work out its targets, and learn from it."""
    key, collect_key, update_key = jax.random.split(state.key, 3)
    _, first_lstm_state = start
    (now, lstm_state), (rollout, episodes) = collect(args, network, envs, state.params, start, step, collect_key)
    # The row after an episode's last step holds its final observation, so its value is the one to bootstrap from.
    last_q, _ = network.apply(state.params, now.obs[None], now.resetting[None], lstm_state)
    next_value = jnp.vstack([rollout.value[1:], last_q.max(axis=1)])
    target = lambda_returns(rollout, next_value, args.gamma, args.q_lambda)
    batch = rollout, target, first_lstm_state
    state, metrics = update(args, network, state._replace(key=key), batch, remaining, update_key)
    return state, (now, lstm_state), episodes, metrics


# ---- Environment ----


class Envs(EnvPoolGames):
    """One game per seed. An observation is 1 grey frame of 84 x 84, as uint8."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        # The learner sees an episode for each life, and only the sign of each reward.
        super().__init__(args, seeds, episodic_life=True, reward_clip=True, stack_num=1)


# ---- Training and acting ----


def initialise(args: Args, network: nn.Module, envs: Envs) -> tuple[TrainState, tuple[EnvState, LSTMState]]:
    key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
    now = first_env_state(envs)
    lstm_state = LSTMState.initial(args.num_envs)
    params = network.init(init_key, now.obs[None], now.resetting[None], lstm_state)
    opt_state = make_optimiser(args, args.learning_rate).init(params)
    return TrainState(params=params, opt_state=opt_state, key=key), (now, lstm_state)


def train(args: Args) -> TrainState:
    """Train, resuming from the checkpoint in the run folder if there is one, and return the final state."""
    with TrainingRun(args, Envs, act, LSTMState.initial) as run:
        envs = Envs(args, run.env_seeds(args.num_envs))
        network = make_network(args, envs)
        state, env_state = run.once(initialise, args, network, envs)
        state = run.start(state, envs)
        compiled_iterate = run.jit(iterate, args, network, envs, convolutions=True)
        for remaining in run.iterations(args.batch_size):
            state, env_state, episodes, metrics = compiled_iterate(state, env_state, run.step, remaining)
            run.record(state, episodes, metrics)
            run.log_recent_games(20)
    return state


def act(
    args: Args, envs: Envs, state: TrainState, obs: Array, key: Array, lstm_state: LSTMState, resetting: Array
) -> tuple[Array, LSTMState]:
    """The agent's actions in an evaluation, which are epsilon-greedy with `end_e`, and its next recurrent state."""
    q, lstm_state = make_network(args, envs).apply(state.params, obs[None], resetting[None], lstm_state)
    uniform, random_action = uniform_and_randint(key, (len(obs),), envs.num_actions)
    return epsilon_greedy(q, 0.0 if args.eval_greedy else args.end_e, uniform, random_action), lstm_state


if __name__ == "__main__":
    main(Args, train)
