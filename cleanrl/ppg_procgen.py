"""Phasic Policy Gradient (PPG) on Procgen, whose games make up a new level for each episode.

In a policy phase, run PPO for some iterations, while the critic's errors are kept from changing the features that the
policy uses. In the auxiliary phase that follows, go over all those steps again, and teach the features to predict the
values. A penalty on the distance from the old policy keeps that from changing the agent's behaviour.

Paper: Cobbe et al. 2021, https://arxiv.org/abs/2009.04416

    python cleanrl/ppg_procgen.py --env-id starpilot

It differs from ppo_procgen.py in the auxiliary phase, its heads and initialisation, and in standardising advantages
over a whole rollout. Checkpoints and evaluations come only between phases, so a run resumes at the start of one.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from cleanrl_utils.harness.checks import check_batch, check_one_seed, check_range
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.convolutions import conv3x3, in_halves, max_pool
from cleanrl_utils.harness.device import jit_convolutions
from cleanrl_utils.harness.envs import EnvState, Episodes, Timestep, VectorEnvs, advance, first_env_state
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.loops import Metrics, scan_until
from cleanrl_utils.harness.memory import check_rollouts_fit
from cleanrl_utils.harness.procgen import LEVELS, check_procgen_args, procgen_simulator
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.shuffling import permutation
from cleanrl_utils.harness.sums import add_exactly, gradient_in_parts


@dataclasses.dataclass(frozen=True)
class Args(RunArgs):
    """Train a PPG agent on a Procgen game."""

    env_id: str = "starpilot"  # one of the 16 games
    distribution_mode: Literal["easy", "hard", "extreme", "memory"] = "easy"  # all have easy and hard
    num_levels: int = 0  # how many levels to train on, with the rest held out; 0 for all
    start_level: int = 0  # the first of the training levels
    total_timesteps: int = 25_000_000  # the budget, summed over all environments
    num_envs: int = 64  # environments played side by side
    num_steps: int = 256  # steps in each environment per iteration
    num_minibatches: int = 8  # gradient steps per epoch
    e_policy: int = 1  # passes over each rollout
    learning_rate: float = 5e-4  # Adam's step size at the start
    anneal_lr: bool = False  # lower the learning rate linearly to zero
    gamma: float = 0.999  # the discount
    gae_lambda: float = 0.95  # GAE's lambda, from one-step TD errors (0) to Monte Carlo returns (1)
    adv_norm_fullbatch: bool = True  # standardise the advantages of each rollout
    clip_coef: float = 0.2  # the clip range: the loss rewards no probability ratio further than this from 1
    anneal_clip_coef: bool = False  # lower the clip range linearly to zero
    clip_vloss: bool = True  # clip the change of the value by the same range
    ent_coef: float = 0.01  # the weight of the entropy bonus
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.5  # gradients are clipped to this global norm
    target_kl: float | None = None  # skip an iteration's remaining epochs once approx_kl exceeds this
    norm_reward: bool = True  # divide rewards by the running standard deviation of the discounted return

    n_iteration: int = 32  # iterations in a policy phase
    v_value: int = 1  # the critic's passes for each of the policy's; only 1 is offered
    e_auxiliary: int = 6  # passes over the policy phase's steps in an auxiliary phase
    beta_clone: float = 1.0  # the weight of the distance from the old policy
    num_aux_rollouts: int = 4  # whole rollouts of one environment per auxiliary gradient step
    n_aux_grad_accum: int = 1  # add up that gradient from at least this many parts, to save memory
    dual_network: bool = False  # give the critic a network of its own, as in the paper
    separate_optimisers: bool = False  # give each kind of phase its own Adam, as in the paper

    eval_frequency: int = 1_000_000  # steps between evaluations; 0 for the final one alone

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 0, 1, "gamma", "gae_lambda")
        check_range(self, 0, math.inf, "learning_rate", "clip_coef", "vf_coef", "max_grad_norm", "target_kl")
        check_range(self, 1, 10_000, "e_policy", "e_auxiliary")
        check_range(self, 1, math.inf, "n_iteration", "num_aux_rollouts")
        check_range(self, 0, math.inf, "beta_clone")
        check_batch(self)
        check_procgen_args(self)
        check_range(self, 1, self.num_aux_rollouts * self.num_steps, "n_aux_grad_accum")
        check_one_seed(self, "the auxiliary phase is a Python loop")
        require(self.v_value == 1, "--v-value must be 1: the critic learns in the policy's passes")
        require(self.batch_size > 1 or not self.adv_norm_fullbatch, "--adv-norm-fullbatch needs 2 samples a batch")
        phase = f"{self.phase_size}, one phase (--n-iteration x --num-envs x --num-steps)"
        require(self.total_timesteps >= self.phase_size, f"--total-timesteps must be at least {phase}")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def phase_size(self) -> int:
        return self.n_iteration * self.batch_size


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


def auxiliary_loss(
    args: Args, policy: "Policy", value: Array, aux_value: Array, old_policy: "Policy", target: Array, valid: Array
) -> tuple[Array, Metrics]:
    """Both value heads' errors, plus the KL divergence from the old policy, and what to log."""
    old_log_p = nn.log_softmax(old_policy.logits)
    log_p = nn.log_softmax(policy.logits)
    kl = masked_mean(jnp.sum(jnp.exp(old_log_p) * (old_log_p - log_p), axis=-1), valid)
    aux_value_loss = 0.5 * masked_mean((aux_value - target) ** 2, valid)
    value_loss = 0.5 * masked_mean((value - target) ** 2, valid)
    return aux_value_loss + args.beta_clone * kl + value_loss, {
        "losses/aux/kl_loss": kl,
        "losses/aux/aux_value_loss": aux_value_loss,
        "losses/aux/real_value_loss": value_loss,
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
    """Images [batch, 64, 64, 3] -> the policy, and the values [batch] of a critic that does not train its trunk."""

    num_actions: int
    dual: bool  # whether the critic has a trunk of its own

    def __call__(self, obs: Array) -> tuple[Policy, Array]:
        policy, value, _ = self.with_features(obs)
        return policy, value

    @nn.compact
    def with_features(self, obs: Array) -> tuple[Policy, Array, Array]:
        hidden = Impala(name="trunk")(obs)
        if self.dual:
            critic_hidden = Impala(name="critic_trunk")(obs)
        else:  # Only the auxiliary head's errors reach the policy's features.
            critic_hidden = lax.stop_gradient(hidden)
        logits = head(self.num_actions, name="policy")(hidden)
        value = head(1, name="value")(critic_hidden)
        return Policy(logits), value[:, 0], hidden


def head(features: int, name: str | None = None) -> nn.Dense:
    """An output layer, whose initial weights are small."""
    return nn.Dense(features, kernel_init=fixed_norm(0.1), name=name)


class Impala(nn.Module):
    """The IMPALA CNN (Espeholt et al. 2018). Images [batch, 64, 64, 3] -> features [batch, 256]."""

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        layers = []
        for i, width in enumerate([16, 32, 32]):
            entry = Conv3x3(width, norm=1.0, name=f"entry_{i}")
            # The authors scale the residual blocks down by their number, which is 6.
            convs = [Conv3x3(width, norm=6**-0.25, name=f"block_{i}_{j}") for j in range(4)]
            layers += [entry, max_pool, ResidualBlock(*convs[:2]), ResidualBlock(*convs[2:])]
        stages = nn.Sequential(layers)

        def convolutions(images: Array) -> Array:
            return nn.relu(stages(images / 255).reshape(len(images), -1))

        x = in_halves(convolutions, obs)
        return nn.relu(nn.Dense(256, kernel_init=fixed_norm(1.4), name="dense")(x))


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
    norm: float  # of each filter's initial weights

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", fixed_norm(self.norm), (3, 3, x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return conv3x3(x, kernel, bias)


def fixed_norm(norm: float) -> Callable:
    """An initialiser of uniform weights, rescaled so that those into each output unit have this norm."""

    def initialiser(key: Array, shape: tuple[int, ...], dtype: Any = float) -> Array:
        kernel = jax.random.uniform(key, (math.prod(shape[:-1]), shape[-1]), dtype, minval=-1)
        return (norm * kernel / jnp.linalg.norm(kernel, axis=0)).reshape(shape)

    return initialiser


def make_network(args: Args, envs: "Envs") -> Agent:
    return Agent(envs.num_actions, args.dual_network)


# ---- The policy phase ----


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    params: Any
    opt_state: optax.OptState
    key: Array
    moments: "Moments"
    aux_opt_state: optax.OptState  # takes the place of `opt_state` in auxiliary phases, with `separate_optimisers`
    # The auxiliary value head has its own Adam, or momentum would move it in the policy phase.
    aux_head: Any
    aux_head_opt_state: optax.OptState


class Rollouts(NamedTuple):
    """The steps of a policy phase, in RAM. Fields are [rollouts, steps, ...]."""

    obs: Any  # uint8
    target: Any  # for the values
    valid: Any

    @staticmethod
    def empty(args: Args, obs: Array) -> "Rollouts":
        shape = (args.n_iteration * args.num_envs, args.num_steps)
        check_rollouts_fit(math.prod(shape) * obs[0].nbytes)
        images = np.zeros(shape + obs.shape[1:], obs.dtype)
        return Rollouts(obs=images, target=np.zeros(shape, np.float32), valid=np.zeros(shape, bool))

    def store(self, iteration: int, new: "Rollouts") -> None:
        """`new` is [steps, envs, ...]."""
        envs = new.valid.shape[1]
        for field, x in zip(self, new, strict=True):
            field[iteration * envs : (iteration + 1) * envs] = np.asarray(x).swapaxes(0, 1)


def make_optimiser(learning_rate: Array | float, eps: float = 1e-8) -> optax.GradientTransformation:
    return optax.adam(learning_rate, eps=eps)


def clip_norm(args: Args, grads: Any) -> Any:
    clipped, _ = optax.clip_by_global_norm(args.max_grad_norm).update(grads, optax.EmptyState())
    return clipped


def apply_gradient(params: Any, opt_state: Any, grads: Any, learning_rate: Array | float) -> tuple[Any, Any]:
    change, opt_state = make_optimiser(learning_rate).update(grads, opt_state, params)
    return optax.apply_updates(params, change), opt_state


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
    """Run `e_policy` epochs of gradient steps. `remaining` is the share of training left, from 1 towards 0."""
    learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    clip_coef = args.clip_coef * (remaining if args.anneal_clip_coef else 1.0)
    target = rollout.value + advantage
    if args.adv_norm_fullbatch:
        advantage = standardise(advantage, rollout.valid)
    samples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), Sample(old=rollout, advantage=advantage, target=target))

    def descend(state: TrainState, rows: Array) -> tuple[TrainState, Metrics]:
        grads, metrics = minibatch_gradient(args, agent, state.params, samples, rows, clip_coef)
        params, opt_state = apply_gradient(state.params, state.opt_state, clip_norm(args, grads), learning_rate)
        return state._replace(params=params, opt_state=opt_state), metrics

    def epoch(state: TrainState, key: Array) -> tuple[TrainState, Metrics]:
        minibatches = permutation(key, args.batch_size).reshape(args.num_minibatches, -1)
        return lax.scan(descend, state, minibatches)

    keys = jax.random.split(key, args.e_policy)
    if args.target_kl is None:
        state, history = lax.scan(epoch, state, keys)
    else:
        state, history = scan_until(lambda logged: logged["losses/approx_kl"][-1] > args.target_kl, epoch, state, keys)
    means = {tag: values.mean(axis=1).mean() for tag, values in history.items()}
    return state, means | {"charts/learning_rate": learning_rate}


