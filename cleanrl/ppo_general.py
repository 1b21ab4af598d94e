"""Proximal Policy Optimization (PPO) for any task: it builds its network from the observation and action spaces.

Play a batch of steps, and estimate by how much each action beat the critic's expectation: its advantage. Then make
advantageous actions likelier, over a few epochs of minibatches. The loss stops rewarding a change once an action's
probability has moved by `clip_coef`, which keeps the policy near the one that gathered the data.

Paper: Schulman et al. 2017, https://arxiv.org/abs/1707.06347

    python cleanrl/ppo_general.py --env-id LunarLander-v3

It joins ppo_masked.py, ppo_cnn.py, ppo_lstm.py and the normalisers of ppo_continuous_action.py. `Agent` holds the
choices of layers, and `Envs` those of how to read the task's spaces.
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

from cleanrl_utils.harness.checks import check_batch, check_range
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.convolutions import conv, in_chunks
from cleanrl_utils.harness.envs import EnvState, Episodes, Timestep, advance, first_env_state
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import TaskArgs
from cleanrl_utils.harness.loops import Metrics, scan_until
from cleanrl_utils.harness.masks import MaskedEnvs
from cleanrl_utils.harness.pictures import picture_scales, sort_out_parts
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.shuffling import permutation
from cleanrl_utils.harness.spaces import action_scale
from cleanrl_utils.harness.sums import add_exactly


@dataclasses.dataclass(frozen=True)
class Args(TaskArgs):
    """Train a PPO agent on an environment with any observations and actions."""

    env_id: str = "CartPole-v1"  # an id of EnvPool or Gymnasium, gymnax/ID, or my_module:MyEnv-v0
    total_timesteps: int = 500_000  # the budget, summed over all environments
    num_envs: int = 8  # environments played side by side
    num_steps: int = 128  # steps in each environment per iteration
    num_minibatches: int = 8  # gradient steps per epoch; with an LSTM, each on the whole rollouts of some environments
    update_epochs: int = 4  # passes over each rollout
    learning_rate: float = 1e-3  # Adam's step size at the start
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: float = 0.99  # the discount
    gae_lambda: float = 0.95  # GAE's lambda, from one-step TD errors (0) to Monte Carlo returns (1)
    norm_adv: bool = True  # standardise the advantages within each minibatch
    clip_coef: float = 0.2  # the clip range: the loss rewards no probability ratio further than this from 1
    anneal_clip_coef: bool = False  # lower the clip range linearly to zero
    clip_vloss: bool = True  # clip the change of the value by the same range
    ent_coef: float = 0.01  # the weight of the entropy bonus
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.5  # gradients are clipped to this global norm
    target_kl: float | None = None  # skip an iteration's remaining epochs once approx_kl exceeds this
    norm_obs: bool = True  # standardise the observation's vectors by their running mean and variance
    norm_reward: bool = True  # divide rewards by the running standard deviation of the discounted return
    hidden_sizes: tuple[int, ...] = (64, 64)  # the widths of the actor's dense layers, and of the critic's
    lstm_size: int = 0  # the width of an LSTM after those layers; 0 for no memory

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 0, 1, "gamma", "gae_lambda")
        check_range(self, 0, math.inf, "learning_rate", "clip_coef", "vf_coef", "max_grad_norm", "target_kl")
        check_range(self, 1, 10_000, "update_epochs")
        check_range(self, 1, 4_000_000_000, "total_timesteps")  # The moments count steps in 32 bits.
        check_range(self, 1, 65_536, "hidden_sizes")
        check_range(self, 0, 16_384, "lstm_size")
        check_batch(self)
        has_whole_rollouts = self.num_envs % self.num_minibatches == 0
        require(has_whole_rollouts or not self.lstm_size, "with an LSTM, --num-minibatches must divide --num-envs")
        require(self.batch_size > self.num_minibatches or not self.norm_adv, "--norm-adv needs 2 samples a minibatch")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


# ---- Mathematics ----

Action = dict[str, Array]  # "discrete" [batch, parts] and "continuous" [batch, numbers], if the task has such


class Observation(NamedTuple):
    """An observation, sorted by the kinds of its parts."""

    images: list[Array]  # each [batch, height, width, channels], and not yet scaled
    vectors: list[Array]  # each [batch, features]
    one_hots: list[Array]  # the discrete parts, each [batch, features]
    allowed: Array | None  # the action mask [batch, parts, choices]. A part with fewer choices is filled with false.


class Transition(NamedTuple):
    """One step of experience. Arrays are [steps, envs, ...] in a rollout and [samples, ...] in a minibatch."""

    obs: Observation
    action: Action
    log_prob: Array  # of the action, under the policy that took it
    value: Array  # of `obs`, by the critic of that time
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array  # false for a step that only reset its environment


def gae(rollout: Transition, next_value: Array, gamma: float, gae_lambda: float) -> Array:
    """Generalised advantage estimates (Schulman et al. 2016). `next_value` and the result are [steps, envs]."""
    # A time limit is not a termination: the task goes on, so the final observation's value still counts.
    td_error = rollout.reward + gamma * jnp.where(rollout.terminated, 0.0, next_value) - rollout.value
    # Both cut the trace, since what follows belongs to another episode.
    decay = jnp.where(rollout.terminated | rollout.truncated, 0.0, gamma * gae_lambda)

    def accumulate(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        td_error, decay = now
        advantage = td_error + decay * later
        return advantage, advantage

    _, advantages = lax.scan(accumulate, jnp.zeros_like(td_error[0]), (td_error, decay), reverse=True)
    return advantages


def ppo_loss(
    args: Args,
    policy: "Policy",
    value: Array,
    old: Transition,
    advantage: Array,
    target: Array,
    clip_coef: Array | float,
) -> tuple[Array, Metrics]:
    """The loss of the current `policy` and `value` [samples], and what to log. `target` is the value's target."""
    mean = partial(masked_mean, mask=old.valid)
    log_ratio = policy.log_prob(old.action) - old.log_prob
    ratio = jnp.exp(log_ratio)
    clipped_ratio = jnp.clip(ratio, 1 - clip_coef, 1 + clip_coef)
    policy_loss = -mean(jnp.minimum(advantage * ratio, advantage * clipped_ratio))

    squared_error = (value - target) ** 2
    if args.clip_vloss:
        clipped_value = old.value + jnp.clip(value - old.value, -clip_coef, clip_coef)
        squared_error = jnp.maximum(squared_error, (clipped_value - target) ** 2)
    value_loss = 0.5 * mean(squared_error)

    entropy = mean(policy.entropy())
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "losses/loss": loss,
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/old_approx_kl": mean(-log_ratio),
        "losses/approx_kl": mean(ratio - 1 - log_ratio),
        "losses/clipfrac": mean(jnp.abs(ratio - 1) > clip_coef),
    }


