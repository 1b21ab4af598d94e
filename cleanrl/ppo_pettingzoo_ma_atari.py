"""Proximal Policy Optimization (PPO) on two-player Atari games, with one policy that plays against itself.

Play a batch of steps, and estimate by how much each action beat the critic's expectation: its advantage. Then make
advantageous actions likelier, over a few epochs of minibatches. The loss stops rewarding a change once an action's
probability has moved by `clip_coef`, which keeps the policy near the one that gathered the data.

Papers: Schulman et al. 2017, https://arxiv.org/abs/1707.06347, and Terry et al. 2020, https://arxiv.org/abs/2009.09341

    python cleanrl/ppo_pettingzoo_ma_atari.py --env-id pong_v3

It differs from ppo_atari.py in its games. Each player counts as an environment, and sees which side it is on. The
returns of self-play add up to zero, so evaluations are played against random actions.
"""

import dataclasses
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from cleanrl_utils.harness.atari import open_game
from cleanrl_utils.harness.checks import check_batch, check_one_seed, check_range
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.convolutions import conv, in_chunks
from cleanrl_utils.harness.envs import EnvState, Episodes, Timestep, advance, first_env_state
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.loops import Metrics, scan_until
from cleanrl_utils.harness.python_envs import call_host
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.shuffling import permutation


@dataclasses.dataclass(frozen=True)
class Args(RunArgs):
    """Train a PPO agent on a two-player Atari game, against itself."""

    env_id: str = "pong_v3"  # one of PettingZoo's Atari games, such as surround_v2 or tennis_v3
    total_timesteps: int = 20_000_000  # the budget, summed over all environments
    num_envs: int = 16  # players side by side, two to a game
    num_steps: int = 128  # steps in each environment per iteration
    num_minibatches: int = 4  # gradient steps per epoch
    update_epochs: int = 4  # passes over each rollout
    learning_rate: float = 2.5e-4  # Adam's step size at the start
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: float = 0.99  # the discount
    gae_lambda: float = 0.95  # GAE's lambda, from one-step TD errors (0) to Monte Carlo returns (1)
    norm_adv: bool = True  # standardise the advantages within each minibatch
    clip_coef: float = 0.1  # the clip range: the loss rewards no probability ratio further than this from 1
    anneal_clip_coef: bool = False  # lower the clip range linearly to zero
    clip_vloss: bool = True  # clip the change of the value by the same range
    ent_coef: float = 0.01  # the weight of the entropy bonus
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.5  # gradients are clipped to this global norm
    target_kl: float | None = None  # skip an iteration's remaining epochs once approx_kl exceeds this

    eval_frequency: int = 1_000_000  # steps between evaluations; 0 for the final one alone

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 0, 1, "gamma", "gae_lambda")
        check_range(self, 0, math.inf, "learning_rate", "clip_coef", "vf_coef", "max_grad_norm", "target_kl")
        check_range(self, 1, 10_000, "update_epochs")
        check_batch(self)
        require(self.batch_size > self.num_minibatches or not self.norm_adv, "--norm-adv needs 2 samples a minibatch")
        require(self.num_envs % 2 == 0, "--num-envs counts players, and must be even")
        check_one_seed(self, "two players share each game")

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
    """Images [batch, planes, 84, 84] -> the policy and the critic's values [batch], from shared features."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> tuple[Policy, Array]:
        cnn = nn.Sequential([scale_frames, nature_cnn(Conv)])
        hidden = nn.relu(dense(512)(in_chunks(cnn, obs)))
        logits = dense(self.num_actions, gain=0.01)(hidden)
        return Policy(logits), dense(1, gain=1.0)(hidden)[:, 0]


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

    params: Any
    opt_state: optax.OptState
    key: Array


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


def update(
    args: Args, agent: Agent, state: TrainState, rollout: Transition, advantage: Array, remaining: Array, key: Array
) -> tuple[TrainState, Metrics]:
    """Run `update_epochs` epochs of gradient steps. `remaining` is the share of training left, from 1 towards 0."""
    learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    clip_coef = args.clip_coef * (remaining if args.anneal_clip_coef else 1.0)
    samples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (rollout, advantage))

    def loss(params: Any, rows: Array) -> tuple[Array, Metrics]:
        old, advantage = jax.tree.map(lambda x: x[rows], samples)
        policy, value = agent.apply(params, old.obs)
        target = old.value + advantage
        if args.norm_adv:
            advantage = standardise(advantage, old.valid)
        return ppo_loss(args, policy, value, old, advantage, target, clip_coef)

    def descend(state: TrainState, rows: Array) -> tuple[TrainState, Metrics]:
        grads, metrics = jax.grad(loss, has_aux=True)(state.params, rows)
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
    state, metrics = update(args, agent, state._replace(key=key), rollout, advantage, remaining, update_key)
    metrics["losses/values"] = masked_mean(rollout.value, rollout.valid)
    metrics["losses/explained_variance"] = explained_variance(rollout.value, rollout.value + advantage, rollout.valid)
    return state, env_state, episodes, metrics


# ---- Environment ----


class Match:
    """A game with its preprocessing. An observation is 4 frames of 84 x 84 and a plane for each side, as uint8."""

    SIZE = (84, 84)

    def __init__(self, env: Any, seed: int) -> None:
        self.env = env
        self.players = env.possible_agents
        self.reset(seed)

    def reset(self, seed: int | None = None) -> None:
        screens, _ = self.env.reset(seed=seed)
        self.frames = [self.shrink([screens[self.players[0]]])] * 4
        self.over = False

    def shrink(self, screens: list[np.ndarray]) -> np.ndarray:
        """Sprites flicker, so the last two screens are merged. The blue channel stands in for grey."""
        blue = np.max([screen[..., 2] for screen in screens[-2:]], axis=0)
        return cv2.resize(blue, self.SIZE, interpolation=cv2.INTER_AREA)

    def observe(self) -> Any:
        on = np.full_like(self.frames[0], 255)
        off = np.zeros_like(on)
        return np.array([[*self.frames, on, off], [*self.frames, off, on]])

    def step(self, actions: np.ndarray) -> Timestep:
        """Play 4 frames with both players' actions. A player who is out of the game waits for its end."""
        score: Any = np.zeros(2)
        truncated = False
        if self.over:
            self.reset()
        else:
            screens: list[np.ndarray] = []
            while len(screens) < 4 and not self.over:
                moves = {player: actions[self.players.index(player)] for player in self.env.agents}
                obs, rewards, terminations, truncations, _ = self.env.step(moves)
                screens.append(next(iter(obs.values())))
                score += [rewards.get(player, 0) for player in self.players]
                truncated = any(truncations.values()) and not all(terminations.values())
                self.over = truncated or all(terminations.values())
            self.frames = [*self.frames[1:], self.shrink(screens)]
        over: Any = np.full(2, self.over)
        return Timestep(
            obs=self.observe(),
            reward=score.clip(-1, 1),
            terminated=over & (not truncated),
            truncated=over & truncated,
            raw_reward=score,
            episode_over=over,
        )


