"""Multi-agent PPO (MAPPO), and with --no-central-critic independent PPO (IPPO), on PettingZoo and JaxMARL.

Each agent is a row of PPO's batch, with its own rewards, endings and advantages. Its actor sees only its own
observation. In MAPPO its critic also sees the whole game, which is needed in training alone.

Papers: Yu et al. 2022, https://arxiv.org/abs/2103.01955, and de Witt et al. 2020, https://arxiv.org/abs/2011.09533

    python cleanrl/mappo.py --env-id mpe2.simple_spread_v4:parallel_env

Beside ppo.py, its arrays have an axis for the agents, it masks actions, and it standardises observations and values.
An agent can be paid after it has left, and a time limit that the critic can see counts as a termination.
It reads images as ppo_general.py does. With --lstm-size, agents share an LSTM's weights, and each has its own state.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise, zip_longest
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from cleanrl_utils.harness.checks import check_batch, check_range
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.convolutions import conv, in_chunks
from cleanrl_utils.harness.envs import EnvState, Episodes, Timestep, advance, first_env_state
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import TaskArgs
from cleanrl_utils.harness.games import OBSERVATIONS, STATE, GameEnvs, Status, by_agent, check_rollout_fits
from cleanrl_utils.harness.loops import Metrics
from cleanrl_utils.harness.pictures import picture_scales, sort_out_parts
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.shuffling import permutation
from cleanrl_utils.harness.spaces import action_scale, flatten, parts_of
from cleanrl_utils.harness.sums import add_exactly

HUGE = np.finfo(np.float32).max
ENOUGH_LIMITS = 10  # to tell a clock by. At fewer, some other input may be out of its range by chance.


@dataclasses.dataclass(frozen=True)
class Args(TaskArgs):
    """Train the agents of a game with MAPPO or IPPO."""

    env_id: str = "mpe2.simple_spread_v4:parallel_env"  # my_module:make for PettingZoo's parallel API, or jaxmarl/ID
    total_timesteps: int = 500_000  # the budget, summed over all environments; a step counts once, however many act
    num_envs: int = 16  # environments played side by side
    num_steps: int = 128  # steps in each environment per iteration
    num_minibatches: int = 4  # gradient steps per epoch; with an LSTM, each on the whole rollouts of some environments
    update_epochs: int = 4  # passes over each rollout
    learning_rate: float = 2e-3  # Adam's step size at the start
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: float = 0.99  # the discount
    gae_lambda: float = 0.95  # GAE's lambda, from one-step TD errors (0) to Monte Carlo returns (1)
    bootstrap: bool = True  # bootstrap at a time limit, unless the critic can see that the time is up
    norm_adv: bool = True  # standardise the advantages within each minibatch, among agents that share networks
    clip_coef: float = 0.2  # the clip range: the loss rewards no probability ratio further than this from 1
    clip_vloss: bool = True  # clip the change of the value by the same range
    ent_coef: float = 0.01  # the weight of the entropy bonus
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.5  # gradients are clipped to this global norm
    central_critic: bool = True  # the critic also reads the global state, or else all observations; without, it is IPPO
    sharing: Literal["all", "team", "none"] = "all"  # who shares networks; red_0 and red_1 are of one team
    norm_obs: bool = True  # standardise observations and the global state by their running mean and variance
    norm_value: bool = True  # the critic predicts returns standardised by their running mean and variance
    hidden_sizes: tuple[int, ...] = (64, 64)  # the widths of the hidden layers
    lstm_size: int = 0  # the width of an LSTM after those layers, in the actor and in the critic; 0 for no memory

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 0, 1, "gamma", "gae_lambda")
        check_range(self, 0, math.inf, "learning_rate", "clip_coef", "vf_coef", "max_grad_norm")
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


class Observation(NamedTuple):
    """All that the agents see. One who has less than another is padded, and one who is not `shown` sees zeros."""

    features: Array  # [batch, agents, features], all but the images
    allowed: Array  # [batch, agents, parts, choices], the action masks
    acting: Array  # [batch, agents], who takes the next step
    shown: Array  # [batch, agents], who acts, or has a final observation to bootstrap from
    state: Array  # [batch, numbers], the global state but for its images. It is empty if there is none.
    images: list[Array]  # each [batch, agents, height, width, channels], and not yet scaled
    state_images: list[Array]  # each [batch, height, width, channels]
    respawned: Array  # [batch, agents], who has just ended, and at once acts again


class Action(NamedTuple):
    """A kind that no agent has is empty."""

    discrete: Array  # [batch, agents, parts], from 0
    continuous: Array  # [batch, agents, numbers], where -1 and 1 are the task's bounds


class Transition(NamedTuple):
    """One step of a game. Arrays are [steps, envs, agents, ...] in a rollout, and [samples, agents, ...] after it."""

    obs: Observation
    action: Action
    log_prob: Array  # of the action, under the policy that took it
    value: Array  # of `obs`, by the critic of that time
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array  # false for an agent that has left or is yet to join, and for all on a step that only reset
    lstm_states: dict  # the actor's and the critic's, before this step


def credit_late_rewards(reward: Array, valid: Array, gamma: float) -> Array:
    """Add to an agent's last step what it is paid after it has left, as a fallen unit is when its team wins."""

    def accumulate(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, valid = now
        total = reward + gamma * later
        return jnp.where(valid, 0.0, total), total

    _, credited = lax.scan(accumulate, jnp.zeros_like(reward[0]), (reward, valid), reverse=True)
    return credited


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
    """Running moments, which change between rollouts. Each agent has its own, of the steps on which it acted."""

    features: Moments
    values: Moments  # of the critic's targets
    state: Moments  # one for the whole game

    @staticmethod
    def initial(obs: Observation) -> "Normaliser":
        _, agents, width = obs.features.shape
        features, values = jax.vmap(lambda: (Moments.initial((width,)), Moments.initial(())), axis_size=agents)()
        return Normaliser(features=features, values=values, state=Moments.initial(obs.state.shape[1:]))

    def merge(self, obs: Observation, target: Array, valid: Array) -> "Normaliser":
        merge_each = jax.vmap(Moments.merge, in_axes=(0, 1, 1))
        return Normaliser(
            features=merge_each(self.features, obs.features, valid),
            values=merge_each(self.values, target, valid),
            state=self.state.merge(obs.state, valid.any(axis=1)),
        )

    def scale_obs(self, args: Args, obs: Observation) -> Observation:
        def scale(x: Array, mean: Array, var: Array) -> Array:
            return jnp.clip((x - mean) / jnp.sqrt(var + 1e-8), -10, 10) if args.norm_obs else x

        features = scale(obs.features, self.features.mean[:, 0], self.features.var[:, 0])
        state = scale(obs.state, self.state.mean[0], self.state.var[0])
        return obs._replace(features=features * obs.shown[..., None], state=state)

    def value_scale(self, args: Args) -> tuple[Any, Any]:
        """The mean and the deviation [agents] that take the critic's outputs to returns."""
        deviation = jnp.sqrt(jnp.maximum(self.values.var[:, 0], 0.01))
        return (self.values.mean[:, 0], deviation) if args.norm_value else (0.0, 1.0)


# ---- Time limits, and agents that leave early ----


class Range(NamedTuple):
    """The least and the greatest value so far."""

    low: Array
    high: Array

    def merge(self, x: Array, mask: Array) -> "Range":
        """With `x` [steps, envs, ...] where `mask` is true."""
        low = jnp.minimum(self.low, x.min(axis=(0, 1), where=mask, initial=HUGE))
        high = jnp.maximum(self.high, x.max(axis=(0, 1), where=mask, initial=-HUGE))
        return Range(low=low, high=high)


class TimeLimit(NamedTuple):
    """What a time limit is worth. No loss holds the value of a final observation in place, so it can feed on itself."""

    trained: Range  # [agents, inputs], of the critic's inputs on the steps that it learns from
    final: Range  # the same, at time limits
    returns: Range  # [agents], that the rewards allow
    reached: Array  # [agents], how many time limits, up to ENOUGH_LIMITS

    @staticmethod
    def initial(inputs: Array) -> "TimeLimit":
        _, agents, width = inputs.shape
        empty = Range(low=jnp.full((agents, width), HUGE), high=jnp.full((agents, width), -HUGE))
        zeros = jnp.zeros(agents)
        return TimeLimit(trained=empty, final=empty, returns=Range(low=zeros, high=zeros), reached=zeros)

    def merge(self, rollout: Transition, inputs: Array, gamma: float) -> "TimeLimit":
        """`inputs` are the critic's, of each step and of the one after the last."""
        # Any return is a weighted mean of rewards paid for ever, and of one that ends the task.
        horizon = jnp.where(rollout.terminated, 1.0, 1 / (1 - gamma + 1e-8 * (gamma == 1)))
        return TimeLimit(
            trained=self.trained.merge(inputs[:-1], rollout.valid[..., None]),
            final=self.final.merge(inputs[1:], rollout.truncated[..., None]),
            returns=self.returns.merge(horizon * rollout.reward, rollout.valid),
            reached=jnp.minimum(self.reached + rollout.truncated.sum(axis=(0, 1)), ENOUGH_LIMITS),
        )

    def is_seen(self) -> Array:
        """Whether an agent's critic has a clock: an input that at every time limit is beyond all that it trains on."""
        is_beyond = (self.final.low > self.trained.high) | (self.final.high < self.trained.low)
        return is_beyond.any(axis=-1) & (self.reached == ENOUGH_LIMITS)

    def worth(self, final_value: Array) -> Array:
        """A limit that can be seen is a rule of the game, and nothing follows it (Pardo et al. 2018)."""
        return jnp.where(self.is_seen(), 0.0, final_value.clip(self.returns.low, self.returns.high))


class Waiting(NamedTuple):
    """The last steps of agents that have left a game which goes on, and may yet pay them in a later rollout."""

    steps: Transition  # [agents, envs, agents, ...]. Row i has agent i's, with all that it has been paid so far.
    discount: Array  # [envs, agents], from that step to the next rollout's first

    @staticmethod
    def nobody(envs: "Envs", lstm_states: dict) -> "Waiting":
        copies, agents = envs.first_obs.acting.shape
        zeros = jnp.zeros((copies, agents))
        no = jnp.zeros((copies, agents), bool)
        action = Action(jnp.zeros((copies, agents, envs.num_parts), int), jnp.zeros((copies, *envs.has_number.shape)))
        blank = Transition(envs.first_obs, action, zeros, zeros, zeros, no, no, valid=no, lstm_states=lstm_states)
        return Waiting(steps=jax.tree.map(lambda x: jnp.stack([x] * agents), blank), discount=zeros)

    def join(self, rollout: Transition, closes: Array, gamma: float) -> tuple[Transition, Array, "Waiting"]:
        """Put these steps before the rollout. Returns all the steps, which of them must wait, and the next `Waiting`.

        A step waits until its account `closes`, which is when its agent acts again, or its episode is over.
        """
        length, envs, agents = rollout.valid.shape
        late = jnp.where(rollout.valid[0], 0.0, rollout.reward[0])  # `credit_late_rewards` has gathered them here.
        steps = concatenate(self.steps._replace(reward=self.steps.reward + self.discount * late), rollout)
        closes = jnp.vstack([jnp.zeros_like(self.steps.valid), closes])
        waits = steps.valid & (lax.cumsum(closes.astype(int), reverse=True) == 0)

        row = waits.argmax(axis=0)  # [envs, agents], since each has at most one step that waits
        own = jax.tree.map(lambda x: x[row.T, jnp.arange(envs)], steps)
        valid = jnp.eye(agents, dtype=bool)[:, None] & waits.any(axis=0)
        discount = jnp.where(row < agents, self.discount * gamma**length, gamma ** (agents + length - row))
        return steps, waits, Waiting(steps=own._replace(valid=valid), discount=discount)


def concatenate(*trees: Any) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees)