def masked_mean(x: Array, mask: Array) -> Array:
    """The mean of `x` where `mask` is true, and 0 if that is nowhere."""
    return jnp.sum(x, where=mask) / jnp.maximum(mask.sum(), 1)


def standardise(x: Array, mask: Array) -> Array:
    """`x` shifted and scaled to mean 0 and sample standard deviation 1 where `mask` is true."""
    centred = x - masked_mean(x, mask)
    variance = jnp.sum(centred**2, where=mask) / jnp.maximum(mask.sum() - 1, 1)
    return centred / (jnp.sqrt(variance) + 1e-8)


def explained_variance(value: Array, target: Array, mask: Array) -> Array:
    """1 for a perfect critic, 0 for a constant one, and NaN if the targets are all alike."""
    variance = jnp.var(target, where=mask)
    return jnp.where(variance > 0, 1 - jnp.var(target - value, where=mask) / variance, jnp.nan)


class Moments(NamedTuple):
    """A running mean and variance. Each is kept as a sum of two numbers, [2, ...], for `add_exactly`."""

    seen: Array  # how many rows
    mean: Array
    var: Array

    @staticmethod
    def initial(shape: tuple[int, ...]) -> "Moments":
        zeros = jnp.zeros((2, *shape))
        return Moments(seen=jnp.uint32(0), mean=zeros, var=zeros.at[0].set(1))

    def merge(self, batch: Array, mask: Array) -> "Moments":
        """With the rows of `batch` where `mask` is true (Chan et al. 1979)."""
        rows = mask.sum(dtype=jnp.uint32)
        share = rows / (self.seen + rows + 1e-4)  # The initial values weigh 1e-4 of a row.
        weights = mask / jnp.maximum(rows, 1)
        shift = jnp.sum(weights * (batch - self.mean[0]).T, axis=-1)
        spread = jnp.sum(weights * (batch - self.mean[0] - shift).T ** 2, axis=-1)
        growth = spread - self.var[0] + (1 - share) * shift**2
        mean = add_exactly(self.mean, share * shift)
        return Moments(seen=self.seen + rows, mean=mean, var=add_exactly(self.var, share * growth))


