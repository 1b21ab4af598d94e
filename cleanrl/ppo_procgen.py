"""Proximal Policy Optimization (PPO) on Procgen, whose games make up a new level for each episode.

Play a batch of steps, and estimate by how much each action beat the critic's expectation: its advantage. Then make
advantageous actions likelier, over a few epochs of minibatches. The loss stops rewarding a change once an action's
probability has moved by `clip_coef`, which keeps the policy near the one that gathered the data.

To read the algorithm, start at `iterate_ppo`, which calls `collect`, `gae` and `update_ppo`. The loss is `part_loss`.

Papers: Schulman et al. 2017, https://arxiv.org/abs/1707.06347, and Cobbe et al. 2020, https://arxiv.org/abs/1912.01588

    python cleanrl/ppo_procgen.py --env-id starpilot --num-levels 200

It differs from ppo_atari_envpool_xla_jax.py in its defaults, its games, the IMPALA network and scaled rewards, and in
adding up each gradient from parts. With `num_levels`, evaluations also play levels that training never sees.
"""

import dataclasses
import json
import math
import os
import re
import shlex
import signal
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from fractions import Fraction
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import flax.linen as nn
import imageio.v2 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax import serialization
from jax import Array, lax
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

try:
    import envpool
except ImportError as error:
    if isinstance(error, ModuleNotFoundError):
        raise
    sys.exit(f"error: EnvPool cannot load: {error}\nOn Debian or Ubuntu: sudo apt-get install libegl1 libopengl0")

JsonObject = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(1, "JSON", lambda words: json.loads(words[0]), bool, lambda d: [str(d)]),
]


@dataclasses.dataclass(frozen=True)
class Args:
    """Train a PPO agent on a Procgen game."""

    env_id: str = "starpilot"  # one of the 16 games
    distribution_mode: Literal["easy", "hard", "extreme", "memory"] = "easy"  # all have easy and hard
    num_levels: int = 0  # how many levels to train on, with the rest held out; 0 for all
    start_level: int = 0  # the first of them
    env_kwargs: JsonObject = dataclasses.field(default_factory=dict, hash=False)  # EnvPool's options for the game
    seed: int = 1  # decides the weights, the actions and the environments' seeds
    total_timesteps: int = 25_000_000  # the budget, summed over all environments
    num_envs: int = 64  # environments played side by side
    num_steps: int = 256  # steps in each environment per iteration
    num_minibatches: int = 8  # gradient steps per epoch
    update_epochs: int = 3  # passes over each rollout
    learning_rate: float = 5e-4  # Adam's step size at the start
    anneal_lr: bool = False  # lower the learning rate linearly to zero
    gamma: float = 0.999  # the discount
    gae_lambda: float = 0.95  # advantages from one-step errors (0) up to whole returns (1)
    norm_adv: bool = True  # standardise the advantages within each minibatch
    clip_coef: float = 0.2  # how far the probability ratio may profitably move from 1
    anneal_clip_coef: bool = False  # lower the clip range linearly to zero
    clip_vloss: bool = True  # clip the change of the value by the same range
    ent_coef: float = 0.01  # the weight of the entropy bonus
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.5  # longer gradients are scaled down to this norm
    target_kl: float | None = None  # skip an iteration's remaining epochs once approx_kl exceeds this
    norm_reward: bool = True  # divide rewards by the running standard deviation of the discounted return

    exp_name: str = Path(__file__).stem  # names the experiment in folders and figures
    run_dir: str | None = None  # the run's folder, resumed if it exists; else $CLEANRL_RUN_DIR, or a new one in runs/
    save_model: bool = True  # write checkpoints, to resume and replay from
    checkpoint_interval: float = 60.0  # seconds between checkpoints
    eval_episodes: int = 10  # test episodes per evaluation; 0 for none
    eval_frequency: int = 1_000_000  # steps between evaluations; 0 for the final one alone
    eval_max_steps: int = 27_000  # a test episode is cut off after this many steps
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, and do not train
    capture_video: bool = False  # film one episode of each evaluation
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the Weights & Biases project
    wandb_entity: str | None = None  # the Weights & Biases team
    cuda: bool = True  # use a GPU if JAX finds one
    deterministic: bool = True  # use reproducible GPU kernels; also spelt --torch-deterministic

    def __post_init__(self) -> None:
        check_run_args(self)
        check_procgen_args(self)
        check_range(self, 0, 1, "gamma", "gae_lambda")
        check_range(self, 1, math.inf, "num_envs", "num_steps", "num_minibatches", "update_epochs")
        check_range(self, 0, math.inf, "learning_rate", "clip_coef", "vf_coef", "max_grad_norm", "target_kl")
        batch = f"the batch of {self.batch_size} (--num-envs x --num-steps)"
        require(self.total_timesteps >= self.batch_size, f"--total-timesteps must be at least {batch}")
        require(self.batch_size % self.num_minibatches == 0, f"--num-minibatches must divide {batch}")
        require(self.batch_size > self.num_minibatches or not self.norm_adv, "--norm-adv needs 2 samples a minibatch")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


LEVELS = 2**31 - 1  # Each game's are numbered from 0.