# ---- Networks ----


class Policy(NamedTuple):
    """For each agent, a categorical distribution for each discrete part of its action, and a Gaussian for the rest."""

    logits: Array  # [batch, agents, parts, choices]
    mean: Array  # [batch, agents, numbers]
    log_std: Array  # [agents, numbers]
    has_number: np.ndarray  # [agents, numbers], false where an agent's action is shorter than another's

    def log_prob(self, action: Action) -> Array:
        chosen = nn.one_hot(action.discrete, self.logits.shape[-1], dtype=bool)
        discrete = jnp.sum(nn.log_softmax(self.logits), axis=(2, 3), where=chosen)
        distance = (action.continuous - self.mean) * jnp.exp(-self.log_std)
        log_density = -0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi)
        return discrete + jnp.sum(log_density, axis=-1, where=self.has_number)

    def entropy(self) -> Array:
        discrete = -jnp.sum(nn.softmax(self.logits) * nn.log_softmax(self.logits), axis=(2, 3))
        return discrete + jnp.sum(self.log_std + 0.5 * math.log(2 * math.pi * math.e), axis=-1, where=self.has_number)

    def sample(self, noise: Action) -> Action:
        """The largest of the logits plus Gumbel noise is a draw. Only the game sees continuous actions clipped."""
        discrete = jnp.argmax(self.logits + noise.discrete, axis=-1)
        return Action(discrete=discrete, continuous=self.mean + jnp.exp(self.log_std) * noise.continuous)

    @staticmethod
    def noise(key: Array, batch: tuple[int, ...], envs: "Envs") -> Action:
        discrete_key, continuous_key = jax.random.split(key)
        gumbel = jax.random.gumbel(discrete_key, (*batch, *envs.first_obs.allowed.shape[1:]))
        return Action(discrete=gumbel, continuous=jax.random.normal(continuous_key, (*batch, *envs.has_number.shape)))


