"""Proximal Policy Optimization (PPO) with a Transformer-XL as its memory, for vectors, images and discrete actions.

Each layer keeps what it was given in the episode's last steps, and attends to that. Those inputs are stored as they
were in the rollout, and no gradient flows into them. So the steps of a minibatch need not follow one another.

Papers: Dai et al. 2019, https://arxiv.org/abs/1901.02860; for its use in PPO, Pleines et al. 2023,
https://arxiv.org/abs/2309.17207; for the gates, Parisotto et al. 2019, https://arxiv.org/abs/1910.06764

    python cleanrl/ppo_trxl.py --env-id MiniGrid-MemoryS9-v0

It differs from ppo_general.py in that the actor and the critic share this network, and nothing is normalised. It uses
AdamW, anneals the entropy bonus too, and does not halve the value loss.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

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

Encoding = Literal["absolute", "learned", "relative", "none"]


@dataclasses.dataclass(frozen=True)
class Args(TaskArgs):
    """Train a PPO agent with a transformer on an environment that needs memory."""

    env_id: str = "MiniGrid-MemoryS9-v0"  # an id of EnvPool or Gymnasium, gymnax/ID, or my_module:MyEnv-v0
    total_timesteps: int = 200_000_000  # the budget, summed over all environments
    num_envs: int = 32  # environments played side by side
    num_steps: int = 512  # steps in each environment per iteration
    num_minibatches: int = 8  # gradient steps per epoch, each on some steps of all environments
    update_epochs: int = 3  # passes over each rollout
    init_lr: float = 2.75e-4  # AdamW's step size at the start
    final_lr: float = 1e-5  # and after --anneal-steps
    init_ent_coef: float = 1e-4  # the weight of the entropy bonus at the start
    final_ent_coef: float = 1e-6  # and after --anneal-steps
    anneal_steps: int = 163_840_000  # the steps over which both change linearly
    gamma: float = 0.995  # the discount
    gae_lambda: float = 0.95  # GAE's lambda, from one-step TD errors (0) to Monte Carlo returns (1)
    norm_adv: bool = False  # standardise the advantages within each minibatch
    clip_coef: float = 0.1  # the clip range: the loss rewards no probability ratio further than this from 1
    clip_vloss: bool = True  # clip the change of the value by the same range
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.25  # gradients are clipped to this global norm
    target_kl: float | None = None  # skip an iteration's remaining epochs once approx_kl exceeds this
    trxl_num_layers: int = 3  # the transformer's layers
    trxl_num_heads: int = 4  # the attention heads of each
    trxl_dim: int = 384  # its width
    trxl_memory_length: int = 119  # the window, in steps: the current one and those that it attends to
    trxl_positional_encoding: Encoding = "absolute"  # absolute or learned, by the episode's step; relative; or none
    trxl_gate: bool = False  # put GTrXL's gates in place of the residual sums
    reconstruction_coef: float = 0.0  # the weight of a loss for redrawing the images from the transformer's output

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 0, 1, "gamma", "gae_lambda")
        check_range(self, 0, math.inf, "init_lr", "final_lr", "init_ent_coef", "final_ent_coef", "reconstruction_coef")
        check_range(self, 0, math.inf, "clip_coef", "vf_coef", "max_grad_norm", "target_kl")
        check_range(self, 1, math.inf, "anneal_steps")
        check_range(self, 1, 10_000, "update_epochs")
        check_range(self, 1, 256, "trxl_num_layers", "trxl_num_heads")
        check_range(self, 2, 16_384, "trxl_dim", "trxl_memory_length")
        check_batch(self)
        require(self.trxl_dim % self.trxl_num_heads == 0, "--trxl-num-heads must divide --trxl-dim")
        require(self.num_steps % self.num_minibatches == 0, "--num-minibatches must divide --num-steps")
        require(self.batch_size > self.num_minibatches or not self.norm_adv, "--norm-adv needs 2 samples a minibatch")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


# ---- Mathematics ----


class Observation(NamedTuple):
    """An observation, sorted by the kinds of its parts."""

    images: list[Array]  # each [batch, height, width, channels], and not yet scaled
    vectors: list[Array]  # each [batch, features]
    one_hots: list[Array]  # the discrete parts, each [batch, features]
    allowed: Array | None  # the action mask [batch, parts, choices]. A part with fewer choices is filled with false.


class Transition(NamedTuple):
    """One step of experience. Arrays are [steps, envs, ...] in a rollout and [samples, ...] in a minibatch."""

    obs: Observation
    action: Array  # a choice for each part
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
    args: Args, new: "Output", old: Transition, advantage: Array, target: Array, ent_coef: Array | float
) -> tuple[Array, Metrics]:
    """The loss of the network's current output, and what to log. `target` [samples] is the value's target."""
    mean = partial(masked_mean, mask=old.valid)
    log_ratio = new.policy.log_prob(old.action) - old.log_prob
    ratio = jnp.exp(log_ratio)
    clipped_ratio = jnp.clip(ratio, 1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -mean(jnp.minimum(advantage * ratio, advantage * clipped_ratio))

    squared_error = (new.value - target) ** 2
    if args.clip_vloss:
        clipped_value = old.value + jnp.clip(new.value - old.value, -args.clip_coef, args.clip_coef)
        squared_error = jnp.maximum(squared_error, (clipped_value - target) ** 2)
    value_loss = mean(squared_error)

    entropy = mean(new.policy.entropy())
    reconstruction_loss = mean(new.reconstruction_error)
    loss = policy_loss + args.vf_coef * value_loss - ent_coef * entropy + args.reconstruction_coef * reconstruction_loss
    return loss, {
        "losses/loss": loss,
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/reconstruction_loss": reconstruction_loss,
        "losses/old_approx_kl": mean(-log_ratio),
        "losses/approx_kl": mean(ratio - 1 - log_ratio),
        "losses/clipfrac": mean(jnp.abs(ratio - 1) > args.clip_coef),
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


def sinusoids(position: Array, dim: int) -> Array:
    """The positional encoding of Vaswani et al. 2017: [...] -> [..., dim]."""
    angles = position[..., None] * 10_000 ** (-jnp.arange(0, dim, 2) / dim)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :dim]


# ---- Networks ----


class Memory(NamedTuple):
    """A row for each past step, oldest first. In play it has one window, and in an update the rollout's rows too."""

    inputs: list[Array]  # each layer's, standardised, and split as attention reads them: [envs, heads, rows, head_dim]
    length: Array  # [envs, rows], the episode's steps up to and with that row, or 0 if a new episode comes next

    @staticmethod
    def initial(args: Args, num_envs: int) -> "Memory":
        rows = args.trxl_memory_length - 1
        zeros = jnp.zeros((num_envs, args.trxl_num_heads, rows, args.trxl_dim // args.trxl_num_heads))
        return Memory(inputs=[zeros] * args.trxl_num_layers, length=jnp.zeros((num_envs, rows), int))

    def extended(self, inputs: list[Array], length: Array) -> "Memory":
        """With a row for each of these steps. `length` is [steps, envs], and each input has `dim` numbers for each."""
        joined = []
        for old, new in zip(self.inputs, inputs, strict=True):
            by_head = new.reshape(*length.shape, old.shape[1], -1).transpose(1, 2, 0, 3)
            joined.append(jnp.concatenate([old, by_head], axis=2))
        return Memory(inputs=joined, length=jnp.hstack([self.length, length.T]))

    def without_oldest(self) -> "Memory":
        return Memory(inputs=[rows[:, :, 1:] for rows in self.inputs], length=self.length[:, 1:])


class Policy(NamedTuple):
    """A categorical distribution for each part of an action. They are independent, so log-probabilities add up."""

    logits: Array  # [batch, parts, choices]

    def log_prob(self, action: Array) -> Array:
        chosen = nn.one_hot(action, self.logits.shape[-1], dtype=bool)
        return jnp.sum(nn.log_softmax(self.logits), axis=(1, 2), where=chosen)

    def entropy(self) -> Array:
        return -jnp.sum(nn.softmax(self.logits) * nn.log_softmax(self.logits), axis=(1, 2))

    def sample(self, noise: Array) -> Array:
        return jnp.argmax(self.logits + noise.reshape(self.logits.shape), axis=-1)

    @staticmethod
    def noise(key: Array, shape: tuple[int, ...]) -> Array:
        """The largest of the logits plus Gumbel noise is a draw from the distribution."""
        return jax.random.gumbel(key, shape)


class Output(NamedTuple):
    """What the network makes of some steps. The arrays are [steps * envs, ...]."""

    policy: Policy
    value: Array
    inputs: list[Array]  # each layer's, as the memory keeps them
    reconstruction_error: Array


class Agent(nn.Module):
    """Observations [steps * envs] -> their `Output`. `steps` count from the end of the memory's first window."""

    args: Args
    scales: tuple[float, ...]  # the greatest value of each image

    @nn.compact
    def __call__(self, obs: Observation, memory: Memory, steps: Array) -> Output:
        args = self.args
        dim, heads, window = args.trxl_dim, args.trxl_num_heads, args.trxl_memory_length
        images = list(zip(obs.images, self.scales, strict=True))
        encoded = [nn.relu(dense(dim)(image_features(image, scale))) for image, scale in images]
        x: Any = sum(encoded + [dense(dim)(vector) for vector in obs.vectors + obs.one_hots])

        # All steps read the same rows, so no window is copied. Each sees only those of its own window and episode.
        distance = steps[:, None] + window - 1 - jnp.arange(memory.length.shape[1])  # [steps, rows]
        position = memory.length[:, steps + window - 2]  # in the episode, by the row before: [envs, steps]
        visible = (distance >= 1) & (distance < window) & (distance <= position[..., None])

        absolute = sinusoids(-position.T.ravel(), dim) if args.trxl_positional_encoding == "absolute" else 0
        relative = sinusoids(distance, dim) if args.trxl_positional_encoding == "relative" else None
        learned: Any = 0
        if args.trxl_positional_encoding == "learned":  # It starts over after a window, and so has no longest episode.
            table = self.param("positions", nn.initializers.normal(1.0), (window, heads, dim // heads))
            slot = memory.length - window * lax.div(memory.length, window)  # jax2onnx cannot convert `%`.
            learned = jnp.einsum("erw,whd->ehrd", nn.one_hot(slot, window), table)

        inputs = []
        for rows in memory.inputs:
            inputs.append(nn.standardize(x + absolute))
            attended = Attention()(nn.LayerNorm()(x), rows + learned, visible, relative)
            x = Gate()(x, nn.relu(attended)) if args.trxl_gate else x + attended
            transformed = nn.relu(linear(dim, nn.LayerNorm()(x)))
            x = Gate()(x, transformed) if args.trxl_gate else x + transformed

        hidden = nn.relu(dense(dim)(x))
        allowed: Any = obs.allowed
        logits = dense(math.prod(allowed.shape[1:]), gain=0.1)(hidden).reshape(allowed.shape)
        # A forbidden choice gets probability 0 and no gradient. With -inf, the entropy would be NaN.
        policy = Policy(jnp.where(allowed, logits, -1e8))
        value = dense(1, gain=1.0)(hidden)[:, 0]
        errors = [reconstruction_error(hidden, image / scale) for image, scale in images if args.reconstruction_coef]
        return Output(policy, value, inputs, reconstruction_error=sum(errors, jnp.zeros_like(value)))


class Attention(nn.Module):
    """From `x` [steps * envs, dim] to a layer's `rows` in the memory, where they are `visible` [envs, steps, rows].

    The rows far outnumber the steps. So what would be done to each row to make its key is done to the query, in
    reverse, and what would make its value is done to the weighted sum. The result is the same.
    """

    @nn.compact
    def __call__(self, x: Array, rows: Array, visible: Array, relative: Array | None) -> Array:
        num_envs, heads, _, head_dim = rows.shape
        dim = heads * head_dim
        scale = self.param("scale", nn.initializers.ones, (heads, head_dim))  # of the rows' LayerNorm
        # The heads split the vector, and share these three projections.
        uniform = partial(jax.random.uniform, minval=-(head_dim**-0.5), maxval=head_dim**-0.5)  # as in `linear`
        to_query, to_key, to_value = (self.param(name, uniform, (head_dim,) * 2) for name in ("query", "key", "value"))
        query = x.reshape(-1, num_envs, heads, head_dim) @ to_query
        scores = jnp.einsum("sehd,ehrd->ehsr", query @ to_key.T * scale, rows)
        if relative is not None:  # the encoded distances, [steps, rows, dim]
            query = linear(dim, x).reshape(query.shape)
            scores += jnp.einsum("sehd,srhd->ehsr", query, relative.reshape(len(query), -1, heads, head_dim))
        # An episode's first step sees no row. Its softmax is then uniform over all, even later ones, and is zeroed.
        weights = nn.softmax(jnp.where(visible[:, None], scores / math.sqrt(dim), -1e30)) * visible[:, None]
        attended = jnp.einsum("ehsr,ehrd->sehd", weights, rows) * scale @ to_value
        return linear(dim, attended.reshape(x.shape))


class Gate(nn.Module):
    """GTrXL's gate, a GRU's, between the stream `x` and a sublayer's output `y`. At first it mostly passes `x` on."""

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        project = partial(nn.Dense, x.shape[-1], use_bias=False)
        bias = self.param("bias", nn.initializers.constant(2.0), x.shape[-1:])
        reset = nn.sigmoid(project()(y) + project()(x))
        share = nn.sigmoid(project()(y) + project()(x) - bias)
        return (1 - share) * x + share * nn.tanh(project()(y) + project()(reset * x))


def reconstruction_error(hidden: Array, images: Array) -> Array:
    """The cross-entropy [batch] between images from 0 to 1 and a decoder's, which draws patches of 8 x 8 pixels."""
    batch, height, width, channels = images.shape
    down, across = math.ceil(height / 8), math.ceil(width / 8)
    features = nn.relu(dense(down * across * 32)(hidden)).reshape(batch, down, across, 32)
    patches = dense(8 * 8 * channels, gain=1.0)(features).reshape(batch, down, across, 8, 8, channels)
    logits = patches.swapaxes(2, 3).reshape(batch, 8 * down, 8 * across, channels)[:, :height, :width]
    return optax.sigmoid_binary_cross_entropy(logits, images.clip(0, 1)).mean(axis=(1, 2, 3))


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


def linear(features: int, x: Array) -> Array:
    """A dense layer initialised like PyTorch's, as in the published runs. Flax's default has 3 times the variance."""
    limit = x.shape[-1] ** -0.5
    uniform = partial(jax.random.uniform, minval=-limit, maxval=limit)
    return nn.Dense(features, kernel_init=uniform, bias_init=uniform)(x)


def make_network(args: Args, envs: "Envs") -> Agent:
    return Agent(args, envs.image_scales)


def step_agent(agent: Agent, params: Any, obs: Observation, resetting: Array, memory: Memory) -> tuple[Output, Memory]:
    """The output for the step that follows this window, and the window moved on by that step."""
    output: Any = agent.apply(params, obs, memory, jnp.array([0]))
    # A step that only resets shows an episode's final observation. Its value, to bootstrap from, needs the old memory.
    # So the count restarts after it, which hides all older rows from the next episode.
    length = jnp.where(resetting, 0, memory.length[:, -1] + 1)
    return output, memory.without_oldest().extended(output.inputs, length[None])


# ---- One iteration: collect, then update ----


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    params: Any
    opt_state: optax.OptState
    key: Array


def make_optimiser(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    # `flatten` is for speed: a few operations on one vector take the place of many on small arrays.
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adamw(learning_rate, weight_decay=0.01)))


def collect(
    args: Args, agent: Agent, envs: "Envs", params: Any, start: tuple[EnvState, Memory], key: Array
) -> tuple[tuple[EnvState, Memory], tuple[Transition, Memory, Episodes]]:
    """Play `num_steps` steps in every environment. The memory that comes with the rollout has all of its rows."""

    def play(carry: tuple[EnvState, Memory], noise: Array) -> tuple[Any, Any]:
        now, memory = carry
        output, memory = step_agent(agent, params, now.obs, now.resetting, memory)
        action = output.policy.sample(noise)
        after, timestep, episodes = advance(envs, now, action)
        transition = Transition(
            obs=now.obs,
            action=action,
            log_prob=output.policy.log_prob(action),
            value=output.value,
            reward=timestep.reward,
            terminated=timestep.terminated,
            truncated=timestep.truncated,
            valid=~now.resetting,
        )
        return (after, memory), (transition, output.inputs, memory.length[:, -1], episodes)

    # One draw of random numbers for the whole rollout is far cheaper than one a step.
    noise = Policy.noise(key, (args.num_steps, args.num_envs, envs.num_actions))
    end, (rollout, inputs, length, episodes) = lax.scan(play, start, noise)
    _, first_window = start
    return end, (rollout, first_window.extended(inputs, length), episodes)


def update(
    args: Args, agent: Agent, state: TrainState, batch: tuple[Transition, Array, Memory], remaining: Array, key: Array
) -> tuple[TrainState, Metrics]:
    """Run `update_epochs` epochs of gradient steps. `remaining` is the share of training left, from 1 towards 0."""
    budget = args.total_timesteps // args.batch_size * args.batch_size
    annealed = jnp.minimum((1 - remaining) * (budget / args.anneal_steps), 1)
    learning_rate = args.init_lr + annealed * (args.final_lr - args.init_lr)
    ent_coef = args.init_ent_coef + annealed * (args.final_ent_coef - args.init_ent_coef)
    rollout, advantages, memory = batch

    def loss(params: Any, steps: Array) -> tuple[Array, Metrics]:
        old, advantage = jax.tree.map(lambda x: lax.collapse(x[steps], 0, 2), (rollout, advantages))
        output: Any = agent.apply(params, old.obs, memory, steps)
        target = old.value + advantage
        if args.norm_adv:
            advantage = standardise(advantage, old.valid)
        return ppo_loss(args, output, old, advantage, target, ent_coef)

    def descend(state: TrainState, steps: Array) -> tuple[TrainState, Metrics]:
        grads, metrics = jax.grad(loss, has_aux=True)(state.params, steps)
        change, opt_state = make_optimiser(args, learning_rate).update(grads, state.opt_state, state.params)
        return state._replace(params=optax.apply_updates(state.params, change), opt_state=opt_state), metrics

    def epoch(state: TrainState, key: Array) -> tuple[TrainState, Metrics]:
        minibatches = permutation(key, args.num_steps).reshape(args.num_minibatches, -1)
        return lax.scan(descend, state, minibatches)

    keys = jax.random.split(key, args.update_epochs)
    if args.target_kl is None:
        state, history = lax.scan(epoch, state, keys)
    else:
        state, history = scan_until(lambda logged: logged["losses/approx_kl"][-1] > args.target_kl, epoch, state, keys)
    means = {tag: values.mean(axis=1).mean() for tag, values in history.items()}
    return state, means | {"charts/learning_rate": learning_rate, "charts/entropy_coefficient": ent_coef}


def iterate(
    args: Args, agent: Agent, envs: "Envs", state: TrainState, start: tuple[EnvState, Memory], remaining: Array
) -> tuple[TrainState, tuple[EnvState, Memory], Episodes, Metrics]:
    """Play a rollout, estimate its advantages, and learn from it."""
    key, collect_key, update_key = jax.random.split(state.key, 3)
    (now, window), (rollout, memory, episodes) = collect(args, agent, envs, state.params, start, collect_key)
    # The row after an episode's last step holds its final observation, so its value is the one to bootstrap from.
    last, _ = step_agent(agent, state.params, now.obs, now.resetting, window)
    next_value = jnp.vstack([rollout.value[1:], last.value])
    advantage = gae(rollout, next_value, args.gamma, args.gae_lambda)
    state, metrics = update(args, agent, state._replace(key=key), (rollout, advantage, memory), remaining, update_key)
    metrics["losses/values"] = masked_mean(rollout.value, rollout.valid)
    metrics["losses/explained_variance"] = explained_variance(rollout.value, rollout.value + advantage, rollout.valid)
    return state, (now, window), episodes, metrics


# ---- Environment ----


class Envs(MaskedEnvs):
    """One copy of the environment per seed, with observations sorted by kind, and actions [envs, parts] from 0."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        super().__init__(args, seeds, any_task=True)
        fix = "use ppo_general.py --lstm-size 64"
        require(not len(self.layout.low), f"{args.env_id} has {self.action_space} actions, not discrete ones: {fix}")
        self.num_actions = len(self.choices) * max(self.choices)
        self.image_scales = picture_scales(self.layout.seen_space, tables=False)
        require(self.image_scales or not args.reconstruction_coef, "--reconstruction-coef needs a task with images")
        self.first_obs = self.observe(self.first_obs)

    def observe(self, obs: Any) -> Observation:
        images, vectors, one_hots = sort_out_parts(*self.without_mask(obs))
        return Observation(images, vectors, one_hots, allowed=self.allowed(obs))

    def step(self, handle: Any, action: Array) -> tuple[Any, Timestep]:
        handle, timestep = super().step(handle, self.from_parts(action))
        return handle, timestep._replace(obs=self.observe(timestep.obs))


# ---- Training and acting ----


def initialise(args: Args, agent: Agent, envs: Envs) -> tuple[TrainState, tuple[EnvState, Memory]]:
    key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
    memory = Memory.initial(args, args.num_envs)
    params = agent.init(init_key, envs.first_obs, memory, jnp.array([0]))
    opt_state = make_optimiser(args, args.init_lr).init(params)
    return TrainState(params=params, opt_state=opt_state, key=key), (first_env_state(envs), memory)


def train(args: Args) -> TrainState:
    """Train, resuming from the checkpoint in the run folder if there is one, and return the final state."""
    with TrainingRun(args, Envs, act, partial(Memory.initial, args)) as run:
        envs = Envs(args, run.env_seeds(args.num_envs))
        agent = make_network(args, envs)
        state, env_state = run.once(initialise, args, agent, envs)
        state = run.start(state, envs)
        env_state = run.resume_envs(env_state)
        compiled_iterate = run.jit(iterate, args, agent, envs, convolutions=bool(envs.image_scales))
        for remaining in run.iterations(args.batch_size):
            state, env_state, episodes, metrics = compiled_iterate(state, env_state, remaining)
            run.record(state, episodes, metrics, env_state)
    return state


def act(
    args: Args, envs: Envs, state: TrainState, obs: Observation, key: Array, memory: Memory, resetting: Array
) -> tuple[Array, Memory]:
    """The agent's actions in an evaluation, which are sampled as in training, and its next memory."""
    output, memory = step_agent(make_network(args, envs), state.params, obs, resetting, memory)
    noise = Policy.noise(key, (len(resetting), envs.num_actions))
    return output.policy.sample(jnp.zeros_like(noise) if args.eval_greedy else noise), memory


if __name__ == "__main__":
    main(Args, train)