def check_procgen_args(args: Args) -> None:
    check_range(args, 1, 4_000_000_000, "total_timesteps")  # The moments count steps in 32 bits.
    check_range(args, 0, LEVELS - 1, "start_level")
    check_range(args, 0, LEVELS - args.start_level, "num_levels")
    require(args.num_levels or not args.start_level, "--start-level needs --num-levels")
    for name in ("num_levels", "start_level", "distribution_mode"):
        require(name not in args.env_kwargs, f"use --{name.replace('_', '-')}, not --env-kwargs")
    # EnvPool would not end episodes sooner. It would report a death after that step as a time limit.
    require("max_episode_steps" not in args.env_kwargs, "Procgen's time limits are fixed: drop max_episode_steps")


# ---- Environments ----
# They reset on the step after an episode ends. So an episode's last step returns its true final observation, and the
# next step ignores its action, pays 0 and is no transition.


class Timestep(NamedTuple):
    """What the environments answer to one action each. Every field is [envs, ...]."""

    obs: Array
    reward: Array  # what the learner is paid
    terminated: Array  # the task ended: nothing more can be earned
    truncated: Array  # a time limit struck, though the task would go on
    raw_reward: Array  # what the logs add up
    episode_over: Array  # where the logs end an episode


class Envs:
    """One game per seed, with a `step` that can be jitted. An observation is 64 x 64 x 3 colours, as uint8."""

    backend = "envpool"

    def __init__(self, args: Args, seeds: list[int]) -> None:
        specs = envpool.registration.registry.specs
        games = sorted(name.removesuffix("Easy-v0").lower() for name in specs if is_procgen(name) and "Easy" in name)
        require(args.env_id in games, f"{args.env_id} is none of Procgen's games: {', '.join(games)}")
        env_id = f"{args.env_id.capitalize()}{args.distribution_mode.capitalize()}-v0"
        require(env_id in specs, f"{args.env_id} has no {args.distribution_mode} mode")
        kwargs = {"channel_first": False, "num_levels": args.num_levels, "start_level": args.start_level}
        film = {"render_mode": "rgb_array", "render_width": 256, "render_height": 256} if args.capture_video else {}
        try:
            self.pool, self.first_obs, self.handle, self.raw_step = open_envpool(
                env_id, seeds, args.env_kwargs | kwargs | film
            )
        except ImportError as error:
            cure = "On Debian or Ubuntu: sudo apt-get install libqt5gui5"
            raise UserError(f"Procgen cannot load: {error.__cause__ or error}\n{cure}") from error
        self.num_actions = int(self.pool.single_action_space.n)

    def step(self, handle: Any, action: Array) -> tuple[Any, Timestep]:
        handle, (obs, reward, terminated, truncated, _) = self.raw_step(handle, action)
        return handle, Timestep(obs, reward, terminated, truncated, reward, terminated | truncated)

    def render(self) -> np.ndarray:
        return self.pool.render([0])[0]


def is_procgen(env_id: str) -> bool:
    return envpool.registration.registry.specs[env_id][0] == "envpool.procgen"


def open_envpool(env_id: str, seeds: list[int], kwargs: dict[str, Any]) -> tuple[Any, Any, Any, Callable]:
    """EnvPool's C++ environments, their first observations, and a handle and step that run inside XLA."""
    require(env_id in envpool.list_all_envs(), f"EnvPool has no {env_id}: envpool.list_all_envs() gives its ids")
    require(sys.platform == "linux", "EnvPool's XLA interface exists on Linux alone")
    warnings.filterwarnings("ignore", ".*precision lowered by casting")  # about the bounds of EnvPool's spaces
    try:
        pool = envpool.make(env_id, "gymnasium", num_envs=len(seeds), seed=seeds, **kwargs)
    except TypeError as error:
        raise UserError(f"EnvPool cannot make {env_id} with {kwargs}: {str(error).splitlines()[0]}") from error
    require(pool.config["max_num_players"] == 1, f"{env_id} has several players, and this script trains one")
    with jax.enable_x64(True):  # Some tasks write 64-bit numbers, which would overrun 32-bit buffers.
        handle, _, _, xla_step = pool.xla()

    def step(handle: Array, action: Array) -> tuple[Array, Any]:
        with jax.enable_x64(True):
            result = xla_step(handle, action.astype(pool.spec.action_array_spec["action"].dtype))
            return jax.tree.map(lambda x: x.astype(x.dtype.name.replace("64", "32")), result)

    return pool, pool.reset()[0], handle, step


# ---- Reward scaling ----


class Moments(NamedTuple):
    """A running mean and variance. Each is kept as a sum of two numbers, [2, ...], for `add_exactly`."""

    seen: Array  # how many rows
    mean: Array
    var: Array

    @staticmethod
    def initial(shape: tuple[int, ...]) -> "Moments":
        return Moments(jnp.zeros((), jnp.uint32), jnp.zeros((2, *shape)), jnp.zeros((2, *shape)).at[0].set(1))

    def merge(self, batch: Array, mask: Array) -> "Moments":
        """With the rows of `batch` where `mask` is true (Chan et al. 1979). The initial values weigh 1e-4 of a row."""
        rows = mask.sum(dtype=jnp.uint32)
        share, weights = rows / (self.seen + rows + 1e-4), mask / jnp.maximum(rows, 1)
        shift = jnp.sum(weights * (batch - self.mean[0]).T, axis=-1)
        spread = jnp.sum(weights * (batch - self.mean[0] - shift).T ** 2, axis=-1)
        growth = spread - self.var[0] + (1 - share) * shift**2
        return Moments(self.seen + rows, add_exactly(self.mean, share * shift), add_exactly(self.var, share * growth))