class Envs:
    """One `Match` per seed. Row i is player i % 2 of game i // 2."""

    backend = "pettingzoo"
    handle = None

    def __init__(self, args: Args, seeds: list[int]) -> None:
        self.pool = ExitStack()  # which closes the games
        self.matches = [Match(self.pool.enter_context(closing(open_game(args))), seed) for seed in seeds]
        self.first_obs: Any = np.concatenate([match.observe() for match in self.matches])
        game = self.matches[0].env
        self.num_actions = int(game.action_space(game.possible_agents[0]).n)

    def step(self, handle: None, action: Array) -> tuple[None, Timestep]:
        return handle, call_host(self.host_step, self.first_obs, action)

    def host_step(self, action: np.ndarray) -> Timestep:
        timesteps = map(Match.step, self.matches, action.reshape(-1, 2))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *timesteps)

    def render(self) -> np.ndarray:
        return self.matches[0].env.render()


class EvaluationEnvs(Envs):
    """The games as the agent alone sees them. It plays the first side in even games, and the second in odd ones."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        super().__init__(args, seeds)
        games = np.arange(len(seeds))
        self.ours = 2 * games + games % 2
        self.both_obs = self.first_obs
        self.first_obs = self.both_obs[self.ours]

    def step(self, handle: None, action: Array) -> tuple[None, Timestep]:
        timestep = call_host(self.host_step, self.both_obs, action)
        return handle, jax.tree.map(lambda x: x[self.ours], timestep)


# ---- Training and acting ----


def initialise(args: Args, agent: Agent, envs: Envs) -> tuple[TrainState, EnvState]:
    key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
    params = agent.init(init_key, envs.first_obs)
    opt_state = make_optimiser(args, args.learning_rate).init(params)
    return TrainState(params=params, opt_state=opt_state, key=key), first_env_state(envs)


def train(args: Args) -> TrainState:
    """Train, resuming from the checkpoint in the run folder if there is one, and return the final state."""
    with TrainingRun(args, EvaluationEnvs, act_against_random) as run:
        envs = Envs(args, run.env_seeds(args.num_envs // 2))
        agent = make_network(args, envs)
        state, env_state = run.once(initialise, args, agent, envs)
        state = run.start(state, envs)
        compiled_iterate = run.jit(iterate, args, agent, envs, convolutions=True)
        for remaining in run.iterations(args.batch_size):
            state, env_state, episodes, metrics = compiled_iterate(state, env_state, remaining)
            run.record(state, episodes, metrics)
            log_each_side(run, episodes)
    return state


def log_each_side(run: TrainingRun, episodes: Episodes) -> None:
    first_step = run.step - episodes.over.size + 1
    returns = np.ravel(episodes.returns)
    lengths = np.ravel(episodes.lengths)
    for i in np.flatnonzero(episodes.over).tolist():
        side = f"player{i % 2}"
        totals = {f"charts/episodic_return-{side}": returns[i], f"charts/episodic_length-{side}": lengths[i]}
        run.log(first_step + i, totals)


def act(args: Args, envs: Envs, state: TrainState, obs: Array, key: Array) -> Array:
    """The agent's actions in an evaluation, which are sampled as in training."""
    policy, _ = make_network(args, envs).apply(state.params, obs)
    noise = Policy.noise(key, (len(obs), envs.num_actions))
    return policy.sample(jnp.zeros_like(noise) if args.eval_greedy else noise)


def act_against_random(args: Args, envs: EvaluationEnvs, state: TrainState, obs: Array, key: Array) -> Array:
    """The actions of both sides in an evaluation."""
    key, random_key = jax.random.split(key)
    actions = jax.random.randint(random_key, (2 * len(obs),), 0, envs.num_actions)
    return actions.at[envs.ours].set(act(args, envs, state, obs, key))


if __name__ == "__main__":
    main(Args, train)