class Agents(nn.Module):
    """Normalised observations [steps * envs] -> the policy, the critic's outputs, and the last LSTM states, if any.

    An agent's LSTM states are zeroed after a step on which it `forgets`, and before one on which it has respawned.
    """

    group_sizes: tuple[int, ...]  # Each group of neighbouring agents shares an actor and a critic.
    has_number: np.ndarray
    hidden_sizes: tuple[int, ...]
    central_critic: bool
    image_scales: tuple[float, ...]  # the greatest value of each image
    state_scales: tuple[float, ...]

    @nn.compact
    def __call__(
        self, obs: Observation, lstm_states: dict, forgets: Array, steps: int = 1
    ) -> tuple[Policy, Array, dict]:
        obs = self.with_image_features(obs)
        lstm_states = jax.tree.map(lambda x: x * ~obs.respawned[..., None], lstm_states)

        def by_group(role: str, inputs: Array, features: int, gain: float) -> tuple[Array, Any]:
            """Each agent goes through its group's network."""
            network = partial(Network, self.hidden_sizes, features, gain, steps)
            groups = self.split((inputs, lstm_states[role], forgets))
            results = [network(name=f"{role}_{i}")(*group) for i, group in enumerate(groups)]
            return jax.tree.map(lambda *parts: jnp.hstack(parts), *results)

        batch, agents, parts, choices = obs.allowed.shape
        _, numbers = self.has_number.shape
        identity = jnp.broadcast_to(jnp.eye(agents), (batch, agents, agents))
        own = jnp.dstack([obs.features, identity])
        outputs, actor_state = by_group("actor", own, parts * choices + numbers, gain=0.01)
        logits, mean = jnp.split(outputs, [parts * choices], axis=-1)
        # A forbidden choice gets probability 0 and no gradient. With -inf, the entropy would be NaN.
        logits = jnp.where(obs.allowed, logits.reshape(obs.allowed.shape), -1e8)
        log_stds = self.param("log_std", nn.initializers.zeros, (len(self.group_sizes), numbers))
        log_std = jnp.vstack([jnp.tile(log_stds[i], (size, 1)) for i, size in enumerate(self.group_sizes)])
        policy = Policy(logits, mean, log_std, self.has_number)

        for_critic = jnp.dstack([own, whole_game(obs)]) if self.central_critic else own
        value, critic_state = by_group("critic", for_critic, 1, gain=1.0)
        return policy, value[..., 0], {"actor": actor_state, "critic": critic_state}

    def with_image_features(self, obs: Observation) -> Observation:
        """A group's actor and critic share the features of its images. All critics share those of the state's."""
        features = [obs.features] if obs.features.size else []  # ONNX cannot join an empty array to others.
        for images, scale in zip(obs.images, self.image_scales, strict=True):
            features.append(jnp.hstack([embed(group, scale) for group in self.split(images)]))
        state = [obs.state, *map(embed, obs.state_images, self.state_scales)]
        return obs._replace(features=jnp.dstack(features), state=jnp.hstack(state))

    def split(self, arrays: Any) -> list[Any]:
        """Each group's part of a pytree of [batch, agents, ...]."""
        bounds = pairwise(np.cumsum([0, *self.group_sizes]))
        return [jax.tree.map(itemgetter(np.s_[:, start:end]), arrays) for start, end in bounds]


