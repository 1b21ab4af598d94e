"""Proximal Policy Optimization (PPO) on Procgen, whose games make up a new level for each episode.

Play a batch of steps, and estimate by how much each action beat the critic's expectation: its advantage. Then make
advantageous actions likelier, over a few epochs of minibatches. The loss stops rewarding a change once an action's
probability has moved by `clip_coef`, which keeps the policy near the one that gathered the data.

Papers: Schulman et al. 2017, https://arxiv.org/abs/1707.06347, and Cobbe et al. 2020, https://arxiv.org/abs/1912.01588

    python cleanrl/ppo_procgen.py --env-id starpilot --num-levels 200

It differs from ppo_atari_envpool_xla_jax.py in its defaults, its games, the IMPALA network and scaled rewards, and in
adding up each gradient from parts. With `num_levels`, evaluations also play levels that training never sees.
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
from cleanrl_utils.harness.convolutions import conv3x3, in_halves, max_pool
from cleanrl_utils.harness.envs import EnvState, Episodes, Timestep, VectorEnvs, advance, first_env_state
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.loops import Metrics, scan_until
from cleanrl_utils.harness.procgen import LEVELS, check_procgen_args, procgen_simulator
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.shuffling import permutation
from cleanrl_utils.harness.sums import add_exactly, gradient_in_parts


@dataclasses.dataclass(frozen=True)
class Args(RunArgs):
    """Train a PPO agent on a Procgen game."""

    env_id: str = "starpilot"  # one of the 16 games
    distribution_mode: Literal["easy", "hard", "extreme", "memory"] = "easy"  # all have easy and hard
    num_levels: int = 0  # how many levels to train on, with the rest held out; 0 for all
    start_level: int = 0  # the first of the training levels
    total_timesteps: int = 25_000_000  # the budget, summed over all environments
    num_envs: int = 64  # environments played side by side
    num_steps: int = 256  # steps in each environment per iteration
    num_minibatches: int = 8  # gradient steps per epoch
    update_epochs: int = 3  # passes over each rollout
    learning_rate: float = 5e-4  # Adam's step size at the start
    anneal_lr: bool = False  # lower the learning rate linearly to zero
    gamma: float = 0.999  # the discount
    gae_lambda: float = 0.95  # GAE's lambda, from one-step TD errors (0) to Monte Carlo returns (1)
    norm_adv: bool = True  # standardise the advantages within each minibatch
    clip_coef: float = 0.2  # the clip range: the loss rewards no probability ratio further than this from 1
    anneal_clip_coef: bool = False  # lower the clip range linearly to zero
    clip_vloss: bool = True  # clip the change of the value by the same range
    ent_coef: float = 0.01  # the weight of the entropy bonus
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.5  # gradients are clipped to this global norm
    target_kl: float | None = None  # skip an iteration's remaining epochs once approx_kl exceeds this
    norm_reward: bool = True  # divide rewards by the running standard deviation of the discounted return

    eval_frequency: int = 1_000_000  # steps between evaluations; 0 for the final one alone

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 0, 1, "gamma", "gae_lambda")
        check_range(self, 0, math.inf, "learning_rate", "clip_coef", "vf_coef", "max_grad_norm", "target_kl")
        check_range(self, 1, 10_000, "update_epochs")
        check_batch(self)
        require(self.batch_size > self.num_minibatches or not self.norm_adv, "--norm-adv needs 2 samples a minibatch")
        check_procgen_args(self)

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


# ---- Mathematics ----


class Transition(NamedTuple):
    """One step of experience. Arrays are [steps, envs, ...] in a rollout and [samples, ...] in a minibatch."""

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
    """Images [batch, 64, 64, 3] -> the policy and the values [batch]."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> tuple[Policy, Array]:
        hidden = Impala()(obs)
        logits = dense(self.num_actions, gain=0.01)(hidden)
        return Policy(logits), dense(1, gain=1.0)(hidden)[:, 0]


class Impala(nn.Module):
    """The IMPALA CNN (Espeholt et al. 2018). Images [batch, 64, 64, 3] -> features [batch, 256]."""

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        layers = []
        for i, width in enumerate([16, 32, 32]):
            entry = Conv3x3(width, name=f"entry_{i}")
            convs = [Conv3x3(width, name=f"block_{i}_{j}") for j in range(4)]
            layers += [entry, max_pool, ResidualBlock(*convs[:2]), ResidualBlock(*convs[2:])]
        stages = nn.Sequential(layers)

        def convolutions(images: Array) -> Array:
            return nn.relu(stages(images / 255).reshape(len(images), -1))

        x = in_halves(convolutions, obs)
        uniform = pytorch_uniform(fan_in=x.shape[-1])
        return nn.relu(nn.Dense(256, kernel_init=uniform, bias_init=uniform, name="dense")(x))


