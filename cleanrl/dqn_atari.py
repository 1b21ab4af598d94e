"""Deep Q-Network (DQN) for Atari games.

A network learns what each action is worth: its reward, plus the worth of the best next action as judged by an older
copy, the target network. It trains on batches drawn from a replay buffer of the latest steps. The agent takes the best
action, or with a falling chance a random one.

To read the algorithm, start at `dqn_loss`, then `learn`.

Paper: Mnih et al. 2015, https://www.nature.com/articles/nature14236

    python cleanrl/dqn_atari.py --env-id Breakout-v5

It differs from dqn.py in its games, its convolutional network, and a replay buffer that holds each frame once. At 7 GB
that buffer is left out of the checkpoint, so a resumed run refills it before it learns again.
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
import psutil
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
    """Train a DQN agent on an Atari game."""

    env_id: str = "BreakoutNoFrameskip-v4"  # an Atari game; EnvPool plays it as Breakout-v5
    env_kwargs: JsonObject = dataclasses.field(default_factory=dict, hash=False)  # EnvPool's options for the game
    seed: int = 1  # decides the weights, the actions and the environments' seeds
    total_timesteps: int = 10_000_000  # the budget, summed over all environments
    num_envs: int = 1  # environments played side by side; the frequencies count the steps of all
    num_steps: int = 100  # steps in each environment per iteration, which is one point of the logs
    buffer_size: int = 1_000_000  # the most transitions that the replay buffer holds
    batch_size: int = 32  # transitions per gradient step
    learning_starts: int = 80_000  # steps before the first update
    learning_rate: float = 1e-4  # Adam's step size
    gamma: float = 0.99  # the discount
    train_frequency: int = 4  # steps between updates
    target_network_frequency: int = 1_000  # steps between moves of the target network
    tau: float = 1.0  # the share of the way that it then moves towards the network
    start_e: float = 1.0  # epsilon, the chance of a random action, at the start
    end_e: float = 0.01  # epsilon at its lowest, and in evaluations
    exploration_fraction: float = 0.1  # the share of the budget over which epsilon falls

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
        check_range(self, 1, 2**31 - 1, "train_frequency", "target_network_frequency")
        check_replay_args(self, self.train_frequency)
        check_range(self, 0, 1, "tau", "start_e", "end_e")
        check_range(self, 0, math.inf, "learning_rate", "exploration_fraction")
        check_range(self, 2 * self.num_envs, math.inf, "buffer_size")  # Every second row may only reset its game.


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
    """One game per seed, with a `step` that can be jitted. An observation is 4 grey frames of 84 x 84, as uint8."""

    backend = "envpool"

    def __init__(self, args: Args, seeds: list[int]) -> None:
        env_id = args.env_id.replace("NoFrameskip-v4", "-v5")  # The preprocessing is EnvPool's under either name.
        is_atari = env_id in envpool.list_all_envs() and "Atari" in type(envpool.make_spec(env_id)).__name__
        require(is_atari, f"{args.env_id} is none of EnvPool's Atari games, whose ids read like Breakout-v5")
        kwargs = args.env_kwargs | ({"render_mode": "rgb_array"} if args.capture_video else {})
        kwargs = {"episodic_life": True, "reward_clip": True} | kwargs
        self.pool, self.first_obs, self.handle, self.raw_step = open_envpool(env_id, seeds, kwargs)
        require(self.first_obs.shape[1] == 4, "the replay buffer holds stacks of 4 grey frames: check --env-kwargs")
        self.num_actions = int(self.pool.single_action_space.n)

    def step(self, handle: Any, action: Array) -> tuple[Any, Timestep]:
        handle, (obs, reward, terminated, truncated, info) = self.raw_step(handle, action)
        game_over = info["terminated"].astype(bool) | truncated  # `terminated` itself marks every lost life
        return handle, Timestep(obs, reward, terminated, truncated, info["reward"], game_over)

    def render(self) -> np.ndarray:
        return self.pool.render([0])[0]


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


# ---- Networks ----


class NatureQNetwork(nn.Module):
    """Frames [batch, 4, 84, 84] -> the value of each action [batch, actions]."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        x = jnp.moveaxis(obs, 1, -1) / 255
        for features, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            x = nn.relu(UniformConv(features, size, stride)(x))
        return linear(self.num_actions, nn.relu(linear(512, x.reshape(len(x), -1))))