class Normaliser(NamedTuple):
    """The moments of each vector in the observation, and of the discounted returns. They change between rollouts."""

    vectors: list[Moments]
    returns: Moments

    def scale_obs(self, args: Args, obs: Observation) -> Observation:
        pairs = zip(obs.vectors, self.vectors, strict=True)
        scaled = [jnp.clip((x - own.mean[0]) / jnp.sqrt(own.var[0] + 1e-8), -10, 10) for x, own in pairs]
        return obs._replace(vectors=scaled) if args.norm_obs else obs

    def scale_reward(self, args: Args, reward: Array) -> Array:
        scaled = reward / jnp.sqrt(self.returns.var[0] + 1e-8)
        return jnp.clip(scaled, -10, 10) if args.norm_reward else reward

    def merge(self, obs: Observation, discounted: Array, valid: Array) -> "Normaliser":
        vectors = [own.merge(x, valid) for x, own in zip(obs.vectors, self.vectors, strict=True)]
        return Normaliser(vectors=vectors, returns=self.returns.merge(discounted, valid))


# ---- Networks ----


class MultiCategorical(NamedTuple):
    """A categorical distribution for each discrete part of an action."""

    logits: Array  # [batch, parts, choices]

    def log_prob(self, action: Array) -> Array:
        chosen = nn.one_hot(action, self.logits.shape[-1], dtype=bool)
        return jnp.sum(nn.log_softmax(self.logits), axis=(1, 2), where=chosen)

    def entropy(self) -> Array:
        return -jnp.sum(nn.softmax(self.logits) * nn.log_softmax(self.logits), axis=(1, 2))

    def sample(self, noise: Array) -> Array:
        """The largest of the logits plus Gumbel noise is a draw from the distribution."""
        return jnp.argmax(self.logits + noise, axis=-1)


class Gaussian(NamedTuple):
    """A Gaussian distribution with independent dimensions, for each of a batch of observations."""

    mean: Array  # [batch, actions]
    log_std: Array  # [actions]

    def log_prob(self, action: Array) -> Array:
        distance = (action - self.mean) * jnp.exp(-self.log_std)
        return jnp.sum(-0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi), axis=-1)

    def entropy(self) -> Array:
        return jnp.full(len(self.mean), jnp.sum(self.log_std + 0.5 * math.log(2 * math.pi * math.e)))

    def sample(self, noise: Array) -> Array:
        """Unclipped, since the loss needs its log-probability. Only the environment sees it clipped."""
        return self.mean + jnp.exp(self.log_std) * noise

    @staticmethod
    def noise(key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, shape)