class ResidualBlock(nn.Module):
    """Two convolutions, each after a ReLU, with a skip connection around both."""

    first: nn.Module
    second: nn.Module

    def __call__(self, x: Array) -> Array:
        hidden = self.first(nn.relu(x))
        return x + self.second(nn.relu(hidden))


class Conv3x3(nn.Module):
    """A 3 x 3 convolution with padding, so that the image keeps its size."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        uniform = pytorch_uniform(fan_in=3 * 3 * x.shape[-1])
        kernel = self.param("kernel", uniform, (3, 3, x.shape[-1], self.features))
        bias = self.param("bias", uniform, (self.features,))
        return conv3x3(x, kernel, bias)


def pytorch_uniform(fan_in: int) -> Callable:
    """PyTorch's default initialiser of weights and biases, which the published runs use."""
    limit = fan_in**-0.5
    return partial(jax.random.uniform, minval=-limit, maxval=limit)


def dense(features: int, gain: float = math.sqrt(2)) -> nn.Dense:
    return nn.Dense(features, kernel_init=nn.initializers.orthogonal(gain))


def make_network(args: Args, envs: "Envs") -> Agent:
    return Agent(envs.num_actions)


# ---- One iteration: collect, then update ----


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    params: Any
    opt_state: optax.OptState
    key: Array
    moments: "Moments"


def make_optimiser(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    # `flatten` is for speed: a few operations on one vector take the place of many on small arrays.
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate, eps=1e-5)))


def collect(
    args: Args, agent: Agent, envs: "Envs", params: Any, start: EnvState, key: Array
) -> tuple[EnvState, tuple[Transition, Episodes]]:
    """Play `num_steps` steps in every environment. After an episode's last step comes one that only resets."""

    def play(now: EnvState, noise: Array) -> tuple[EnvState, tuple[Transition, Episodes]]:
        policy, value = agent.apply(params, now.obs)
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
        return after, (transition, episodes)

    # One draw of random numbers for the whole rollout is far cheaper than one a step.
    return lax.scan(play, start, Policy.noise(key, (args.num_steps, args.num_envs, envs.num_actions)))


def minibatch_gradient(
    args: Args, agent: Agent, params: Any, samples: Sample, rows: Array, clip_coef: Array | float
) -> tuple[Any, Metrics]:
    """The gradient of the loss on these rows of `samples`, and what to log."""

    def loss(params: Any, part: Array, valid: Array) -> tuple[Array, Metrics]:
        sample = jax.tree.map(lambda x: x[rows[part]], samples)
        sample = sample._replace(old=sample.old._replace(valid=valid))
        policy, value = agent.apply(params, sample.old.obs)
        return ppo_loss(args, policy, value, sample.old, sample.advantage, sample.target, clip_coef)

    return gradient_in_parts(loss, params, samples.old.valid[rows])


def update(
    args: Args, agent: Agent, state: TrainState, rollout: Transition, advantage: Array, remaining: Array, key: Array
) -> tuple[TrainState, Metrics]:
    """Run `update_epochs` epochs of gradient steps. `remaining` is the share of training left, from 1 towards 0."""
    learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    clip_coef = args.clip_coef * (remaining if args.anneal_clip_coef else 1.0)
    samples = Sample(old=rollout, advantage=advantage, target=rollout.value + advantage)
    samples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), samples)

    def descend(state: TrainState, rows: Array) -> tuple[TrainState, Metrics]:
        minibatch = samples
        if args.norm_adv:
            scaled = standardise(samples.advantage[rows], samples.old.valid[rows])
            minibatch = samples._replace(advantage=samples.advantage.at[rows].set(scaled, unique_indices=True))
        grads, metrics = minibatch_gradient(args, agent, state.params, minibatch, rows, clip_coef)
        change, opt_state = make_optimiser(args, learning_rate).update(grads, state.opt_state, state.params)
        return state._replace(params=optax.apply_updates(state.params, change), opt_state=opt_state), metrics

    def epoch(state: TrainState, key: Array) -> tuple[TrainState, Metrics]:
        minibatches = permutation(key, args.batch_size).reshape(args.num_minibatches, -1)
        return lax.scan(descend, state, minibatches)

    keys = jax.random.split(key, args.update_epochs)
    if args.target_kl is None:
        state, history = lax.scan(epoch, state, keys)
    else:
        state, history = scan_until(lambda logged: logged["losses/approx_kl"][-1] > args.target_kl, epoch, state, keys)
    means = {tag: values.mean(axis=1).mean() for tag, values in history.items()}
    return state, means | {"charts/learning_rate": learning_rate}