def critic_inputs(args: Args, obs: Observation) -> Array:
    """What a critic is told of the game, but for its images, [batch, agents, numbers]."""
    return jnp.dstack([obs.features, whole_game(obs)]) if args.central_critic else obs.features


def whole_game(obs: Observation) -> Array:
    """What a central critic reads, [batch, agents, numbers]: who is there, and the global state or all observations."""
    batch, agents, _ = obs.features.shape
    has_state = obs.state.size or obs.state_images
    game = jnp.hstack([obs.shown, obs.state if has_state else obs.features.reshape(batch, -1)])
    return jnp.repeat(game[:, None], agents, axis=1)


class Network(nn.Module):
    """An actor or a critic. [steps * envs, agents, inputs] -> [steps * envs, agents, features], and an LSTM's state."""

    hidden_sizes: tuple[int, ...]
    features: int
    gain: float  # of the last layer's first weights
    steps: int

    @nn.compact
    def __call__(self, inputs: Array, lstm_state: "LSTMState | None", forgets: Array) -> tuple[Array, Any]:
        hidden, lstm_state, forgets = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (inputs, lstm_state, forgets))
        for size in self.hidden_sizes:
            hidden = nn.tanh(dense(size)(hidden))
        if lstm_state is not None:
            lstm_state, remembered = LSTM(self.steps)(hidden, lstm_state, forgets)
            # The head sees the present step directly too, so memory costs a game that needs little of it nothing.
            hidden = jnp.hstack([hidden, remembered])
        outputs = dense(self.features, self.gain)(hidden)
        _, agents, _ = inputs.shape
        return jax.tree.map(lambda x: x.reshape(-1, agents, x.shape[1]), (outputs, lstm_state))