def iterate(
    args: Args, agent: Agent, envs: "Envs", state: TrainState, env_state: EnvState, remaining: Array
) -> tuple[TrainState, EnvState, Episodes, Metrics, Rollouts]:
    """An iteration of PPO, and what the auxiliary phase needs of its rollout."""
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
    kept = Rollouts(obs=rollout.obs, target=rollout.value + advantage, valid=rollout.valid)
    return state, env_state, episodes, metrics, kept


# ---- The auxiliary phase ----


def auxiliary_step(
    args: Args, agent: Agent, state: TrainState, minibatch: Rollouts, logits: Array, learning_rate: Array
) -> tuple[TrainState, Metrics]:
    """Descend the auxiliary loss once. `logits` are the old policy's."""
    steps, logits = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (minibatch, logits))

    def loss(both: tuple[Any, Any], rows: Array, valid: Array) -> tuple[Array, Metrics]:
        params, aux_head = both
        policy, value, features = agent.apply(params, steps.obs[rows], method="with_features")
        aux_value = head(1).apply({"params": aux_head}, features)[:, 0]
        return auxiliary_loss(args, policy, value, aux_value, Policy(logits[rows]), steps.target[rows], valid)

    both, metrics = gradient_in_parts(loss, (state.params, state.aux_head), steps.valid, args.n_aux_grad_accum)
    grads, head_grads = clip_norm(args, both)
    aux_head, opt_state = apply_gradient(state.aux_head, state.aux_head_opt_state, head_grads, learning_rate)
    state = state._replace(aux_head=aux_head, aux_head_opt_state=opt_state)
    if args.separate_optimisers:
        params, opt_state = apply_gradient(state.params, state.aux_opt_state, grads, learning_rate)
        return state._replace(params=params, aux_opt_state=opt_state), metrics
    params, opt_state = apply_gradient(state.params, state.opt_state, grads, learning_rate)
    return state._replace(params=params, opt_state=opt_state), metrics