def linear(features: int, x: Array) -> Array:
    """A dense layer that starts like PyTorch's, as in the published runs. Flax's weights have 3 times the variance."""
    limit = x.shape[-1] ** -0.5
    uniform = partial(jax.random.uniform, minval=-limit, maxval=limit)
    return nn.Dense(features, kernel_init=uniform, bias_init=uniform)(x)


class UniformConv(nn.Module):
    """A square convolution without padding, which starts like PyTorch's."""

    features: int
    size: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        limit = (self.size**2 * x.shape[-1]) ** -0.5
        uniform = partial(jax.random.uniform, minval=-limit, maxval=limit)
        kernel = self.param("kernel", uniform, (self.size, self.size, x.shape[-1], self.features))
        bias = self.param("bias", uniform, (self.features,))
        # On a CPU, the plain gradient is over 10 times slower in a compiled loop.
        return (cpu_convolve if jax.default_backend() == "cpu" else convolve)(x, kernel, self.stride) + bias


def convolve(x: Array, kernel: Array, stride: int, padding: Any = "VALID", dilation: int = 1) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, (dilation, dilation), layout)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def cpu_convolve(x: Array, kernel: Array, stride: int) -> Array:
    """`convolve`, with both gradients computed as convolutions in the one layout that XLA runs fast on a CPU."""
    return convolve(x, kernel, stride)