class LSTM(nn.Module):
    """[steps * sequences, ...] -> the last state, and the outputs. `stored` has the state that each step was taken in.

    It goes by `stored` at first, and after each step that `forgets`. So a step that has waited can stand alone.
    """

    steps: int

    @nn.compact
    def __call__(self, x: Array, stored: "LSTMState", forgets: Array) -> tuple["LSTMState", Array]:
        size = stored.cell.shape[-1]
        inputs = dense(4 * size, gain=1.0)(x)
        kernel = self.param("recurrent", nn.initializers.orthogonal(), (size, 4 * size))
        if self.steps == 1:  # Acting needs no loop, and the export to ONNX would fail on it.
            return lstm_step(kernel, stored, (inputs, forgets))

        def step(lstm_state: LSTMState, row: tuple[Array, LSTMState, Array, Array]) -> tuple[LSTMState, Array]:
            inputs, stored, forgets, has_forgotten = row
            lstm_state = jax.tree.map(partial(jnp.where, has_forgotten[:, None]), stored, lstm_state)
            return lstm_step(kernel, lstm_state, (inputs, forgets))

        by_step = jax.tree.map(lambda x: x.reshape(self.steps, -1, *x.shape[1:]), (inputs, stored, forgets))
        inputs, stored, forgets = by_step
        first = jax.tree.map(itemgetter(0), stored)
        lstm_state, outputs = lax.scan(step, first, (inputs, stored, forgets, jnp.roll(forgets, 1, axis=0)))
        return lstm_state, lax.collapse(outputs, 0, 2)


class LSTMState(NamedTuple):
    """An LSTM's recurrent state. Both fields are [envs, agents, lstm_size]."""

    cell: Array
    hidden: Array


def initial_lstm_state(args: Args, envs: "Envs", num_envs: int) -> LSTMState | None:
    zeros = jnp.zeros((num_envs, len(envs.names), args.lstm_size))
    return LSTMState(cell=zeros, hidden=zeros) if args.lstm_size else None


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


def embed(images: Array, scale: float) -> Array:
    """[..., height, width, channels] -> [..., 128]."""
    features = image_features(lax.collapse(images, 0, -3), scale)
    return nn.relu(dense(128)(features)).reshape(*images.shape[:-3], -1)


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


def make_network(args: Args, envs: "Envs") -> Agents:
    scales = envs.image_scales, envs.state_scales
    return Agents(envs.group_sizes, envs.has_number, args.hidden_sizes, args.central_critic, *scales)


# ---- One iteration: collect, then update ----