class AuxiliaryPhase:
    """A Python loop, so that the device never holds more of the rollouts than one minibatch."""

    def __init__(self, args: Args, agent: Agent, each_step: Callable = lambda: None) -> None:
        self.args = args
        self.each_step = each_step
        self.logits = jit_convolutions(lambda params, obs: agent.apply(params, obs)[0].logits)
        self.step = jit_convolutions(partial(auxiliary_step, args, agent))

    def __call__(self, state: TrainState, rollouts: Rollouts, learning_rate: Array) -> tuple[TrainState, Metrics]:
        """The state after the phase, and the means of the metrics over its last epoch."""
        key, shuffle_key = jax.random.split(state.key)
        logits = np.stack([self.wait(self.logits(state.params, obs)) for obs in rollouts.obs])  # the old policy
        for epoch_key in jax.random.split(shuffle_key, self.args.e_auxiliary):
            order = np.array(jax.random.permutation(epoch_key, len(logits)))
            history = []
            for start in range(0, len(order), self.args.num_aux_rollouts):
                chosen = order[start : start + self.args.num_aux_rollouts]
                minibatch = Rollouts(
                    obs=rollouts.obs[chosen], target=rollouts.target[chosen], valid=rollouts.valid[chosen]
                )
                state, metrics = self.step(state, minibatch, logits[chosen], learning_rate)
                history.append(self.wait(metrics))
        return state._replace(key=key), jax.tree.map(lambda *values: np.mean(values), *history)

    def wait(self, result: Any) -> Any:
        """Without waiting, Python would run ahead and queue up a copy of every minibatch."""
        self.each_step()
        return jax.device_get(result)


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
    key, init_key, head_key = jax.random.split(jax.random.PRNGKey(args.seed), 3)
    params = agent.init(init_key, envs.first_obs[:1])
    aux_head = head(1).init(head_key, jnp.zeros((1, 256)))["params"]
    optimiser = make_optimiser(args.learning_rate)
    return TrainState(
        params=params,
        opt_state=optimiser.init(params),
        key=key,
        moments=Moments.initial(()),
        aux_opt_state=optimiser.init(params) if args.separate_optimisers else (),
        aux_head=aux_head,
        aux_head_opt_state=optimiser.init(aux_head),
    )