def add_exactly(total: Array, change: Array) -> Array:
    """Kahan's sum, as [total, what rounding lost]. After a million steps, plain float32 would drop most changes."""
    change += total[1]
    rounded = total[0] + change
    return jnp.stack([rounded, change - (rounded - total[0])])


class Scaled(NamedTuple):
    """The handle of `ScaledEnvs`."""

    inner: Any
    moments: Moments  # of `discounted`, over all environments
    discounted: Array  # [envs], the discounted sum of the episode's rewards so far
    resetting: Array  # [envs]


class ScaledEnvs(Envs):
    """What the learner sees. Each step first updates the moments, then scales the reward by them."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        super().__init__(args, seeds)
        self.args = args

    def begin(self, moments: Moments) -> "EnvState":
        zeros = jnp.zeros(len(self.first_obs))
        handle = Scaled(self.handle, moments, zeros, zeros.astype(bool))
        return EnvState(handle, self.first_obs, zeros.astype(bool), zeros, zeros.astype(int))

    def step(self, handle: Scaled, action: Array) -> tuple[Scaled, Timestep]:
        inner, raw = super().step(handle.inner, action)
        discounted = jnp.where(handle.resetting, 0.0, self.args.gamma * handle.discounted + raw.reward)
        moments = handle.moments.merge(discounted, ~handle.resetting)
        reward = jnp.clip(raw.reward / jnp.sqrt(moments.var[0] + 1e-8), -10, 10)
        scaled = raw._replace(reward=reward) if self.args.norm_reward else raw
        return Scaled(inner, moments, discounted, raw.episode_over), scaled


# ---- Networks ----


class Policy(NamedTuple):
    """A categorical distribution over the actions, for each of a batch of observations."""

    logits: Array  # [batch, actions]

    def log_prob(self, action: Array) -> Array:
        chosen = nn.one_hot(action, self.logits.shape[-1], dtype=bool)
        return jnp.sum(nn.log_softmax(self.logits), axis=-1, where=chosen)

    def entropy(self) -> Array:
        return -jnp.sum(nn.softmax(self.logits) * nn.log_softmax(self.logits), axis=-1)

    def sample(self, noise: Array) -> Array:
        return jnp.argmax(self.logits + noise, axis=-1)

    @staticmethod
    def noise(key: Array, shape: tuple[int, ...]) -> Array:
        """The largest of the logits plus Gumbel noise is a draw from the distribution."""
        return jax.random.gumbel(key, shape)


class Agent(nn.Module):
    """Pictures [batch, 64, 64, 3] -> the policy and the values [batch]."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> tuple[Policy, Array]:
        hidden = Impala(uniform_layer)(obs)
        return Policy(dense(self.num_actions, gain=0.01)(hidden)), dense(1, gain=1.0)(hidden)[:, 0]


def dense(features: int, gain: float = math.sqrt(2)) -> nn.Dense:
    return nn.Dense(features, kernel_init=nn.initializers.orthogonal(gain))


def uniform_layer(key: Array, shape: tuple[int, ...], role: str) -> tuple[Array, Array]:
    """The first kernel and bias of a layer in any role. They are PyTorch's, as in the published runs."""
    limit = math.prod(shape[:-1]) ** -0.5
    uniform, (kernel_key, bias_key) = partial(jax.random.uniform, minval=-limit, maxval=limit), jax.random.split(key)
    return uniform(kernel_key, shape), uniform(bias_key, shape[-1:])


class Impala(nn.Module):
    """The IMPALA CNN (Espeholt et al. 2018). Pictures [batch, 64, 64, 3] -> features [batch, 256]."""

    initial: Callable  # (key, the kernel's shape, role) -> a layer's kernel and bias

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        layers, inputs = [], obs.shape[-1]
        for stage, width in enumerate([16, 32, 32]):
            layers.append([self.param(f"entry_{stage}", self.initial, (3, 3, inputs, width), "entry")])
            layers[-1] += [
                self.param(f"block_{stage}_{i}", self.initial, (3, 3, width, width), "block") for i in range(4)
            ]
            inputs = width

        def stages(pictures: Array) -> Array:
            x = pictures / 255
            for entry, *residual in layers:
                x = max_pool(conv3x3(x, *entry))
                for first, second in (residual[:2], residual[2:]):
                    x += conv3x3(nn.relu(conv3x3(nn.relu(x), *first)), *second)
            return nn.relu(x.reshape(len(x), -1))

        x = in_halves(stages, obs)
        kernel, bias = self.param("dense", self.initial, (x.shape[-1], 256), "dense")
        return nn.relu(x @ kernel + bias)


def max_pool(x: Array) -> Array:
    """Over 3 x 3, with stride 2 and 1 of padding on both sides. On a CPU, `nn.max_pool` has a slow gradient."""
    for axis in (2, 1):
        pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        middle, after = (lax.index_in_dim(pairs, i, axis + 1, keepdims=False) for i in range(2))
        before = lax.pad(after, -jnp.inf, [(1, -1, 0) if i == axis else (0, 0, 0) for i in range(4)])
        x = jnp.where(before >= middle, before, middle)
        x = jnp.where(x >= after, x, after)
    return x


def conv3x3(x: Array, kernel: Array, bias: Array) -> Array:
    """With 1 of padding on both sides. On a CPU, the plain gradient is over 10 times slower in a compiled loop."""
    return (cpu_conv3x3(x, kernel) if jax.default_backend() == "cpu" else convolve(x, kernel, 1, "SAME")) + bias


def convolve(x: Array, kernel: Array, stride: int, padding: Any = "VALID", dilation: int = 1) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, (dilation, dilation), layout)


