"""Rainbow.

C51 with five more improvements to DQN. Its targets are n-step returns, and use double Q-learning: the network picks the
next action, and the target network evaluates it. It has prioritised replay, a dueling network that splits a value into
the state's value and the action's advantage, and noisy layers, which explore by learned noise on their weights.

Paper: Hessel et al. 2018, https://arxiv.org/abs/1710.02298

    python cleanrl/rainbow_atari.py --env-id Breakout-v5

It differs from c51_atari.py in those five, and has no epsilon.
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
from cleanrl_utils.harness.loops import Metrics, for_range, when
from cleanrl_utils.harness.memory import check_buffer_fits
from cleanrl_utils.harness.run import TrainingRun


@dataclasses.dataclass(frozen=True)
class Args(RunArgs):
    """Train a Rainbow agent on an Atari game."""

    env_id: str = "BreakoutNoFrameskip-v4"  # an Atari game; EnvPool plays it as Breakout-v5
    total_timesteps: int = 10_000_000  # the budget, summed over all environments
    num_envs: int = 1  # environments played side by side; the frequencies count the steps of all
    num_steps: int = 100  # steps in each environment per iteration, which is one point of the logs
    buffer_size: int = 1_000_000  # the most transitions that the replay buffer holds
    batch_size: int = 32  # transitions per gradient step
    learning_starts: int = 80_000  # steps before the first update
    learning_rate: float = 6.25e-5  # Adam's step size
    gamma: float = 0.99  # the discount
    train_frequency: int = 4  # steps between updates
    target_network_frequency: int = 8_000  # steps between updates of the target network
    tau: float = 1.0  # the share of the way that the target network moves towards the network in an update
    n_step: int = 3  # the most rewards in a target, before it bootstraps
    prioritized_replay_alpha: float = 0.5  # a step's priority is its loss to this power
    prioritized_replay_beta: float = 0.4  # the exponent of the importance weights at the start; it rises to 1
    prioritized_replay_eps: float = 1e-6  # added to a step's loss, so that every priority is above 0
    n_atoms: int = 51  # how many values a return may take, evenly spaced
    v_min: float = -10.0  # the value of the lowest atom
    v_max: float = 10.0  # the value of the highest atom

    eval_frequency: int = 1_000_000  # steps between evaluations; 0 for the final one alone

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 1, 2**31 - 1, "train_frequency", "target_network_frequency")
        check_replay_args(self)
        check_range(self, 0, 1, "tau", "prioritized_replay_alpha", "prioritized_replay_beta")
        check_range(self, 0, math.inf, "learning_rate", "prioritized_replay_eps")
        check_range(self, 1, 100, "n_step")
        check_range(self, (self.n_step + 1) * self.num_envs, math.inf, "buffer_size")
        check_range(self, 2, 10_000, "n_atoms")
        require(-math.inf < self.v_min < self.v_max < math.inf, "--v-min must be below --v-max, and both finite")
        check_one_seed(self, "each seed needs a buffer of images")


# ---- Mathematics ----


class Experience(NamedTuple):
    """Transitions. Every field is [rows, ...]."""

    obs: Array
    action: Array
    reward: Array
    next_obs: Array  # at an episode's end, its true final observation
    terminated: Array


class NStepTransition(NamedTuple):
    """Up to `n_step` steps of one episode, as one transition. Every field is [rows, ...]."""

    obs: Array
    action: Array
    reward: Array  # the discounted sum
    next_obs: Array  # after the last of them
    discount: Array  # of the value of `next_obs`: 0 after a termination, but not after a time limit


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


def rainbow_loss(
    params: Any, target_params: Any, network: "NoisyQNetwork", batch: NStepTransition, weight: Array, key: Array
) -> tuple[Array, tuple[Array, Metrics]]:
    """The weighted cross-entropy of the taken actions' distributions, each row's cross-entropy, and what to log."""
    atoms = network.atoms
    own_key, target_key = jax.random.split(key)
    # Double Q-learning: an action that one network overestimates is seldom overestimated by the other too.
    best = network.apply(params, batch.next_obs, own_key).argmax(axis=1)
    next_probs = of_action(network.apply(target_params, batch.next_obs, target_key, method="distributions"), best)
    target = project(batch.reward[:, None] + batch.discount[:, None] * atoms, next_probs, atoms)
    probs = of_action(network.apply(params, batch.obs, own_key, method="distributions"), batch.action)
    errors = -jnp.sum(target * jnp.log(jnp.clip(probs, 1e-5, 1 - 1e-5)), axis=1)
    loss = jnp.mean(weight * errors)
    return loss, (errors, {"losses/td_loss": loss, "losses/q_values": jnp.mean(probs @ atoms)})


def importance_weights(priority: Array, beta: Array) -> Array:
    """The weights that correct for sampling by priority, fully if `beta` is 1. The largest in the batch is 1."""
    return (priority.min() / priority) ** beta


# ---- Networks ----


class NoisyQNetwork(nn.Module):
    """Frames [batch, 4, 84, 84] and a key for the noise, or None -> the mean return of each action [batch, actions]."""

    num_actions: int
    atoms: np.ndarray

    @nn.compact
    def distributions(self, obs: Array, key: Array | None) -> Array:
        """The probability of each atom, [batch, actions, atoms]."""
        keys = [None] * 4 if key is None else list(jax.random.split(key, 4))
        features = nature_cnn(UniformConv)(scale_frames(obs))
        hidden = nn.relu(NoisyLinear(512)(features, keys[0]))
        value = NoisyLinear(len(self.atoms))(hidden, keys[1])
        hidden = nn.relu(NoisyLinear(512)(features, keys[2]))
        advantage = NoisyLinear(self.num_actions * len(self.atoms))(hidden, keys[3])
        advantage = advantage.reshape(len(obs), self.num_actions, -1)
        return nn.softmax(value[:, None] + advantage - advantage.mean(axis=1, keepdims=True))

    def __call__(self, obs: Array, key: Array | None = None) -> Array:
        return self.distributions(obs, key) @ self.atoms


class NoisyLinear(nn.Module):
    """A dense layer with factorised noise (Fortunato et al. 2018), which is the same for all of a batch."""

    features: int

    @nn.compact
    def __call__(self, x: Array, key: Array | None) -> Array:
        inputs = x.shape[-1]
        uniform = partial(jax.random.uniform, minval=-(inputs**-0.5), maxval=inputs**-0.5)
        constant = nn.initializers.constant
        mean = nn.Dense(self.features, kernel_init=uniform, bias_init=uniform)
        spread = nn.Dense(
            self.features, kernel_init=constant(0.5 * inputs**-0.5), bias_init=constant(0.5 * self.features**-0.5)
        )
        normal = jnp.zeros(inputs + self.features) if key is None else jax.random.normal(key, (inputs + self.features,))
        noise = jnp.sign(normal) * jnp.sqrt(jnp.abs(normal))
        # A weight's noise is that of its input times that of its output.
        return mean(x) + spread(x * noise[:inputs]) * noise[inputs:]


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


def make_network(args: Args, envs: "Envs") -> NoisyQNetwork:
    return NoisyQNetwork(envs.num_actions, make_atoms(args))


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


class SumTree(NamedTuple):
    """Priorities, drawn and changed in logarithmic time. Node i is the sum of 2i and 2i + 1, and the root is node 1."""

    nodes: Array  # The second half are the leaves, one for each slot.

    @staticmethod
    def empty(slots: int) -> "SumTree":
        return SumTree(jnp.zeros(2 << (slots - 1).bit_length()))

    @property
    def leaves(self) -> int:
        return len(self.nodes) // 2

    def set(self, slots: Array, priority: Array) -> "SumTree":
        def write(nodes: Array, indices: Array, values: Array) -> Array:
            """The last of equal indices counts. The others go past the end, so that a GPU can write all at once."""
            repeats = jnp.triu(indices[:, None] == indices, k=1).any(axis=1)
            indices = jnp.where(repeats, len(nodes) + jnp.arange(len(indices)), indices)
            return nodes.at[indices].set(values, mode="drop", unique_indices=True)

        def add_up(height: Array, nodes: Array) -> Array:
            parents = (self.leaves + slots) >> height
            # Summed anew, since adding the differences would gather rounding errors.
            return write(nodes, parents, nodes[2 * parents] + nodes[2 * parents + 1])

        nodes = write(self.nodes, self.leaves + slots, priority)
        return SumTree(lax.fori_loop(1, self.leaves.bit_length(), add_up, nodes))

    def draw(self, key: Array, count: int) -> tuple[Array, Array]:
        """A slot from each of `count` equal slices of the total priority, and their priorities."""
        mass = (jnp.arange(count) + jax.random.uniform(key, (count,))) * self.nodes[1] / count
        node = jnp.ones(count, int)
        for _ in range(self.leaves.bit_length() - 1):
            left = self.nodes[2 * node]
            goes_right = (mass >= left) & (self.nodes[2 * node + 1] > 0)  # Rounding must not lead to an empty slot.
            mass -= jnp.where(goes_right, left, 0)
            node = 2 * node + goes_right
        return node - self.leaves, self.nodes[node]


class PrioritisedBuffer(NamedTuple):
    """Frames, and a priority for each slot: 0 for a step that only reset, or that lacks its earlier or later rows."""

    frames: FrameBuffer
    priorities: SumTree
    largest: Array  # of all priorities so far, which a new step gets
    n_step: Array

    @staticmethod
    def empty(args: Args, obs: Array) -> "PrioritisedBuffer":
        frames = FrameBuffer.empty(args, obs)
        priorities = SumTree.empty(frames.valid.size)
        return PrioritisedBuffer(frames, priorities, largest=jnp.float32(1), n_step=jnp.int32(args.n_step))

    def add(self, new: Experience, valid: Array) -> "PrioritisedBuffer":
        frames = self.frames.add(new, valid)
        rows, envs = frames.valid.shape
        complete = (frames.added - self.n_step) % rows  # This row now has all of its n steps.
        stale = (frames.added + 3) % rows  # The oldest frame of its stack has just been overwritten.
        slots = jnp.hstack([row * envs + jnp.arange(envs) for row in (complete, stale)])
        priority = jnp.hstack([self.largest * frames.valid[complete], jnp.zeros(envs)])
        return self._replace(frames=frames, priorities=self.priorities.set(slots, priority))

    def n_step_transitions(self, args: Args, slots: Array) -> NStepTransition:
        frames = self.frames
        rows, envs = frames.valid.shape
        row, env = jnp.divmod(slots, envs)
        ahead = (row[:, None] + jnp.arange(args.n_step)) % rows, env[:, None]
        # After an episode's last step comes one that only resets. The n-step transition ends there.
        within = jnp.cumprod(frames.valid[ahead], axis=1)
        length = within.sum(axis=1)
        terminated = frames.terminated[(row + length - 1) % rows, env]
        return NStepTransition(
            obs=frames.stack(row, env),
            action=frames.action[row, env],
            reward=jnp.sum(within * frames.reward[ahead] * args.gamma ** jnp.arange(args.n_step), axis=1),
            next_obs=frames.stack(row + length, env),
            discount=jnp.where(terminated, 0.0, args.gamma**length),
        )

    def prioritise(self, slots: Array, priority: Array) -> "PrioritisedBuffer":
        largest = jnp.maximum(self.largest, priority.max())
        return self._replace(priorities=self.priorities.set(slots, priority), largest=largest)


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    q: Weights
    key: Array  # never changes: each iteration folds its first step into it
    buffer: PrioritisedBuffer

    @staticmethod
    def initial(args: Args, network: nn.Module, obs: Array) -> "TrainState":
        key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
        q = Weights.initial(network.init(init_key, obs))
        return TrainState(q=q, key=key, buffer=PrioritisedBuffer.empty(args, obs))


def learn(args: Args, network: nn.Module, state: TrainState, step: Array, key: Array) -> tuple[TrainState, Metrics]:
    """The updates that are due after one step of one environment."""
    beta = args.prioritized_replay_beta + (1 - args.prioritized_replay_beta) * step / args.total_timesteps

    def update(state: TrainState, key: Array) -> tuple[TrainState, Metrics]:
        draw_key, noise_key = jax.random.split(key)
        slots, priority = state.buffer.priorities.draw(draw_key, args.batch_size)
        batch = state.buffer.n_step_transitions(args, slots)
        weight = importance_weights(priority, beta)
        gradient = jax.grad(rainbow_loss, has_aux=True)
        grads, (errors, metrics) = gradient(state.q.params, state.q.target, network, batch, weight, noise_key)
        priority = (errors + args.prioritized_replay_eps) ** args.prioritized_replay_alpha
        q = state.q.descend(grads, args.learning_rate, eps=1.5e-4)
        return state._replace(q=q, buffer=state.buffer.prioritise(slots, priority)), metrics | {"charts/beta": beta}

    def move_target(state: TrainState) -> tuple[TrainState, Metrics]:
        return state._replace(q=state.q.move_target(args.tau)), {}

    ready = state.buffer.priorities.nodes[1] > 0  # Nothing can be drawn until a transition has all of its n steps.
    state, metrics = when(ready & (step % args.train_frequency == 0), update, state, key)
    state, _ = when(ready & (step % args.target_network_frequency == 0), move_target, state)
    return state, metrics


def noisy_greedy(network: nn.Module, params: Any, obs: Array, keys: Array) -> Array:
    """The greedy actions of the noisy network. Each environment draws noise of its own."""
    return jax.vmap(lambda own, key: network.apply(params, own[None], key).argmax())(obs, keys)


def explore(args: Args, network: nn.Module, state: TrainState, obs: Array, steps: Array, keys: Array) -> Array:
    """The actions for training: the best under fresh noise, with no epsilon."""
    return noisy_greedy(network, state.q.params, obs, keys)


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
    frames = state.buffer.frames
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
    """The agent's actions in an evaluation: the best under fresh noise, or with `eval_greedy` under none."""
    network = make_network(args, envs)
    if args.eval_greedy:
        return network.apply(state.q.params, obs).argmax(axis=1)
    return noisy_greedy(network, state.q.params, obs, jax.random.split(key, len(obs)))


if __name__ == "__main__":
    main(Args, train)