def train(args: Args) -> TrainState:
    """Train, resuming from the checkpoint in the run folder if there is one, and return the final state."""
    has_unseen_levels = args.num_levels and args.start_level + args.num_levels < LEVELS
    with TrainingRun(args, Envs, act, held_out=held_out(args) if has_unseen_levels else None) as run:
        envs = ScaledEnvs(args, run.env_seeds(args.num_envs))
        agent = make_network(args, envs)
        rollouts: Any = None if args.eval_only else Rollouts.empty(args, envs.first_obs)
        state = run.start(run.once(initialise, args, agent, envs), envs)
        env_state = envs.begin(state.moments)
        compiled_iterate = run.jit(iterate, args, agent, envs, convolutions=True)
        stop_if_signalled = partial(run.stop_if_signalled, save=False)  # A checkpoint would need the rollouts.
        auxiliary_phase = AuxiliaryPhase(args, agent, stop_if_signalled)
        total = args.total_timesteps // args.phase_size * args.phase_size
        for _ in run.iterations(args.phase_size):
            for i in range(args.n_iteration):
                stop_if_signalled()
                remaining = 1 - run.step / total
                state, env_state, episodes, metrics, new = compiled_iterate(state, env_state, remaining)
                rollouts.store(i, new)
                if i == args.n_iteration - 1:
                    state, aux_metrics = auxiliary_phase(state, rollouts, metrics["charts/learning_rate"])
                    metrics |= aux_metrics
                run.record(state, episodes, metrics)
    return state


def act(args: Args, envs: Envs, state: TrainState, obs: Array, key: Array) -> Array:
    """The agent's actions in an evaluation, which are sampled as in training."""
    policy, _ = make_network(args, envs).apply(state.params, obs)
    noise = Policy.noise(key, (len(obs), envs.num_actions))
    return policy.sample(jnp.zeros_like(noise) if args.eval_greedy else noise)


if __name__ == "__main__":
    main(Args, train)