@jax.custom_vjp
def cpu_conv3x3(x: Array, kernel: Array) -> Array:
    """Both its gradients are convolutions in the one layout that XLA runs fast on a CPU."""
    return convolve(x, kernel, 1, "SAME")


def conv3x3_gradients(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    keep = lax.optimization_barrier  # or XLA would fold the transposes back into a slow layout
    # For the kernel, the batch takes the place of the channels.
    images, filters = keep((x.swapaxes(0, 3), dy.transpose(1, 2, 0, 3)))
    dkernel = keep(convolve(images, filters, 1, [(1, 1), (1, 1)])).transpose(1, 2, 0, 3)
    return convolve(dy, keep(kernel[::-1, ::-1].swapaxes(2, 3)), 1, "SAME"), dkernel


cpu_conv3x3.defvjp(lambda x, kernel: (convolve(x, kernel, 1, "SAME"), (x, kernel)), conv3x3_gradients)


def in_halves(f: Callable[[Array], Array], batch: Array) -> Array:
    """`f(batch)` for an `f` that treats each sample alone. A CPU's cores share two halves better than one whole."""
    parts = 2 if jax.default_backend() == "cpu" and len(batch) >= 32 else 1
    return jnp.concatenate([f(part) for part in jnp.array_split(batch, parts)])


def jit_convolutions(f: Callable, **kwargs: Any) -> Callable:
    """`jax.jit`, leaving a CPU's convolutions to Eigen. XLA's other library, YNNPACK, is slower at these sizes."""
    uses = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    options = {"xla_cpu_experimental_ynn_fusion_type": uses} if jax.default_backend() == "cpu" else {}
    return jax.jit(f, compiler_options=options, **kwargs)


# ---- State ----

Metrics = dict[str, Array]  # TensorBoard tag -> number


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    params: Any
    opt_state: optax.OptState
    key: Array
    moments: Moments  # for scaling rewards


class EnvState(NamedTuple):
    """Where play stands between two steps. The arrays are [envs, ...]."""

    handle: Any  # handed from step to step, so that XLA keeps them in order
    obs: Array
    resetting: Array  # the last step ended an episode, so the next one only resets
    episode_return: Array
    episode_length: Array


class Transition(NamedTuple):
    """One step of experience. Fields are [steps, envs, ...] in a rollout and [samples, ...] in a minibatch."""

    obs: Array
    action: Array
    log_prob: Array  # of the action, under the policy that took it
    value: Array  # of `obs`, by the critic of that time
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array  # false for a step that only reset its environment


class Sample(NamedTuple):
    """What the loss needs of a step. Fields are [samples, ...]."""

    old: Transition
    advantage: Array  # standardised already, if at all
    target: Array  # for the value


class Episodes(NamedTuple):
    """The running totals after each step of a rollout, [steps, envs]. Where `over` is true they are an episode's."""

    over: Array
    returns: Array
    lengths: Array


# ---- Mathematics ----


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

    return lax.scan(accumulate, jnp.zeros_like(td_error[0]), (td_error, decay), reverse=True)[1]


def part_loss(
    args: Args, policy: Policy, value: Array, sample: Sample, clip_coef: Array | float
) -> tuple[Array, Metrics]:
    """PPO's loss of the current `policy` and `value` [samples] on a part of a minibatch, and what to log."""
    old, advantage, target = sample
    mean = partial(masked_mean, mask=old.valid)

    log_ratio = policy.log_prob(old.action) - old.log_prob
    ratio = jnp.exp(log_ratio)
    policy_loss = -mean(jnp.minimum(advantage * ratio, advantage * jnp.clip(ratio, 1 - clip_coef, 1 + clip_coef)))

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
    return centred / (jnp.sqrt(jnp.sum(centred**2, where=mask) / jnp.maximum(mask.sum() - 1, 1)) + 1e-8)


def explained_variance(value: Array, target: Array, mask: Array) -> Array:
    """1 for a perfect critic, 0 for a constant one, and NaN if the targets are all alike."""
    variance = jnp.var(target, where=mask)
    return jnp.where(variance > 0, 1 - jnp.var(target - value, where=mask) / variance, jnp.nan)


def gradient_in_parts(loss: Callable, params: Any, valid: Array, parts: int = 1) -> tuple[Any, Metrics]:
    """The gradient and metrics of `loss(params, rows, valid)`, a mean over the valid rows, added up part by part.

    Only one part's activations exist at a time. On a CPU a part has at most 32 rows, to stay in the cache.
    """
    parts = max(parts, math.ceil(len(valid) / 32)) if jax.default_backend() == "cpu" else parts
    rows = jnp.arange(parts * math.ceil(len(valid) / parts)).reshape(parts, -1)
    masks = valid.at[rows].get(mode="fill", fill_value=False)  # Rows past the end only fill up the parts.
    gradient = jax.jit(jax.grad(loss, has_aux=True))

    def add(total: Any, part: tuple[Array, Array]) -> tuple[Any, None]:
        return optax.tree.add_scale(total, part[1].sum() / jnp.maximum(valid.sum(), 1), gradient(params, *part)), None

    zeros = optax.tree.zeros_like(jax.eval_shape(gradient, params, rows[0], masks[0]))
    return lax.scan(add, zeros, (rows % len(valid), masks))[0]


def minibatch_gradient(
    args: Args, agent: Agent, params: Any, samples: Sample, rows: Array, clip_coef: Array | float
) -> tuple[Any, Metrics]:
    def loss(params: Any, part: Array, valid: Array) -> tuple[Array, Metrics]:
        sample = jax.tree.map(lambda x: x[rows[part]], samples)
        sample = sample._replace(old=sample.old._replace(valid=valid))
        policy, value = agent.apply(params, sample.old.obs)
        return part_loss(args, policy, value, sample, clip_coef)

    return gradient_in_parts(loss, params, samples.old.valid[rows])


# ---- One iteration: collect, then update ----


def collect(
    args: Args, agent: Agent, envs: Envs, params: Any, start: EnvState, key: Array
) -> tuple[EnvState, tuple[Transition, Episodes]]:
    """Play `num_steps` steps in every environment."""

    def play(now: EnvState, noise: Array) -> tuple[EnvState, tuple[Transition, Episodes]]:
        policy, value = agent.apply(params, now.obs)
        action = policy.sample(noise)
        handle, (obs, reward, terminated, truncated, raw_reward, over) = envs.step(now.handle, action)
        valid = ~now.resetting
        step = Transition(now.obs, action, policy.log_prob(action), value, reward, terminated, truncated, valid)
        totals = Episodes(over, now.episode_return + raw_reward, now.episode_length + valid)
        after = EnvState(handle, obs, terminated | truncated, totals.returns * ~over, totals.lengths * ~over)
        return after, (step, totals)

    # One draw of random numbers for the whole rollout is far cheaper than one a step.
    return lax.scan(play, start, Policy.noise(key, (args.num_steps, args.num_envs, envs.num_actions)))


def update_ppo(
    args: Args, agent: Agent, state: TrainState, rollout: Transition, advantage: Array, remaining: Array, key: Array
) -> tuple[TrainState, Metrics]:
    """Descend the loss for `update_epochs` epochs. `remaining` is the share of training left, from 1 towards 0."""
    learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    clip_coef = args.clip_coef * (remaining if args.anneal_clip_coef else 1.0)
    samples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), Sample(rollout, advantage, rollout.value + advantage))

    @jax.jit
    def descend(state: TrainState, rows: Array) -> tuple[TrainState, Metrics]:
        scaled = standardise(samples.advantage[rows], samples.old.valid[rows])
        scaled = samples.advantage.at[rows].set(scaled, unique_indices=True)
        minibatch = samples._replace(advantage=scaled) if args.norm_adv else samples
        grads, metrics = minibatch_gradient(args, agent, state.params, minibatch, rows, clip_coef)
        change, opt_state = optimiser(args, learning_rate).update(grads, state.opt_state)
        return state._replace(params=optax.apply_updates(state.params, change), opt_state=opt_state), metrics

    def epoch(carry: tuple[TrainState, Array], key: Array) -> tuple[tuple[TrainState, Array], tuple[Metrics, Array]]:
        state, stopped = carry
        minibatches = jax.random.permutation(key, args.batch_size).reshape(args.num_minibatches, -1)
        run = partial(lax.scan, descend, state, minibatches)
        state, metrics = lax.cond(stopped, lambda: (state, optax.tree.zeros_like(jax.eval_shape(run)[1])), run)
        too_far = args.target_kl is not None and metrics["losses/approx_kl"][-1] > args.target_kl
        return (state, stopped | too_far), (metrics, ~stopped)

    (state, _), epochs = lax.scan(epoch, (state, jnp.array(False)), jax.random.split(key, args.update_epochs))
    metrics, ran = epochs
    means = {tag: masked_mean(per_minibatch.mean(axis=1), ran) for tag, per_minibatch in metrics.items()}
    return state, means | {"charts/learning_rate": jnp.asarray(learning_rate)}