class Policy(NamedTuple):
    """A distribution for each kind of action. They are independent, so log-probabilities and entropies add up."""

    kinds: dict[str, MultiCategorical | Gaussian]

    def log_prob(self, action: Action) -> Any:
        return sum(distribution.log_prob(action[kind]) for kind, distribution in self.kinds.items())

    def entropy(self) -> Any:
        return sum(distribution.entropy() for distribution in self.kinds.values())

    def sample(self, noise: Action) -> Action:
        return {kind: distribution.sample(noise[kind]) for kind, distribution in self.kinds.items()}

    @staticmethod
    def noise(key: Array, batch: tuple[int, ...], envs: "Envs") -> Action:
        discrete_key, continuous_key = jax.random.split(key)
        return {
            "discrete": jax.random.gumbel(discrete_key, (*batch, len(envs.choices), max(envs.choices, default=0))),
            "continuous": Gaussian.noise(continuous_key, (*batch, envs.num_continuous)),
        }


class Agent(nn.Module):
    """Normalised observations [steps * envs] -> the policy, the values, and the last LSTM states, if there are any."""

    num_continuous: int
    hidden_sizes: tuple[int, ...]
    scales: tuple[float, ...]  # the greatest value of each image

    @nn.compact
    def __call__(self, obs: Observation, resetting: Array, lstm_states: dict) -> tuple[Policy, Array, dict]:
        # The actor and the critic share the images' features. All layers after those are their own.
        convolved = [image_features(x, scale) for x, scale in zip(obs.images, self.scales, strict=True)]
        features = jnp.hstack([*(nn.relu(dense(128)(x)) for x in convolved), *obs.vectors, *obs.one_hots])
        for_actor, actor_state = Tower(self.hidden_sizes)(features, resetting, lstm_states["actor"])
        for_critic, critic_state = Tower(self.hidden_sizes)(features, resetting, lstm_states["critic"])

        kinds: dict[str, MultiCategorical | Gaussian] = {}
        if obs.allowed is not None:
            logits = dense(math.prod(obs.allowed.shape[1:]), gain=0.01)(for_actor).reshape(obs.allowed.shape)
            # A forbidden choice gets probability 0 and no gradient. With -inf, the entropy would be NaN.
            kinds["discrete"] = MultiCategorical(jnp.where(obs.allowed, logits, -1e8))
        if self.num_continuous:
            log_std = self.param("log_std", nn.initializers.zeros, (self.num_continuous,))
            kinds["continuous"] = Gaussian(dense(self.num_continuous, gain=0.01)(for_actor), log_std)
        return Policy(kinds), dense(1, gain=1.0)(for_critic)[:, 0], {"actor": actor_state, "critic": critic_state}


class Tower(nn.Module):
    """Dense layers on [steps * envs, features], and an LSTM if it has a state. `resetting` is [steps, envs]."""

    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, hidden: Array, resetting: Array, lstm_state: "LSTMState | None") -> tuple[Array, Any]:
        for size in self.hidden_sizes:
            hidden = nn.tanh(dense(size)(hidden))
        if lstm_state is None:
            return hidden, None
        size = lstm_state.cell.shape[-1]
        inputs = dense(4 * size, gain=1.0)(hidden).reshape(*resetting.shape, -1)
        kernel = self.param("recurrent", nn.initializers.orthogonal(), (size, 4 * size))
        lstm_state, outputs = lax.scan(partial(lstm_step, kernel), lstm_state, (inputs, resetting))
        # The heads see the present step directly too, so memory costs a task that needs little of it nothing.
        return jnp.hstack([hidden, lax.collapse(outputs, 0, 2)]), lstm_state


class LSTMState(NamedTuple):
    """An LSTM's recurrent state. Both fields are [envs, lstm_size]."""

    cell: Array
    hidden: Array


def initial_lstm_states(args: Args, num_envs: int) -> dict[str, LSTMState | None]:
    zeros = jnp.zeros((num_envs, args.lstm_size))
    return dict.fromkeys(["actor", "critic"], LSTMState(cell=zeros, hidden=zeros) if args.lstm_size else None)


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


