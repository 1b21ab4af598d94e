"""PPO with Random Network Distillation (RND), for Atari games with sparse rewards.

A predictor learns to give the same features for a frame as a frozen random network. Its error is large on frames unlike
those that it has seen, and is the intrinsic reward, or bonus. The bonus has a critic and a discount of its own. Its
return is non-episodic: it runs on through the ends of episodes, so that losing a life does not deter exploration.

Paper: Burda et al. 2019, https://arxiv.org/abs/1810.12894

    python cleanrl/ppo_rnd_envpool.py --env-id MontezumaRevenge-v5

It differs from ppo_atari_envpool_xla_jax.py in the bonus, in its defaults and network, and in sticky actions.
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
from cleanrl_utils.harness.checks import check_batch, check_one_seed, check_range
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.convolutions import conv
from cleanrl_utils.harness.envs import EnvState, Episodes, advance, first_env_state
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.loops import Metrics, Total, scan_until
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.shuffling import permutation
from cleanrl_utils.harness.sums import add_exactly, gradient_in_parts


@dataclasses.dataclass(frozen=True)
class Args(RunArgs):
    """Train a PPO agent with an RND exploration bonus on an Atari game."""

    env_id: str = "MontezumaRevenge-v5"  # one of EnvPool's Atari games
    total_timesteps: int = 2_000_000_000  # the budget, summed over all environments
    num_envs: int = 128  # environments played side by side
    num_steps: int = 128  # steps in each environment per iteration
    num_minibatches: int = 4  # gradient steps per epoch
    update_epochs: int = 4  # passes over each rollout
    learning_rate: float = 1e-4  # Adam's step size at the start
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: float = 0.999  # the discount of the game's rewards
    gae_lambda: float = 0.95  # GAE's lambda, from one-step TD errors (0) to Monte Carlo returns (1)
    norm_adv: bool = True  # standardise the advantages within each minibatch
    clip_coef: float = 0.1  # the clip range: the loss rewards no probability ratio further than this from 1
    anneal_clip_coef: bool = False  # lower the clip range linearly to zero
    clip_vloss: bool = True  # clip the change of the value by the same range
    ent_coef: float = 0.001  # the weight of the entropy bonus
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.5  # gradients are clipped to this global norm
    target_kl: float | None = None  # skip an iteration's remaining epochs once approx_kl exceeds this
    int_gamma: float = 0.99  # the discount of the bonus
    int_coef: float = 1.0  # the weight of the bonus's advantages
    ext_coef: float = 2.0  # the weight of the game's advantages
    update_proportion: float = 0.25  # the share of the samples that the predictor learns from
    num_iterations_obs_norm_init: int = 50  # rollouts of random play, for the first moments of the frames

    eval_frequency: int = 1_000_000  # steps between evaluations; 0 for the final one alone

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 0, 1, "gamma", "gae_lambda", "int_gamma", "update_proportion")
        check_range(self, 0, math.inf, "learning_rate", "clip_coef", "vf_coef", "max_grad_norm", "target_kl")
        check_range(self, 1, 10_000, "update_epochs")
        check_range(self, 0, math.inf, "int_coef", "ext_coef", "num_iterations_obs_norm_init")
        check_range(self, 1, 4_000_000_000, "total_timesteps")  # The moments count steps in 32 bits.
        check_batch(self)
        check_one_seed(self, "one seed's rollout takes half a gigabyte")
        require(self.batch_size > self.num_minibatches or not self.norm_adv, "--norm-adv needs 2 samples a minibatch")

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
    int_value: Array  # of `obs`, by the critic of the bonus
    reward: Array
    next_frame: Array  # the newest frame of the next observation, which the predictor trains on
    bonus: Array  # for that frame, not yet scaled
    terminated: Array
    truncated: Array
    valid: Array  # false for a step that only reset its environment


class Sample(NamedTuple):
    """What the loss needs of a step. Fields are [samples, ...]."""

    old: Transition
    advantage: Array  # standardised already, if at all
    target: Array  # for the value
    int_target: Array  # for the bonus's value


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


def non_episodic_gae(args: Args, rollout: Transition, bonus: Array, last_value: Array) -> Array:
    """The advantages of the `bonus` [steps, envs]. An episode's last step leads straight to the next one's first."""

    def accumulate(later: tuple[Array, Array], now: tuple[Array, Array, Array]) -> tuple[Any, Array]:
        next_value, next_advantage = later
        bonus, value, valid = now
        td_error = bonus + args.int_gamma * next_value - value
        advantage = td_error + args.int_gamma * args.gae_lambda * next_advantage
        return (jnp.where(valid, value, next_value), jnp.where(valid, advantage, next_advantage)), advantage

    # Where an episode ends with the rollout, its final observation has to stand in for the next one's first.
    last = last_value, jnp.zeros_like(last_value)
    _, advantages = lax.scan(accumulate, last, (bonus, rollout.int_value, rollout.valid), reverse=True)
    return advantages


def discounted_sums(bonus: Array, valid: Array, before: Array, int_gamma: float) -> Array:
    """Each environment's discounted sum of its bonuses so far, [steps, envs]. It is never reset."""

    def accumulate(total: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        bonus, valid = now
        total = jnp.where(valid, int_gamma * total + bonus, total)
        return total, total

    _, sums = lax.scan(accumulate, before, (bonus, valid))
    return sums


def prediction_errors(state: "TrainState", predictor: Any, frame: Array) -> Array:
    """The predictor's squared errors [batch, 512] on frames [batch, 84, 84]."""
    standardised = (frame.reshape(len(frame), -1) - state.frames.mean[0]) / jnp.sqrt(state.frames.var[0] + 1e-8)
    x = jnp.clip(standardised, -5, 5).reshape(*frame.shape, 1)
    return (RNDNetwork(extra_layers=2).apply(predictor, x) - RNDNetwork().apply(state.frozen, x)) ** 2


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
    """Frames [batch, 4, 84, 84] -> the policy, and the values [batch] of the game's rewards and of the bonus."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> tuple[Policy, Array, Array]:
        x = nature_cnn(Conv)(scale_frames(obs))
        hidden = nn.relu(dense(256)(x))
        hidden = nn.relu(dense(448)(hidden))
        actor = nn.relu(dense(448, gain=0.01)(hidden))
        critic = hidden + nn.relu(dense(448, gain=0.1)(hidden))
        logits = dense(self.num_actions, gain=0.01)(actor)
        return Policy(logits), dense(1, gain=0.01)(critic)[:, 0], dense(1, gain=0.01)(critic)[:, 0]


class RNDNetwork(nn.Module):
    """Standardised frames [batch, 84, 84, 1] -> [batch, 512]. The predictor is deeper than the frozen network."""

    extra_layers: int = 0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nature_cnn(Conv, nn.leaky_relu)(x)
        x = dense(512)(x)
        for _ in range(self.extra_layers):
            x = dense(512)(nn.relu(x))
        return x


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
    return Agent(envs.num_actions)


# ---- One iteration: collect, then update ----


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    params: Any  # of the "agent" and the "predictor"
    opt_state: optax.OptState
    key: Array
    frozen: Any  # the random network's parameters
    frames: Moments  # of each pixel
    sums: Moments  # of the bonus's discounted sum


class RolloutState(NamedTuple):
    """What one iteration hands to the next, beside the state."""

    now: EnvState
    discounted: Array  # [envs], the bonus's discounted sum
    earned: Array  # [envs], the bonus's undiscounted sum in this game


def make_optimiser(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    # `flatten` is for speed: a few operations on one vector take the place of many on small arrays.
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate, eps=1e-5)))


def collect(
    args: Args, agent: Agent, envs: "Envs", state: TrainState, start: RolloutState, key: Array
) -> tuple[RolloutState, tuple[Transition, Episodes, Array]]:
    """Play `num_steps` steps in every environment. The last result is the sum of the bonuses in each game so far."""

    def play(carry: RolloutState, noise: Array) -> tuple[RolloutState, tuple[Transition, Episodes, Array]]:
        now = carry.now
        policy, value, int_value = agent.apply(state.params["agent"], now.obs)
        action = policy.sample(noise)
        after, timestep, episodes = advance(envs, now, action)
        next_frame = timestep.obs[:, -1]
        bonus = 0.5 * prediction_errors(state, state.params["predictor"], next_frame).sum(axis=1)
        transition = Transition(
            obs=now.obs,
            action=action,
            log_prob=policy.log_prob(action),
            value=value,
            int_value=int_value,
            reward=timestep.reward,
            next_frame=next_frame,
            bonus=bonus,
            terminated=timestep.terminated,
            truncated=timestep.truncated,
            valid=~now.resetting,
        )
        earned = carry.earned + bonus * transition.valid
        return carry._replace(now=after, earned=earned * ~episodes.over), (transition, episodes, earned)

    # One draw of random numbers for the whole rollout is far cheaper than one a step.
    return lax.scan(play, start, Policy.noise(key, (args.num_steps, args.num_envs, envs.num_actions)))


def update_frame_moments(frames: Moments, new: Array, valid: Array) -> Moments:
    """The moments after merging in the valid ones of the `new` frames [envs, 84, 84]."""
    return frames.merge(new.reshape(len(new), -1), valid)


def warm_up(
    args: Args, envs: "Envs", state: TrainState, rollout_state: RolloutState
) -> tuple[TrainState, RolloutState]:
    """Update the moments of the frames from a rollout of random actions, whose steps are outside the budget."""
    key, action_key = jax.random.split(state.key)

    def step(carry: tuple[Moments, EnvState], action: Array) -> tuple[tuple[Moments, EnvState], None]:
        frames, now = carry
        after, _, _ = advance(envs, now, action)
        return (update_frame_moments(frames, after.obs[:, -1], ~now.resetting), after), None

    actions = jax.random.randint(action_key, (args.num_steps, args.num_envs), 0, envs.num_actions)
    (frames, now), _ = lax.scan(step, (state.frames, rollout_state.now), actions)
    return state._replace(key=key, frames=frames), rollout_state._replace(now=now)


def rnd_gradient(
    args: Args, agent: Agent, state: TrainState, samples: Sample, rows: Array, clip_coef: Array | float, key: Array
) -> tuple[Any, Metrics]:
    """The gradient of PPO's loss with two critics plus the predictor's loss, on these `rows`, and what to log."""
    valid = samples.old.valid[rows]
    advantage = standardise(samples.advantage[rows], valid) if args.norm_adv else samples.advantage[rows]
    kept = valid & jax.random.bernoulli(key, args.update_proportion, valid.shape)
    # With these weights, a mean over the valid samples equals the plain mean over those that are kept.
    weight = kept * valid.sum() / jnp.maximum(kept.sum(), 1)

    def loss(params: Any, part: Array, valid: Array) -> tuple[Array, Metrics]:
        sample = jax.tree.map(lambda x: x[rows[part]], samples)
        sample = sample._replace(old=sample.old._replace(valid=valid), advantage=advantage[part])
        policy, value, int_value = agent.apply(params["agent"], sample.old.obs)
        total, metrics = ppo_loss(args, policy, value, sample.old, sample.advantage, sample.target, clip_coef)
        int_value_loss = 0.5 * masked_mean((int_value - sample.int_target) ** 2, valid)
        errors = prediction_errors(state, params["predictor"], sample.old.next_frame).mean(axis=1)
        predictor_loss = masked_mean(weight[part] * errors, valid)
        total += args.vf_coef * int_value_loss + predictor_loss
        metrics["losses/value_loss"] += int_value_loss
        return total, metrics | {"losses/loss": total, "losses/fwd_loss": predictor_loss}

    return gradient_in_parts(loss, state.params, valid)


def update(
    args: Args, agent: Agent, state: TrainState, samples: Sample, remaining: Array, key: Array
) -> tuple[TrainState, Metrics]:
    """Run `update_epochs` epochs of gradient steps. `remaining` is the share of training left, from 1 towards 0."""
    learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    clip_coef = args.clip_coef * (remaining if args.anneal_clip_coef else 1.0)
    samples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), samples)

    def descend(state: TrainState, minibatch: tuple[Array, Array]) -> tuple[TrainState, Metrics]:
        rows, key = minibatch
        grads, metrics = rnd_gradient(args, agent, state, samples, rows, clip_coef, key)
        change, opt_state = make_optimiser(args, learning_rate).update(grads, state.opt_state, state.params)
        return state._replace(params=optax.apply_updates(state.params, change), opt_state=opt_state), metrics

    def epoch(state: TrainState, key: Array) -> tuple[TrainState, Metrics]:
        shuffle_key, keep_key = jax.random.split(key)
        rows = permutation(shuffle_key, args.batch_size).reshape(args.num_minibatches, -1)
        return lax.scan(descend, state, (rows, jax.random.split(keep_key, args.num_minibatches)))

    keys = jax.random.split(key, args.update_epochs)
    if args.target_kl is None:
        state, history = lax.scan(epoch, state, keys)
    else:
        state, history = scan_until(lambda logged: logged["losses/approx_kl"][-1] > args.target_kl, epoch, state, keys)
    means = {tag: values.mean(axis=1).mean() for tag, values in history.items()}
    return state, means | {"charts/learning_rate": learning_rate}


def iterate(
    args: Args, agent: Agent, envs: "Envs", state: TrainState, rollout_state: RolloutState, remaining: Array
) -> tuple[TrainState, RolloutState, Episodes, Metrics]:
    """Play a rollout, estimate the advantages of its rewards and of its bonus, and learn from it."""
    key, collect_key, update_key = jax.random.split(state.key, 3)
    rollout_state, (rollout, episodes, earned) = collect(args, agent, envs, state, rollout_state, collect_key)
    discounted = discounted_sums(rollout.bonus, rollout.valid, rollout_state.discounted, args.int_gamma)
    sums = state.sums.merge(discounted.ravel(), rollout.valid.ravel())

    def merge_step(t: Array, frames: Moments) -> Moments:
        return update_frame_moments(frames, rollout.next_frame[t], rollout.valid[t])

    frames = lax.fori_loop(0, args.num_steps, merge_step, state.frames)
    # The row after an episode's last step holds its final observation, so its value is the one to bootstrap from.
    _, last_value, last_int_value = agent.apply(state.params["agent"], rollout_state.now.obs)
    advantage = gae(rollout, jnp.vstack([rollout.value[1:], last_value]), args.gamma, args.gae_lambda)
    int_advantage = non_episodic_gae(args, rollout, rollout.bonus / jnp.sqrt(sums.var[0] + 1e-8), last_int_value)
    samples = Sample(
        old=rollout,
        advantage=args.ext_coef * advantage + args.int_coef * int_advantage,
        target=rollout.value + advantage,
        int_target=rollout.int_value + int_advantage,
    )

    state = state._replace(key=key, frames=frames, sums=sums)
    state, metrics = update(args, agent, state, samples, remaining, update_key)
    metrics["losses/values"] = masked_mean(rollout.value, rollout.valid)
    metrics["losses/explained_variance"] = explained_variance(rollout.value, samples.target, rollout.valid)
    metrics["charts/episode_curiosity_reward"] = Total(earned.sum(where=episodes.over), episodes.over.sum())
    return state, rollout_state._replace(discounted=discounted[-1]), episodes, metrics


# ---- Environment ----


class Envs(EnvPoolGames):
    """One game per seed, with sticky actions. An observation is 4 grey frames of 84 x 84, as uint8."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        # The learner sees an episode for each life, and only the sign of each reward.
        super().__init__(args, seeds, episodic_life=True, reward_clip=True, repeat_action_probability=0.25)


# ---- Training and acting ----


def initialise(args: Args, agent: Agent, envs: Envs) -> tuple[TrainState, RolloutState]:
    key, agent_key, predictor_key, frozen_key = jax.random.split(jax.random.PRNGKey(args.seed), 4)
    frame = jnp.zeros((1, *envs.first_obs.shape[2:], 1))
    params = {
        "agent": agent.init(agent_key, envs.first_obs),
        "predictor": RNDNetwork(extra_layers=2).init(predictor_key, frame),
    }
    state = TrainState(
        params=params,
        opt_state=make_optimiser(args, args.learning_rate).init(params),
        key=key,
        frozen=RNDNetwork().init(frozen_key, frame),
        frames=Moments.initial((frame.size,)),
        sums=Moments.initial(()),
    )
    zeros = jnp.zeros(args.num_envs)
    return state, RolloutState(first_env_state(envs), discounted=zeros, earned=zeros)


def train(args: Args) -> TrainState:
    """Train, resuming from the checkpoint in the run folder if there is one, and return the final state."""
    with TrainingRun(args, Envs, act) as run:
        envs = Envs(args, run.env_seeds(args.num_envs))
        agent = make_network(args, envs)
        state, rollout_state = run.once(initialise, args, agent, envs)
        state = run.start(state, envs)
        compiled_warm_up = run.jit(warm_up, args, envs)
        compiled_iterate = run.jit(iterate, args, agent, envs, convolutions=True)
        for remaining in run.iterations(args.batch_size):
            if not state.frames.seen:  # before a new agent's first iteration
                for _ in range(args.num_iterations_obs_norm_init):
                    run.stop_if_signalled()
                    state, rollout_state = jax.block_until_ready(compiled_warm_up(state, rollout_state))
            state, rollout_state, episodes, metrics = compiled_iterate(state, rollout_state, remaining)
            run.record(state, episodes, metrics)
            run.log_recent_games(20)
    return state


def act(args: Args, envs: Envs, state: TrainState, obs: Array, key: Array) -> Array:
    """The agent's actions in an evaluation, which are sampled as in training."""
    policy, _, _ = make_network(args, envs).apply(state.params["agent"], obs)
    noise = Policy.noise(key, (len(obs), envs.num_actions))
    return policy.sample(jnp.zeros_like(noise) if args.eval_greedy else noise)


if __name__ == "__main__":
    main(Args, train)