def optimiser(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    # Flattened, it makes a few operations on one vector in place of many on small arrays.
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate, eps=1e-5)))


def iterate_ppo(
    args: Args, agent: Agent, envs: Envs, state: TrainState, env_state: EnvState, remaining: Array
) -> tuple[TrainState, EnvState, Episodes, Metrics]:
    key, collect_key, update_key = jax.random.split(state.key, 3)
    env_state, (rollout, episodes) = collect(args, agent, envs, state.params, env_state, collect_key)
    # The row after an episode's last step holds its final observation, so its value is the one to bootstrap from.
    next_value = jnp.vstack([rollout.value[1:], agent.apply(state.params, env_state.obs)[1]])
    advantage = gae(rollout, next_value, args.gamma, args.gae_lambda)
    state = state._replace(key=key, moments=env_state.handle.moments)
    state, metrics = update_ppo(args, agent, state, rollout, advantage, remaining, update_key)
    metrics["losses/values"] = masked_mean(rollout.value, rollout.valid)
    metrics["losses/explained_variance"] = explained_variance(rollout.value, rollout.value + advantage, rollout.valid)
    return state, env_state, episodes, metrics


# ---- Training and evaluation ----


def first_state(args: Args, agent: Agent, obs: Array) -> TrainState:
    key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
    params = agent.init(init_key, obs[:1])
    return TrainState(params, optimiser(args, args.learning_rate).init(params), key, Moments.initial(()))


def run_once(f: Callable[[], Any]) -> Any:
    """`f()`, compiled in one piece but without optimisation, which would take longer than it saves."""
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})()