def convolve_gradients(stride: int, inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    keep = lax.optimization_barrier  # or XLA would fold the transposes back into a slow layout
    size, _, channels, features = kernel.shape
    # For the kernel, the batch takes the place of the channels.
    images, filters = keep((x.swapaxes(0, 3), dy.transpose(1, 2, 0, 3)))
    dkernel = keep(convolve(images, filters, 1, dilation=stride))
    # For the input, each stride x stride block of pixels counts as one deep pixel, so no work is spent on gaps.
    taps = math.ceil(size / stride)
    blocks = jnp.pad(kernel, [(0, taps * stride - size)] * 2 + [(0, 0)] * 2).reshape(taps, stride, taps, -1, features)
    flipped = blocks[::-1, :, ::-1].transpose(0, 2, 4, 1, 3).reshape(taps, taps, features, -1)
    dx = convolve(dy, keep(flipped), 1, [(taps - 1, taps - 1)] * 2)
    dx = dx.reshape(*dx.shape[:3], stride, -1).swapaxes(2, 3).reshape(len(x), dx.shape[1] * stride, -1, channels)
    dx = lax.pad(dx, 0.0, [(0, wanted - got, 0) for wanted, got in zip(x.shape, dx.shape, strict=True)])
    return dx, dkernel.transpose(1, 2, 0, 3)[:size, :size]


cpu_convolve.defvjp(lambda x, kernel, stride: (convolve(x, kernel, stride), (x, kernel)), convolve_gradients)


def jit_convolutions(f: Callable, **kwargs: Any) -> Callable:
    """`jax.jit`, leaving a CPU's convolutions to Eigen. XLA's other library, YNNPACK, is slower at these sizes."""
    uses = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    options = {"xla_cpu_experimental_ynn_fusion_type": uses} if jax.default_backend() == "cpu" else {}
    return jax.jit(f, compiler_options=options, **kwargs)


# ---- State ----

Metrics = dict[str, Array]  # TensorBoard tag -> number
Totals = dict[str, Array]  # TensorBoard tag -> [the sum of its numbers, how many they are]


class Weights(NamedTuple):
    """Parameters with their optimiser, and the target network that follows them if they have one."""

    params: Any
    target: Any
    opt_state: optax.OptState

    @staticmethod
    def initial(params: Any, has_target: bool = True) -> "Weights":
        return Weights(params, params if has_target else None, optax.scale_by_adam().init(params))

    def descend(self, grads: Any, learning_rate: float, eps: float = 1e-8) -> "Weights":
        """One step of Adam."""
        direction, opt_state = optax.scale_by_adam(eps=eps).update(grads, self.opt_state)
        return Weights(optax.tree.add_scale(self.params, -learning_rate, direction), self.target, opt_state)

    def move_target(self, tau: Array | float) -> "Weights":
        return self._replace(target=optax.incremental_update(self.params, self.target, tau))


class Experience(NamedTuple):
    """Transitions. Every field is [rows, ...]."""

    obs: Array
    action: Array
    reward: Array
    next_obs: Array  # at an episode's end, its true final observation
    terminated: Array


class FrameBuffer(NamedTuple):
    """The latest steps, in a ring on the device. Each field but the last is [rows, envs, ...].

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
        check_memory(math.prod(shape) * (obs[0, 0].size + 14), copies=1)
        frame, zeros = jnp.zeros(shape + obs.shape[2:], obs.dtype), partial(jnp.zeros, shape)
        return FrameBuffer(frame, zeros(int), zeros(int), zeros(float), zeros(bool), zeros(bool), jnp.int32(0))

    def add(self, new: Experience, valid: Array) -> "FrameBuffer":
        row, next_row = self.added % len(self.frame), (self.added + 1) % len(self.frame)
        same_game = jnp.all(new.next_obs[:, :-1] == new.obs[:, 1:], axis=(1, 2, 3))
        return FrameBuffer(
            self.frame.at[row].set(new.obs[:, -1]).at[next_row].set(new.next_obs[:, -1]),
            self.earlier.at[next_row].set(jnp.where(same_game, jnp.minimum(self.earlier[row] + 1, 3), 0)),
            self.action.at[row].set(new.action),
            self.reward.at[row].set(new.reward),
            self.terminated.at[row].set(new.terminated),
            self.valid.at[row].set(valid),
            self.added + 1,
        )

    def stack(self, row: Array, env: Array) -> Array:
        """The observations of these [batch] rows and environments."""
        rows = len(self.frame)
        back = jnp.minimum(jnp.array([3, 2, 1, 0]), self.earlier[row % rows, env][:, None])
        return self.frame[(row[:, None] - back) % rows, env[:, None]]

    def sample(self, key: Array, count: int) -> Experience:
        """Transitions drawn uniformly. A draw that hits a reset step is made again."""
        rows, envs = self.valid.shape

        def draw(attempt: Array | int) -> Array:
            oldest = jnp.maximum(self.added - (rows - 4), 0)
            slots = jax.random.randint(jax.random.fold_in(key, attempt), (count,), oldest * envs, self.added * envs)
            return slots % (rows * envs)

        def redraw(carry: tuple[Any, Array]) -> tuple[Any, Array]:
            attempt, slots = carry
            return attempt + 1, jnp.where(self.valid.ravel()[slots], slots, draw(attempt))

        _, slots = lax.while_loop(lambda carry: ~self.valid.ravel()[carry[1]].all(), redraw, (1, draw(0)))
        row, env = jnp.divmod(slots, envs)
        obs, next_obs = self.stack(row, env), self.stack(row + 1, env)
        return Experience(obs, self.action[row, env], self.reward[row, env], next_obs, self.terminated[row, env])


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    q: Weights
    key: Array  # never changes: each iteration folds its first step into it
    buffer: Any = None  # a FrameBuffer within an iteration, and None in the checkpoint

    @staticmethod
    def initial(args: Args, network: nn.Module, obs: Array) -> "TrainState":
        key, init_key = jax.random.split(jax.random.PRNGKey(args.seed))
        return TrainState(Weights.initial(network.init(init_key, obs)), key)


class EnvState(NamedTuple):
    """Where play stands between two steps. The arrays are [envs, ...]."""

    handle: Any  # handed from step to step, so that XLA keeps them in order
    obs: Array
    resetting: Array  # the last step ended an episode, so the next one only resets
    episode_return: Array
    episode_length: Array


class Episodes(NamedTuple):
    """The running totals after each step of a rollout, [steps, envs]. Where `over` is true they are an episode's."""

    over: Array
    returns: Array
    lengths: Array


# ---- Mathematics ----


def td_target(reward: Array, terminated: Array, next_value: Array | np.ndarray, gamma: float) -> Array:
    """The one-step target for the value of an action, element by element."""
    # A time limit is not a termination: the task goes on, so the final observation's value still counts.
    return reward + gamma * jnp.where(terminated, 0.0, next_value)


def dqn_loss(
    params: Any, target_params: Any, args: Args, network: nn.Module, batch: Experience
) -> tuple[Array, Metrics]:
    """The mean squared error of the values of the actions taken, and what to log."""
    next_value = network.apply(target_params, batch.next_obs).max(axis=1)
    target = td_target(batch.reward, batch.terminated, next_value, args.gamma)
    q = network.apply(params, batch.obs)[jnp.arange(len(target)), batch.action]
    loss = jnp.mean((q - target) ** 2)
    return loss, {"losses/td_loss": loss, "losses/q_values": q.mean()}


def epsilon_at(args: Args, step: Array) -> Array:
    """The chance of a random action, which falls in a straight line from `start_e` to `end_e` and stays there."""
    progress = jnp.minimum(step / max(args.exploration_fraction * args.total_timesteps, 1), 1)
    return args.start_e + progress * (args.end_e - args.start_e)


def epsilon_greedy(q: Array, epsilon: Array | float, dice: Array) -> Array:
    """The best action by `q` [batch, actions], or with chance `epsilon` any. `dice` is [batch, 2] random uint32."""
    random_action = (dice[:, 1] % q.shape[1]).astype(int)
    return jnp.where(dice[:, 0] / 2.0**32 < epsilon, random_action, q.argmax(axis=1))


# ---- Learning ----


def learn(args: Args, network: nn.Module, state: TrainState, step: Array, key: Array) -> tuple[TrainState, Totals]:
    """What is due after one step of one environment."""

    def update(state: TrainState, i: Array) -> tuple[TrainState, Metrics]:
        batch = state.buffer.sample(jax.random.fold_in(key, i), args.batch_size)
        grads, metrics = jax.grad(dqn_loss, has_aux=True)(state.q.params, state.q.target, args, network, batch)
        return state._replace(q=state.q.descend(grads, args.learning_rate)), metrics

    def move_target(state: TrainState, _: Array) -> tuple[TrainState, Metrics]:
        return state._replace(q=state.q.move_target(args.tau)), {}

    ready = state.buffer.added * args.num_envs > args.learning_starts  # A resumed run has to refill its buffer first.
    state, totals = repeat(ready & (step % args.train_frequency == 0), update, state)
    return repeat(ready & (step % args.target_network_frequency == 0), move_target, state)[0], totals


def repeat(times: Array, update: Callable, state: TrainState) -> tuple[TrainState, Totals]:
    """`state, metrics = update(state, i)` for i in range(times), and the metrics' totals. `times` may be a bool."""
    update = jax.jit(update)  # so that it is traced once

    def once(i: Array, carry: tuple[TrainState, Totals]) -> tuple[TrainState, Totals]:
        state, metrics = update(carry[0], i)
        # An inner `repeat` gives totals already.
        return state, {tag: carry[1][tag] + (x if x.ndim else jnp.stack([x, 1])) for tag, x in metrics.items()}

    # A loop changes the weights in place, where `lax.cond` may copy them.
    tags = jax.eval_shape(update, state, jnp.int32(0))[1]
    return lax.fori_loop(jnp.int32(0), times.astype(int), once, (state, dict.fromkeys(tags, jnp.zeros(2))))


# ---- One iteration: act, remember and learn, step by step ----


def explore(args: Args, network: nn.Module, state: TrainState, obs: Array, steps: Array, keys: Array) -> Array:
    """The actions for training. There is a step and a key for each environment."""
    # A fresh key is two random numbers already. Drawing others from it would slow a small network by a quarter.
    return epsilon_greedy(network.apply(state.q.params, obs), epsilon_at(args, steps), dice=keys)


def play_and_learn(
    args: Args, network: nn.Module, envs: Envs, state: TrainState, env_state: EnvState, first_step: Array
) -> tuple[TrainState, EnvState, Episodes, Totals]:
    """Play `num_steps` steps in every environment. After `learning_starts`, each step of each calls `learn`."""

    def advance(carry: tuple[TrainState, EnvState], row: tuple[Array, Array]) -> tuple[Any, Any]:
        (state, now), (steps, keys) = carry, row
        action = explore(args, network, state, now.obs, steps, keys)
        handle, (obs, reward, terminated, truncated, raw_reward, over) = envs.step(now.handle, action)
        valid = ~now.resetting
        state = state._replace(buffer=state.buffer.add(Experience(now.obs, action, reward, obs, terminated), valid))

        def learn_once(state: TrainState, i: Array) -> tuple[TrainState, Metrics]:
            step = jnp.maximum(steps[0], args.learning_starts + 1) + i
            return learn(args, network, state, step, learn_keys[step - first_step])

        state, totals = repeat(jnp.sum(steps > args.learning_starts), learn_once, state)
        episodes = Episodes(over, now.episode_return + raw_reward, now.episode_length + valid)
        after = EnvState(handle, obs, terminated | truncated, episodes.returns * ~over, episodes.lengths * ~over)
        return (state, after), (episodes, totals)

    steps = first_step + jnp.arange(args.num_steps * args.num_envs).reshape(args.num_steps, args.num_envs)
    play_key, learn_key = jax.random.split(jax.random.fold_in(state.key, first_step))
    play_keys, learn_keys = jax.random.split(play_key, steps.shape), jax.random.split(learn_key, steps.size)
    (state, env_state), (episodes, totals) = lax.scan(advance, (state, env_state), (steps, play_keys))
    return state, env_state, episodes, {tag: x.sum(axis=0) for tag, x in totals.items()}


def means(totals: Totals) -> Metrics:
    """What to log. A loss is left out if no update has computed it."""
    return {tag: total / count for tag, (total, count) in jax.device_get(totals).items() if count}


# ---- Training and evaluation ----


def begin(args: Args, network: nn.Module, envs: Envs) -> tuple[TrainState, EnvState]:
    zeros = jnp.zeros(args.num_envs)
    env_state = EnvState(envs.handle, envs.first_obs, zeros.astype(bool), zeros, zeros.astype(int))
    return TrainState.initial(args, network, envs.first_obs), env_state


def run_once(f: Callable[[], Any]) -> Any:
    """`f()`, compiled in one piece but without optimisation, which would take longer than it saves."""
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})()