class Carried(NamedTuple):
    """What one rollout leaves for the next."""

    time_limit: TimeLimit
    waiting: Waiting


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    params: Any
    opt_state: optax.OptState
    key: Array
    normaliser: "Normaliser"
    buffer: Carried  # Only training needs it.


class Playing(NamedTuple):
    """What each environment takes from one step to the next."""

    env_state: EnvState
    lstm_states: dict  # the actor's and the critic's


def make_optimiser(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    # `flatten` is for speed: a few operations on one vector take the place of many on small arrays.
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate, eps=1e-5)))


def collect(
    args: Args, agents: Agents, envs: "Envs", state: TrainState, start: Playing, key: Array
) -> tuple[Playing, tuple[Transition, Episodes]]:
    """Play `num_steps` steps in every environment. After the last agent has left comes a step that only resets."""

    def play(playing: Playing, noise: Action) -> tuple[Playing, tuple[Transition, Episodes]]:
        now = playing.env_state
        valid = now.obs.acting & ~now.resetting[:, None]
        obs = state.normaliser.scale_obs(args, now.obs)
        # An agent forgets once it has left, and so only after its final observation has been valued.
        policy, value, lstm_states = agents.apply(state.params, obs, playing.lstm_states, forgets=~valid)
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
            valid=valid,
            lstm_states=playing.lstm_states,
        )
        return Playing(after, lstm_states), (transition, episodes)

    # One draw of random numbers for the whole rollout is far cheaper than one a step.
    return lax.scan(play, start, Policy.noise(key, (args.num_steps, args.num_envs), envs))