def image_features(images: Array, scale: float) -> Array:
    """[batch, height, width, channels] -> [batch, features], by convolutions that suit the size."""
    side = min(images.shape[1:3])
    # A grid often holds codes far below its bound, as MiniGrid's does. LayerNorm makes up for their scale.
    normalise = partial(nn.LayerNorm, reduction_axes=(1, 2, 3))
    if side >= 36:
        layers = nature_cnn(Conv)
        images = pad_to_fit(images, window=36, stride=8)
    elif side >= 16:
        layers = nn.Sequential([Conv(32, 4, 2), normalise(), nn.relu, Conv(32, 3, 2), nn.relu])
        images = pad_to_fit(images, window=8, stride=4)
    else:
        layers = nn.Sequential([Conv(16, min(3, side), 1), normalise(), nn.relu])

    def convolutions(x: Array) -> Array:
        return layers(x / scale).reshape(len(x), -1)

    return in_chunks(convolutions, images) if side >= 36 else convolutions(images)


def nature_cnn(conv_layer: Callable, activation: Callable = nn.relu) -> Callable:
    """The convolutions of Mnih et al. 2015, each a `conv_layer(features, size, stride)`.

    They take images [batch, 84, 84, channels] to features [batch, 3136].
    """
    layers = []
    for features, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
        layers += [conv_layer(features, size, stride), activation]
    return nn.Sequential([*layers, lambda x: x.reshape(len(x), -1)])


def pad_to_fit(images: Array, window: int, stride: int) -> Array:
    """Pad so that layers with this total receptive `window` and `stride` see the last rows and columns too."""
    _, height, width, _ = images.shape
    return jnp.pad(images, [(0, 0), (0, (window - height) % stride), (0, (window - width) % stride), (0, 0)])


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


def make_network(args: Args, envs: "Envs") -> Agent:
    return Agent(envs.num_continuous, args.hidden_sizes, envs.image_scales)


# ---- One iteration: collect, then update ----


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    params: Any
    opt_state: optax.OptState
    key: Array
    normaliser: "Normaliser"


class Carry(NamedTuple):
    """What each environment takes from one step to the next."""

    env_state: EnvState
    lstm_states: dict[str, LSTMState | None]
    discounted: Array  # [envs], the discounted sum of the episode's rewards so far


def make_optimiser(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    # `flatten` is for speed: a few operations on one vector take the place of many on small arrays.
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate, eps=1e-5)))


def collect(
    args: Args, agent: Agent, envs: "Envs", state: TrainState, start: Carry, key: Array
) -> tuple[Carry, tuple[Transition, Array, Episodes]]:
    """Play `num_steps` steps in every environment. The rollout has raw observations and rewards."""

    def play(carry: Carry, noise: Action) -> tuple[Carry, tuple[Transition, Array, Episodes]]:
        now = carry.env_state
        obs = state.normaliser.scale_obs(args, now.obs)
        policy, value, lstm_states = agent.apply(state.params, obs, now.resetting[None], carry.lstm_states)
        action = policy.sample(noise)
        after, timestep, episodes = advance(envs, now, action)
        transition = Transition(
            obs=now.obs,
            action=action,
            log_prob=policy.log_prob(action),
            value=value,
            reward=timestep.reward,
            terminated=timestep.terminated,
            truncated=timestep.truncated,
            valid=~now.resetting,
        )
        discounted = jnp.where(now.resetting, 0.0, args.gamma * carry.discounted + timestep.reward)
        return Carry(after, lstm_states, discounted), (transition, discounted, episodes)

    # One draw of random numbers for the whole rollout is far cheaper than one a step.
    return lax.scan(play, start, Policy.noise(key, (args.num_steps, args.num_envs), envs))