def train(args: Args) -> TrainState:
    """Train, or carry on from the checkpoint in the run folder, and return the final state."""
    with ProcgenRun(args) as run:
        envs = ScaledEnvs(args, env_seeds(args.seed, "train", run.step, args.num_envs))
        agent = Agent(envs.num_actions)
        state = run.start(run_once(partial(first_state, args, agent, envs.first_obs)), envs)
        env_state = envs.begin(state.moments)
        compiled_iterate = jit_convolutions(partial(iterate_ppo, args, agent, envs))
        for remaining in run.iterations(args.batch_size):
            state, env_state, episodes, metrics = compiled_iterate(state, env_state, remaining)
            run.record(state, episodes, metrics)
    return state


def act(args: Args, envs: Envs, state: TrainState, obs: Array, key: Array) -> Array:
    """The agent's actions in an evaluation, which are sampled as in training."""
    policy, _ = Agent(envs.num_actions).apply(state.params, obs)
    return policy.sample(Policy.noise(key, (len(obs), envs.num_actions)))


def evaluate(
    args: Args, state: TrainState, step: int = 0, video: Path | None = None, each_step: Callable = lambda: None
) -> list[float]:
    """The raw returns of `eval_episodes` episodes, played on seeds that belong to this training `step`."""
    # One episode from each copy, because the first episodes to end would be the short ones.
    seeds = env_seeds(args.seed, "eval", step, args.eval_episodes)
    envs = Envs(args, seeds)

    @jax.jit
    def play(state: TrainState, handle: Any, obs: Array, t: int) -> tuple[Any, Timestep]:
        return envs.step(handle, act(args, envs, state, obs, jax.random.fold_in(jax.random.key(seeds[0]), t)))

    handle, obs, returns, playing = envs.handle, envs.first_obs, np.zeros(len(seeds)), np.ones(len(seeds), bool)
    with closing(envs.pool), imageio.get_writer(video, fps=30, macro_block_size=2) if video else nullcontext() as film:
        for t in range(args.eval_max_steps):
            each_step()
            if film is not None and playing[0]:
                film.append_data(envs.render())
            handle, (obs, *_, raw_reward, over) = play(state, handle, obs, t)
            returns += np.where(playing, raw_reward, 0.0)
            playing &= ~np.asarray(over)
            if not playing.any():
                break
    return returns.tolist()


def held_out(args: Args) -> Args:
    """The same flags with all the levels that come after those of training."""
    start = args.start_level + args.num_levels
    return dataclasses.replace(args, start_level=start, num_levels=LEVELS - start)


def env_seeds(seed: int, purpose: Literal["train", "eval"], step: int, count: int) -> list[int]:
    """Unrelated 31-bit seeds. With `seed + i`, neighbouring runs would share most of their environments."""
    return (np.random.SeedSequence(seed, spawn_key=(purpose == "eval", step)).generate_state(count) >> 1).tolist()


# ---- Bookkeeping: flags, logs and checkpoints. It is the same in every script, and you may stop reading here. ----