def update(
    args: Args, agents: Agents, state: TrainState, batch: tuple[Transition, Array, Array], remaining: Array, key: Array
) -> tuple[TrainState, Metrics]:
    """Run `update_epochs` epochs of gradient steps. `remaining` is the share of training left, from 1 towards 0."""
    learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    # A minibatch is some columns. An LSTM is unrolled over whole rollouts. Without one, each step is a column.
    count = len(jax.tree.leaves(batch)[0])
    steps, num_columns = (count // args.num_envs, args.num_envs) if args.lstm_size else (1, count)
    columns = jax.tree.map(lambda x: x.reshape(steps, num_columns, *x.shape[1:]), batch)

    def loss(params: Any, chosen: Array) -> tuple[Array, Metrics]:
        old, advantage, target = jax.tree.map(lambda x: lax.collapse(x[:, chosen], 0, 2), columns)
        policy, value, _ = agents.apply(params, old.obs, old.lstm_states, ~old.valid | old.terminated, steps)
        if args.norm_adv:
            advantage = jnp.hstack(list(map(standardise, agents.split(advantage), agents.split(old.valid))))
        return ppo_loss(args, policy, value, old, advantage, target, args.clip_coef)

    def descend(state: TrainState, chosen: Array) -> tuple[TrainState, Metrics]:
        grads, metrics = jax.grad(loss, has_aux=True)(state.params, chosen)
        change, opt_state = make_optimiser(args, learning_rate).update(grads, state.opt_state, state.params)
        return state._replace(params=optax.apply_updates(state.params, change), opt_state=opt_state), metrics

    def epoch(state: TrainState, key: Array) -> tuple[TrainState, Metrics]:
        left_over = num_columns % args.num_minibatches  # With the steps that waited, they may not divide evenly.
        minibatches = permutation(key, num_columns)[left_over:].reshape(args.num_minibatches, -1)
        return lax.scan(descend, state, minibatches)

    state, history = lax.scan(epoch, state, jax.random.split(key, args.update_epochs))
    return state, {tag: values.mean() for tag, values in history.items()} | {"charts/learning_rate": learning_rate}


def estimate_advantages(
    args: Args, agents: Agents, state: TrainState, rollout: Transition, end: Playing, episode_over: Array
) -> tuple[Transition, Array, Array, Carried]:
    """The steps to learn from, their values in the game's units, their advantages, and what is left for later."""
    mean, deviation = state.normaliser.value_scale(args)
    last_obs = end.env_state.obs
    waited = state.buffer.waiting.steps

    def critic(obs: Observation, lstm_states: dict) -> Array:
        _, value, _ = agents.apply(state.params, state.normaliser.scale_obs(args, obs), lstm_states, ~obs.acting)
        return value

    # The row after an agent's last step holds its final observation, so its value is the one to bootstrap from.
    obs = concatenate(rollout.obs, jax.tree.map(lambda x: x[None], last_obs))
    next_value = mean + deviation * jnp.vstack([rollout.value[1:], critic(last_obs, end.lstm_states)[None]])
    rollout = rollout._replace(reward=credit_late_rewards(rollout.reward, rollout.valid, args.gamma))

    # What a time limit is worth is paid with its step, which is then complete, and can wait like any last step.
    time_limit = state.buffer.time_limit.merge(rollout, jax.vmap(partial(critic_inputs, args))(obs), args.gamma)
    worth = jnp.where(rollout.truncated & args.bootstrap, time_limit.worth(next_value), 0.0)
    has_ended = rollout.terminated | rollout.truncated
    rollout = rollout._replace(reward=rollout.reward + args.gamma * worth, terminated=has_ended)

    # The steps that have waited go first, with today's values. They are last steps, so nothing follows them.
    closes = obs.acting[1:] | episode_over[..., None]
    steps, waits, waiting = state.buffer.waiting.join(rollout, closes, args.gamma)
    waited_value = jax.vmap(critic)(waited.obs, waited.lstm_states)
    steps = steps._replace(value=jnp.vstack([waited_value, rollout.value]))
    next_value = jnp.vstack([jnp.zeros_like(waited_value), next_value])
    value = mean + deviation * steps.value

    # A step that waits has no error yet, so the steps before it bootstrap from its value.
    known = steps._replace(value=value, reward=jnp.where(waits, value, steps.reward))
    advantage = gae(known, next_value, args.gamma, args.gae_lambda)
    return steps._replace(valid=steps.valid & ~waits), value, advantage, Carried(time_limit=time_limit, waiting=waiting)


def iterate(
    args: Args, agents: Agents, envs: "Envs", state: TrainState, start: Playing, remaining: Array
) -> tuple[TrainState, Playing, Episodes, Metrics]:
    """Play a rollout, estimate each agent's advantages, and learn from them."""
    key, collect_key, update_key = jax.random.split(state.key, 3)
    end, (rollout, episodes) = collect(args, agents, envs, state, start, collect_key)
    *estimates, carried = estimate_advantages(args, agents, state, rollout, end, episodes.over)
    old, value, advantage = jax.tree.map(lambda x: lax.collapse(x, 0, 2), estimates)
    target = value + advantage

    # The loss must see the observations as the policy did, so only the targets get the new moments at once.
    normaliser = state.normaliser.merge(old.obs, target, old.valid)
    mean, deviation = normaliser.value_scale(args)
    batch = old._replace(obs=state.normaliser.scale_obs(args, old.obs)), advantage, (target - mean) / deviation
    state = state._replace(key=key, normaliser=normaliser, buffer=carried)
    state, metrics = update(args, agents, state, batch, remaining, update_key)
    metrics["charts/time_limit_seen"] = carried.time_limit.is_seen().mean()
    metrics["losses/values"] = masked_mean(value, old.valid)
    metrics["losses/explained_variance"] = explained_variance(value, target, old.valid)
    return state, end, episodes, metrics


# ---- Environment ----


class Envs(GameEnvs):
    """One copy of the game per seed. An agent that is not acting is sent no action."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        super().__init__(args, seeds, with_state=args.central_critic)
        self.scale = action_scale(self.low, self.high)
        count = len(self.names)
        self.group_sizes = {"all": (count,), "team": tuple(self.teams.values()), "none": (1,) * count}[args.sharing]
        whole = "the global state" if self.has_state else "all observations, since the game has no global state"
        critic = f"also reads {whole}" if args.central_critic else "reads its own agent's observation alone"
        self.remarks = [*self.remarks, f"Agents for each network: {list(self.group_sizes)}. The critic {critic}."]
        own_scales = [picture_scales(layout.seen_space, tables=False) for layout in self.masks.values()]
        self.image_scales = tuple(map(max, zip_longest(*own_scales, fillvalue=0.0)))
        is_alike = all(scales == self.image_scales[: len(scales)] for scales in own_scales)
        require(
            is_alike, f"the agents' images have other ranges, up to {own_scales}: make them alike with --env-wrappers"
        )
        self.state_scales = picture_scales(self.observation_space[STATE], tables=False) if self.has_state else ()
        for x in [*self.first_obs.images, *self.first_obs.state_images]:
            self.remarks.append(f"An image of {x.shape[-3:]} goes through convolutions.")

    @staticmethod
    def flatten(space: Any, obs: Any) -> Array:
        """All but the images, as [envs, features]."""
        parts = parts_of(space, obs)
        flat = [flatten(part, x) for part, x in parts if not picture_scales(part, tables=False)]
        return jnp.hstack(flat) if flat else jnp.zeros((len(jax.tree.leaves(obs)[0]), 0))

    def observe(self, joint_obs: dict[str, Any]) -> Any:
        def images_in(space: Any, obs: Any) -> list[Array]:
            images, _, _ = sort_out_parts(space, obs)
            return images

        obs = super().observe(joint_obs)
        status = Status.of(joint_obs)
        own = [images_in(layout.seen_space, joint_obs[OBSERVATIONS][name]) for name, layout in self.masks.items()]
        no_image = jnp.zeros((len(obs.shown), 0, 0, 0), jnp.uint8)
        return Observation(
            **obs._asdict(),
            images=[by_agent(images, obs.shown) for images in zip_longest(*own, fillvalue=no_image)],
            state_images=images_in(self.observation_space[STATE], joint_obs[STATE]) if self.has_state else [],
            respawned=obs.acting & ((status.terminated != 0) | (status.truncated != 0)),
        )

    def step(self, handle: Any, action: Action) -> tuple[Any, Timestep]:
        return super().step(handle, self.join(action.discrete, self.scale.apply(action.continuous)))


# ---- Training and acting ----


def initialise(args: Args, agents: Agents, envs: Envs) -> tuple[TrainState, Playing]:
    lstm_states = dict.fromkeys(["actor", "critic"], initial_lstm_state(args, envs, len(envs.first_obs.acting)))
    check_rollout_fits(args, (envs.first_obs, lstm_states), args.num_steps)
    key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
    params = agents.init(init_key, envs.first_obs, lstm_states, ~envs.first_obs.acting)
    opt_state = make_optimiser(args, args.learning_rate).init(params)
    normaliser = Normaliser.initial(envs.first_obs)
    time_limit = TimeLimit.initial(critic_inputs(args, envs.first_obs))
    carried = Carried(time_limit=time_limit, waiting=Waiting.nobody(envs, lstm_states))
    state = TrainState(params=params, opt_state=opt_state, key=key, normaliser=normaliser, buffer=carried)
    return state, Playing(first_env_state(envs), lstm_states)


def train(args: Args) -> TrainState:
    """Train, resuming from the checkpoint in the run folder if there is one, and return the final state."""

    def blank_memory(num_envs: int) -> LSTMState | None:
        return initial_lstm_state(args, envs, num_envs)

    with TrainingRun(args, Envs, act, blank_memory) as run:
        envs = Envs(args, run.env_seeds(args.num_envs))
        agent = make_network(args, envs)
        state, playing = run.once(initialise, args, agent, envs)
        state = run.start(state, envs)
        playing = run.resume_envs(playing)
        has_images = bool(envs.image_scales or envs.state_scales)
        compiled_iterate = run.jit(iterate, args, agent, envs, convolutions=has_images)
        for remaining in run.iterations(args.batch_size):
            state, playing, episodes, metrics = compiled_iterate(state, playing, remaining)
            run.record(state, episodes, metrics, playing)
    return state


def act(
    args: Args, envs: Envs, state: TrainState, obs: Observation, key: Array, lstm_state: Any, resetting: Array
) -> tuple[Action, LSTMState | None]:
    """The agents' actions in an evaluation, which are sampled as in training, and the actors' next recurrent state."""
    obs = state.normaliser.scale_obs(args, obs)
    forgets = ~obs.acting | resetting[:, None]
    lstm_states = {"actor": lstm_state, "critic": lstm_state}  # Nothing reads what the critic makes of it.
    policy, _, lstm_states = make_network(args, envs).apply(state.params, obs, lstm_states, forgets)
    noise = Policy.noise(key, (len(resetting),), envs)
    return policy.sample(jax.tree.map(jnp.zeros_like, noise) if args.eval_greedy else noise), lstm_states["actor"]


if __name__ == "__main__":
    main(Args, train)