def update(
    args: Args, agent: Agent, state: TrainState, batch: tuple[Transition, Array, dict], remaining: Array, key: Array
) -> tuple[TrainState, Metrics]:
    """Run `update_epochs` epochs of gradient steps. `remaining` is the share of training left, from 1 towards 0."""
    learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    clip_coef = args.clip_coef * (remaining if args.anneal_clip_coef else 1.0)
    rollout, advantages, first_lstm_states = batch
    # A minibatch is some columns. An LSTM is unrolled over whole rollouts. Without one, each step is a column.
    num_columns = args.num_envs if args.lstm_size else args.batch_size
    columns = jax.tree.map(lambda x: x.reshape(-1, num_columns, *x.shape[2:]), (rollout, advantages))

    def loss(params: Any, chosen: Array) -> tuple[Array, Metrics]:
        old, advantage = jax.tree.map(lambda x: lax.collapse(x[:, chosen], 0, 2), columns)
        lstm_states = jax.tree.map(lambda x: x[chosen], first_lstm_states)
        policy, value, _ = agent.apply(params, old.obs, ~old.valid.reshape(-1, len(chosen)), lstm_states)
        target = old.value + advantage
        if args.norm_adv:
            advantage = standardise(advantage, old.valid)
        return ppo_loss(args, policy, value, old, advantage, target, clip_coef)

    def descend(state: TrainState, chosen: Array) -> tuple[TrainState, Metrics]:
        grads, metrics = jax.grad(loss, has_aux=True)(state.params, chosen)
        change, opt_state = make_optimiser(args, learning_rate).update(grads, state.opt_state, state.params)
        return state._replace(params=optax.apply_updates(state.params, change), opt_state=opt_state), metrics

    def epoch(state: TrainState, key: Array) -> tuple[TrainState, Metrics]:
        minibatches = permutation(key, num_columns).reshape(args.num_minibatches, -1)
        return lax.scan(descend, state, minibatches)

    keys = jax.random.split(key, args.update_epochs)
    if args.target_kl is None:
        state, history = lax.scan(epoch, state, keys)
    else:
        state, history = scan_until(lambda logged: logged["losses/approx_kl"][-1] > args.target_kl, epoch, state, keys)
    means = {tag: values.mean(axis=1).mean() for tag, values in history.items()}
    return state, means | {"charts/learning_rate": learning_rate}


def iterate(
    args: Args, agent: Agent, envs: "Envs", state: TrainState, start: Carry, remaining: Array
) -> tuple[TrainState, Carry, Episodes, Metrics]:
    """Play a rollout, estimate its advantages, and learn from it."""
    key, collect_key, update_key = jax.random.split(state.key, 3)
    end, (rollout, discounted, episodes) = collect(args, agent, envs, state, start, collect_key)
    samples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), rollout)
    normaliser = state.normaliser.merge(samples.obs, discounted.ravel(), samples.valid)
    # The loss must see the observations as the policy did, so only the rewards get the new moments at once.
    scale_obs = partial(state.normaliser.scale_obs, args)
    rollout = rollout._replace(obs=scale_obs(rollout.obs), reward=normaliser.scale_reward(args, rollout.reward))
    # The row after an episode's last step holds its final observation, so its value is the one to bootstrap from.
    now = end.env_state
    _, last_value, _ = agent.apply(state.params, scale_obs(now.obs), now.resetting[None], end.lstm_states)
    next_value = jnp.vstack([rollout.value[1:], last_value])
    advantage = gae(rollout, next_value, args.gamma, args.gae_lambda)
    state = state._replace(key=key, normaliser=normaliser)
    state, metrics = update(args, agent, state, (rollout, advantage, start.lstm_states), remaining, update_key)
    metrics["losses/values"] = masked_mean(rollout.value, rollout.valid)
    metrics["losses/explained_variance"] = explained_variance(rollout.value, rollout.value + advantage, rollout.valid)
    return state, end, episodes, metrics


# ---- Environment ----