def train(args: Args) -> TrainState:
    """Train, or carry on from the checkpoint in the run folder, and return the final state."""
    with Run(args) as run:
        envs = Envs(args, env_seeds(args.seed, "train", run.step, args.num_envs))
        network = NatureQNetwork(envs.num_actions)
        state, env_state = run_once(partial(begin, args, network, envs))
        buffer = None if args.eval_only else FrameBuffer.empty(args, envs.first_obs)
        state, first_step = run.start(state, envs), run.step
        # The state is donated, so that the buffer is changed in place and not copied.
        compiled = jit_convolutions(partial(play_and_learn, args, network, envs), donate_argnums=0)
        for _ in run.iterations(args.num_steps * args.num_envs):
            if run.step == first_step > 0:
                tqdm.write(f"Refilling the replay buffer: no updates until step {run.step + args.learning_starts}.")
            state, env_state, episodes, totals = compiled(state._replace(buffer=buffer), env_state, run.step)
            state, buffer = state._replace(buffer=None), state.buffer
            run.record(state, episodes, means(totals))
    return state


def act(args: Args, envs: Envs, state: TrainState, obs: Array, key: Array) -> Array:
    """The agent's actions in an evaluation, which are random with chance `end_e`."""
    q = NatureQNetwork(envs.num_actions).apply(state.q.params, obs)
    return epsilon_greedy(q, args.end_e, jax.random.bits(key, (len(obs), 2)))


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