class UserError(Exception):
    """A problem whose message is all that the user needs."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def check_range(args: Args, low: float, high: float, *names: str) -> None:
    for name in names:
        value, flag = getattr(args, name), name.replace("_", "-")
        require(value is None or low <= value <= high, f"--{flag} must be from {low} to {high}, not {value}")


def check_run_args(args: Args) -> None:
    check_range(args, 0, 2**32 - 1, "seed")
    check_range(args, 0, math.inf, "checkpoint_interval", "eval_episodes", "eval_frequency")
    check_range(args, 1, math.inf, "eval_max_steps")
    require(isinstance(args.env_kwargs, dict), "--env-kwargs takes a JSON object, in braces")
    require(args.eval_episodes or not (args.capture_video or args.eval_only), "--eval-episodes 0 leaves none to show")


def parse_args(argv: list[str]) -> Args:
    """tyro's parser, taught CleanRL's spellings: `--cuda False`, `1e6` and `--torch-deterministic`."""
    words = [""]
    for word in (part for arg in argv for part in (arg.split("=", 1) if arg.startswith("--") else [arg])):
        kind = Args.__annotations__.get(words[-1][2:].replace("-", "_")) if words[-1].startswith("--") else None
        if kind is bool and word.lower() in ("true", "false"):
            words[-1] = ("--" if word.lower() == "true" else "--no-") + words[-1][2:]
        elif kind is int and re.fullmatch(r"\d+\.?\d*[eE]\+?\d\d?", word) and Fraction(word).denominator == 1:
            words.append(str(Fraction(word)))
        else:
            words.append(re.sub(r"^(--(no[-_])?)torch[-_]", r"\1", word))
    args = tyro.cli(Args, args=words[1:])
    if args.eval_only:  # The run's own training flags need not be typed again.
        args = tyro.cli(Args, args=words[1:], default=Args(**Run(args).saved_flags()))
    return args


class Run(ExitStack):
    """A run's folder, logs, evaluations and checkpoints. Nothing is written before `start`."""

    FORMAT = 1
    SOURCE = Path(__file__).read_bytes()  # read on import, in case the file is edited while it runs
    MAY_CHANGE = re.compile(  # the flags that do not shape training
        "exp_name|run_dir|save_model|checkpoint_interval|eval_.*|capture_video|track|wandb_.*|cuda|deterministic"
    )

    def __init__(self, args: Args) -> None:
        super().__init__()
        if args.deterministic:
            os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true"
        if args.capture_video:
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame looks for a display
            warnings.filterwarnings("ignore", r"os.fork\(\) was called")  # The child at once becomes ffmpeg.
        if not args.cuda:
            jax.config.update("jax_platforms", "cpu")
            require(jax.default_backend() == "cpu", "--no-cuda comes too late: this process uses the GPU already")
        self.name = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}")
        self.args, self.dir = args, Path(args.run_dir or os.environ.get("CLEANRL_RUN_DIR") or f"runs/{self.name}")
        self.checkpoint = self.dir / "checkpoints/latest.msgpack"
        self.saved: dict[str, Any] = {"step": 0, "seconds": 0.0, "recent": [], "logs": {}, "id": os.urandom(8).hex()}
        if self.checkpoint.exists() or args.eval_only:
            self.saved = read(self.checkpoint, serialization.msgpack_restore)
            require(self.saved.get("crc") == checksums(self.saved.get("state")), f"{self.checkpoint} is damaged")
        self.step, self.seconds, self.recent = self.saved["step"], self.saved["seconds"], self.saved["recent"]
        self.signal = 0
        self.result: dict[str, Any] = {}

    def saved_flags(self) -> dict[str, Any]:
        """The flags that shaped the training in this folder."""
        config = read(self.dir / "config.json", json.loads)
        require(config.get("format") == self.FORMAT, f"{self.dir}/config.json is not a run of format {self.FORMAT}")
        return {name: config["flags"][name] for name in config["training_flags"]}

    def start(self, state: TrainState, envs: Envs) -> TrainState:
        """Take the folder, and return its checkpoint's state if it has one, else `state`."""
        self.callback(envs.pool.close)
        require(not self.args.capture_video or envs.render() is not None, "--capture-video needs rgb_array rendering")
        print(f"backend: {envs.backend}, device: {jax.devices()[0].device_kind}, run folder: {self.dir}", flush=True)
        if not self.args.eval_only:
            try:
                self.enter_context(filelock.FileLock(self.dir / ".lock", blocking=False))
            except OSError as error:
                raise UserError(f"{self.dir} is in use by another process, or cannot be written: {error}") from error
        self.match_or_write_config()
        self.state = serialization.from_state_dict(state, self.saved.pop("state")) if self.step else state
        return self.state

    def match_or_write_config(self) -> None:
        flags, script = json.loads(json.dumps(vars(self.args), default=str)), self.dir / "script.py"
        if (self.dir / "config.json").exists():
            changes = [f"--{k.replace('_', '-')} {v}" for k, v in self.saved_flags().items() if flags.get(k) != v]
            require(not changes, f"{self.dir} was trained with {', '.join(changes)}: use that, or another --run-dir")
        else:
            taken = script.exists() or self.checkpoint.exists() or any(self.dir.glob("events.out.tfevents.*"))
            require(not taken, f"{self.dir} holds another program's files: choose another --run-dir")
            packages = ("jax", "flax", "optax", "envpool", "gymnasium", "ale-py", "pettingzoo", "numpy")
            versions = {name: found.version for name in packages for found in distributions(name=name)}
            config = {"format": self.FORMAT, "device": jax.devices()[0].device_kind, "versions": versions}
            config |= {"flags": flags, "training_flags": [k for k in flags if not self.MAY_CHANGE.fullmatch(k)]}
            write_atomically(self.dir / "config.json", json.dumps(config, indent=2).encode())
        if not script.exists():
            write_atomically(script, self.SOURCE)
        if script.read_bytes().splitlines() != self.SOURCE.splitlines():
            require(self.args.eval_only, f"this script's text differs from {script}: use that, or another --run-dir")
            print(f"warning: this script's text differs from {script}, which trained the agent")

    def iterations(self, batch_size: int) -> Iterator[float]:
        """Before each iteration still to do, yield the share of training that remains. Then write the result."""
        args, total = self.args, self.args.total_timesteps // batch_size * batch_size
        if args.eval_only:
            self.evaluate(f"replay-{self.step}.mp4")
        elif (self.dir / "result.json").exists():
            print("This run has finished already.")
        else:
            self.open_logs(total)
            while self.step < total:
                self.stop_if_signalled()
                if time.monotonic() - self.saved_at >= args.checkpoint_interval:
                    self.save()
                if args.eval_frequency and self.step and self.step % args.eval_frequency < batch_size:
                    self.evaluate(f"{self.step}.mp4")
                yield 1 - self.step / total
            self.save()
            self.result = {"steps": self.step, "seconds": self.seconds, "final_return": self.average(100)[0]}
            self.result["eval_returns"] = self.evaluate(f"{self.step}.mp4")
            self.events.flush()
            write_atomically(self.dir / "result.json", json.dumps(self.result, indent=2).encode())

    def open_logs(self, total: int) -> None:
        args = self.args
        for path in self.dir.glob("events.out.tfevents.*"):  # Steps after the checkpoint are about to be logged anew.
            os.truncate(path, min(path.stat().st_size, self.saved["logs"].get(path.name, 0)))
        self.events = RecordWriter(self.enter_context(open(self.dir / f"events.out.tfevents.{time.time()}", "xb")))
        self.write(file_version="brain.Event:2")
        if not self.step:
            self.write(summary=text_pb("hyperparameters", "\n".join(f"    {k} = {v!r}" for k, v in vars(args).items())))
        self.wandb: Any = None
        if args.track:
            import wandb

            init = partial(wandb.init, args.wandb_entity, args.wandb_project_name, name=self.name, config=vars(args))
            self.wandb = self.enter_context(init(id=self.saved["id"], resume="allow"))
            self.wandb.define_metric("*", step_metric="global_step")
            self.wandb.save(self.dir / "script.py", base_path=self.dir, glob=False)
        self.bar = self.enter_context(tqdm(total=total, initial=self.step, unit="step", unit_scale=True, disable=None))
        for number in (signal.SIGINT, signal.SIGTERM):  # Noted now, obeyed once the state is whole.
            self.callback(signal.signal, number, signal.signal(number, lambda n, _: setattr(self, "signal", n)))
        self.recorded_at = self.saved_at = self.shown_at = time.monotonic()

    def write(self, **fields: Any) -> None:
        self.events.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def log(self, step: int, scalars: dict[str, Any]) -> None:
        self.write(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in scalars.items()]})
        if self.wandb:
            self.wandb.log(scalars | {"global_step": step})

    def record(self, state: TrainState, episodes: Episodes, metrics: Metrics) -> None:
        """Check and log one iteration."""
        over, returns, lengths = (np.asarray(x).ravel() for x in episodes)  # one entry per global step
        scalars = {tag: np.asarray(value).item() for tag, value in metrics.items()}
        finite = np.isfinite(returns)
        require(finite.all(), f"the reward is not finite at step {self.step + finite.argmin() + 1}")
        faults = [tag for tag, x in scalars.items() if not math.isfinite(x) and tag != "losses/explained_variance"]
        require(not faults, f"not finite at step {self.step + over.size}: {', '.join(faults)}")
        for i in np.flatnonzero(over).tolist():
            self.recent = [*self.recent[-99:], [returns[i].item(), lengths[i].item()]]
            self.log(self.step + i + 1, {"charts/episodic_return": returns[i], "charts/episodic_length": lengths[i]})
        now = time.monotonic()
        elapsed, self.recorded_at = now - self.recorded_at, now
        self.state, self.step, self.seconds = state, self.step + over.size, self.seconds + elapsed
        speed = {"charts/SPS": self.step / self.seconds, "charts/SPS_update": over.size / elapsed}
        self.log(self.step, scalars | speed)
        self.bar.update(over.size)
        if now - self.shown_at > (10 if self.bar.disable else 0.5):
            self.shown_at, note = now, f"return {self.average(20)[0]:.1f}" if self.recent else ""
            self.events.flush()
            self.bar.set_postfix_str(note)
            if self.bar.disable:
                line = tqdm.format_meter(self.step, self.bar.total, self.seconds, 0, unit="step", postfix=note)
                print(line, flush=True)

    def average(self, count: int) -> list[Any]:
        """The mean return and length of the last `count` training episodes, up to 100."""
        return np.mean(self.recent[-count:], axis=0).tolist() if self.recent else [None, None]

    def evaluate(self, name: str) -> list[float]:
        if not self.args.eval_episodes:
            return []
        video = self.dir / "videos" / name if self.args.capture_video else None
        if video:
            video.parent.mkdir(exist_ok=True)
        returns = evaluate(self.args, self.state, self.step, video, self.stop_if_signalled)
        require(np.isfinite(returns).all(), f"the reward is not finite in the evaluation at step {self.step}")
        tqdm.write(f"evaluation at step {self.step}: mean {np.mean(returns):.2f} of {np.round(returns, 2).tolist()}")
        if video:
            tqdm.write(f"video: {video}")
        if not self.args.eval_only:
            self.log(self.step, {"eval/episodic_return": np.mean(returns)})
            if self.wandb and video:
                from wandb import Video

                self.wandb.log({"videos": Video(str(video), format="mp4"), "global_step": self.step})
        return returns

    def save(self) -> None:
        if self.args.save_model and self.step:
            finite = all(np.isfinite(x).all() for x in jax.tree.leaves(self.state))
            require(finite, f"the weights are not finite at step {self.step}")
            self.events.flush()
            self.saved["logs"] = {path.name: path.stat().st_size for path in self.dir.glob("events.out.tfevents.*")}
            self.saved |= {"step": self.step, "seconds": self.seconds, "recent": self.recent}
            state = serialization.to_state_dict(self.state)
            self.saved["crc"] = checksums(state)
            write_atomically(self.checkpoint, serialization.msgpack_serialize(self.saved | {"state": state}))
        self.saved_at = time.monotonic()

    def stop_if_signalled(self) -> None:
        if self.signal:
            self.save()
            advice = f" To go on, repeat the command with --run-dir {shlex.quote(str(self.dir))}"
            tqdm.write(f"Stopped at step {self.step}.{advice if self.args.save_model else ''}")
            sys.exit(128 + self.signal)


class ProcgenRun(Run):
    """A run whose evaluations play held-out levels too, if there are any."""

    def evaluate(self, name: str) -> list[float]:
        args, returns = self.args, super().evaluate(name)
        if returns and args.num_levels and args.start_level + args.num_levels < LEVELS:
            unseen = evaluate(held_out(args), self.state, self.step, None, self.stop_if_signalled)
            tqdm.write(f"on held-out levels: mean {np.mean(unseen):.2f} of {np.round(unseen, 2).tolist()}")
            self.result["held_out_returns"] = unseen
            if not args.eval_only:
                self.log(self.step, {"eval/held_out_return": np.mean(unseen)})
        return returns


def read(path: Path, parse: Callable) -> dict[str, Any]:
    try:
        return dict(parse(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error


def checksums(state: Any) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(x).data) for x in jax.tree.leaves(state)]


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with open(path.with_suffix(".partial"), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


if __name__ == "__main__":
    try:
        train(parse_args(sys.argv[1:]))
    except UserError as error:
        sys.exit(f"error: {error}")