class Envs(MaskedEnvs):
    """One copy of the environment per seed. Discrete actions count from 0, and continuous ones span -1 to 1."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        super().__init__(args, seeds, any_task=True)
        self.num_continuous = len(self.layout.low)
        self.scale = action_scale(self.layout.low, self.layout.high)
        seen_space, _ = self.without_mask(self.first_obs)
        self.image_scales = picture_scales(seen_space, tables=False)  # A table of real numbers is read as a vector.
        self.first_obs = self.observe(self.first_obs)
        self.remarks = [*describe(args, self), *self.scale.remarks(), *self.remarks]

    def observe(self, obs: Any) -> Observation:
        images, vectors, one_hots = sort_out_parts(*self.without_mask(obs))
        return Observation(images, vectors, one_hots, allowed=self.allowed(obs) if self.choices else None)

    def step(self, handle: Any, action: Any) -> tuple[Any, Timestep]:
        continuous = self.scale.apply(action["continuous"]) if self.num_continuous else None
        handle, timestep = super().step(handle, self.layout.join(action.get("discrete"), continuous))
        return handle, timestep._replace(obs=self.observe(timestep.obs))


def describe(args: Args, envs: Envs) -> list[str]:
    obs = envs.first_obs
    inputs = [f"an image of {x.shape[1:]}, through convolutions" for x in obs.images]
    inputs += [f"a {'normalised' if args.norm_obs else 'raw'} vector of {x.shape[1]}" for x in obs.vectors]
    inputs += [f"{x.shape[1]} discrete features" for x in obs.one_hots]
    memory = f"an LSTM of {args.lstm_size}" if args.lstm_size else "no memory"
    return [
        f"Observations: {'; '.join(inputs)}.",
        f"The actor and the critic each have dense layers of {list(args.hidden_sizes)}, and {memory}.",
        f"Actions: {envs.layout}.",
    ]


# ---- Training and acting ----


def initialise(args: Args, agent: Agent, envs: Envs) -> tuple[TrainState, Carry]:
    key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
    now = first_env_state(envs)
    carry = Carry(now, initial_lstm_states(args, args.num_envs), discounted=jnp.zeros(args.num_envs))
    params = agent.init(init_key, now.obs, now.resetting[None], carry.lstm_states)
    opt_state = make_optimiser(args, args.learning_rate).init(params)
    normaliser = Normaliser([Moments.initial(x.shape[1:]) for x in now.obs.vectors], returns=Moments.initial(()))
    return TrainState(params=params, opt_state=opt_state, key=key, normaliser=normaliser), carry


def train(args: Args) -> TrainState:
    """Train, resuming from the checkpoint in the run folder if there is one, and return the final state."""
    with TrainingRun(args, Envs, act, partial(initial_lstm_states, args)) as run:
        envs = Envs(args, run.env_seeds(args.num_envs))
        agent = make_network(args, envs)
        state, carry = run.once(initialise, args, agent, envs)
        state = run.start(state, envs)
        carry = run.resume_envs(carry)
        compiled_iterate = run.jit(iterate, args, agent, envs, convolutions=bool(envs.image_scales))
        for remaining in run.iterations(args.batch_size):
            state, carry, episodes, metrics = compiled_iterate(state, carry, remaining)
            run.record(state, episodes, metrics, carry)
    return state


def act(
    args: Args, envs: Envs, state: TrainState, obs: Observation, key: Array, lstm_states: dict, resetting: Array
) -> tuple[Action, dict]:
    """The agent's actions in an evaluation, which are sampled as in training, and its next recurrent state."""
    obs = state.normaliser.scale_obs(args, obs)
    policy, _, lstm_states = make_network(args, envs).apply(state.params, obs, resetting[None], lstm_states)
    noise = Policy.noise(key, (len(resetting),), envs)
    return policy.sample(jax.tree.map(jnp.zeros_like, noise) if args.eval_greedy else noise), lstm_states


if __name__ == "__main__":
    main(Args, train)