def iterate(
    args: Args, agent: Agent, envs: "Envs", state: TrainState, env_state: EnvState, remaining: Array
) -> tuple[TrainState, EnvState, Episodes, Metrics]:
    """Play a rollout, estimate its advantages, and learn from it."""
    key, collect_key, update_key = jax.random.split(state.key, 3)
    env_state, (rollout, episodes) = collect(args, agent, envs, state.params, env_state, collect_key)
    # The row after an episode's last step holds its final observation, so its value is the one to bootstrap from.
    _, last_value = agent.apply(state.params, env_state.obs)
    next_value = jnp.vstack([rollout.value[1:], last_value])
    advantage = gae(rollout, next_value, args.gamma, args.gae_lambda)
    state = state._replace(key=key, moments=env_state.handle.moments)
    state, metrics = update(args, agent, state, rollout, advantage, remaining, update_key)
    metrics["losses/values"] = masked_mean(rollout.value, rollout.valid)
    metrics["losses/explained_variance"] = explained_variance(rollout.value, rollout.value + advantage, rollout.valid)
    return state, env_state, episodes, metrics


# ---- Environment ----


class Envs(VectorEnvs):
    """One game per seed. An observation is 64 x 64 x 3 colours, as uint8."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        levels = {"num_levels": args.num_levels, "start_level": args.start_level}
        super().__init__(procgen_simulator(args, seeds, channel_first=False, **levels))
        self.num_actions = int(self.action_space.n)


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


class ScaledHandle(NamedTuple):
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

    def begin(self, moments: Moments) -> EnvState:
        start = first_env_state(self)
        handle = ScaledHandle(start.handle, moments, discounted=jnp.zeros(len(start.obs)), resetting=start.resetting)
        return start._replace(handle=handle)

    def step(self, handle: ScaledHandle, action: Array) -> tuple[ScaledHandle, Timestep]:
        inner, raw = super().step(handle.inner, action)
        discounted = jnp.where(handle.resetting, 0.0, self.args.gamma * handle.discounted + raw.reward)
        moments = handle.moments.merge(discounted, ~handle.resetting)
        reward = jnp.clip(raw.reward / jnp.sqrt(moments.var[0] + 1e-8), -10, 10)
        scaled = raw._replace(reward=reward) if self.args.norm_reward else raw
        return ScaledHandle(inner, moments, discounted, resetting=raw.episode_over), scaled


def held_out(args: Args) -> Args:
    """The same flags with all the levels that come after those of training."""
    start = args.start_level + args.num_levels
    return dataclasses.replace(args, start_level=start, num_levels=LEVELS - start)


# ---- Training and acting ----


def initialise(args: Args, agent: Agent, envs: Envs) -> TrainState:
    key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
    params = agent.init(init_key, envs.first_obs[:1])
    opt_state = make_optimiser(args, args.learning_rate).init(params)
    return TrainState(params=params, opt_state=opt_state, key=key, moments=Moments.initial(()))


def train(args: Args) -> TrainState:
    """Train, resuming from the checkpoint in the run folder if there is one, and return the final state."""
    has_unseen_levels = args.num_levels and args.start_level + args.num_levels < LEVELS
    with TrainingRun(args, Envs, act, held_out=held_out(args) if has_unseen_levels else None) as run:
        envs = ScaledEnvs(args, run.env_seeds(args.num_envs))
        agent = make_network(args, envs)
        state = run.start(run.once(initialise, args, agent, envs), envs)
        env_state = run.once(ScaledEnvs.begin, envs, state.moments)
        compiled_iterate = run.jit(iterate, args, agent, envs, convolutions=True)
        for remaining in run.iterations(args.batch_size):
            state, env_state, episodes, metrics = compiled_iterate(state, env_state, remaining)
            run.record(state, episodes, metrics)
    return state


def act(args: Args, envs: Envs, state: TrainState, obs: Array, key: Array) -> Array:
    """The agent's actions in an evaluation, which are sampled as in training."""
    policy, _ = make_network(args, envs).apply(state.params, obs)
    noise = Policy.noise(key, (len(obs), envs.num_actions))
    return policy.sample(jnp.zeros_like(noise) if args.eval_greedy else noise)


if __name__ == "__main__":
    main(Args, train)