def check_replay_args(args: Args, train_frequency: int = 1) -> None:
    check_range(args, 0, 1, "gamma")
    check_range(args, 1, math.inf, "num_envs", "num_steps", "batch_size")
    check_range(args, args.num_envs, math.inf, "buffer_size")
    check_range(args, 0, math.inf, "learning_starts")
    check_range(args, 1, 2**31 - 1, "total_timesteps")  # Compiled code counts steps in 32 bits.
    first_update = (args.learning_starts // train_frequency + 1) * train_frequency
    per_iteration = args.num_envs * args.num_steps
    least = per_iteration * (first_update // per_iteration + 1)
    reason = f"since the first update after --learning-starts {args.learning_starts} is at step {first_update}"
    require(args.total_timesteps >= least, f"--total-timesteps must be at least {least}, {reason}")


def check_memory(buffer_bytes: int, copies: int) -> None:
    """Refuse a replay buffer that cannot fit: once on the device, and this many times in the machine's memory."""
    limits = [("this machine", buffer_bytes * copies, psutil.virtual_memory().total)]
    if stats := jax.devices()[0].memory_stats():  # A CPU has none.
        limits.append(("the device", buffer_bytes, stats["bytes_limit"]))
    for place, needed, size in limits:
        message = f"the replay buffer takes {buffer_bytes / 1e9:,.1f} GB and needs {needed / 1e9:,.1f} GB on {place}"
        require(needed <= size, f"{message}, which has {size / 1e9:,.1f} GB: lower --buffer-size")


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
