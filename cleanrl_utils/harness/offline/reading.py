"""Reading a whole data set into arrays, of which no second copy is ever made."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from cleanrl_utils.harness.datasets import Dataset
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.memory import check_fits
from cleanrl_utils.harness.offline.catalogue import content_hash
from cleanrl_utils.harness.offline.episodes import Episode, continuous_bounds, count_features, flat_episode
from cleanrl_utils.harness.offline.source import Source, open_dataset, source_of
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.spaces import UNBOUNDED, action_scale
from cleanrl_utils.harness.storage.paths import run_folders
from cleanrl_utils.harness.storage.spaces import read_spaces

HELD_OUT_SHARE = 0.1  # of the episodes, where no environment can evaluate the agent
HELD_OUT_TRANSITIONS = 4096  # the most whose losses are logged
ALIGNMENT = 64  # bytes. On a CPU, JAX takes an array that is so aligned without copying it.
EPISODES_AT_ONCE = 100
BYTES_AT_ONCE = 2**20


def read_dataset(env_id: str, held_out_share: float | None) -> tuple[Dataset, dict[str, Any]]:
    """Its arrays, which are NumPy's, and its entry in a run's config.json."""
    stored = open_dataset(env_id)
    source = source_of(stored)
    require(stored.total_steps > 0, f"{env_id} has no transitions")
    size = stored.total_steps + stored.total_episodes
    low, high = continuous_bounds(env_id, source.action_space)
    numbers = count_features(source.observation_space) + max(len(low), 1) + 1
    what = f"{env_id}, with {stored.total_steps:,} transitions,"
    row_bytes = 4 * numbers + 2 + 2 * 4  # and two flags, and its place in `rows`, of which reading makes a copy
    check_fits(what, size * row_bytes, "write a data set with fewer of its episodes")
    dataset = blank_dataset(env_id, source.observation_space, source.action_space, size)
    dataset = fill(dataset, flat_episodes(env_id, stored, source), env_id)
    say_summary(env_id, dataset)
    dataset = hold_out(dataset, choose_held_out(len(dataset.lengths), held_out_share, source))
    record = {"environment": source.environment, "reference_scores": source.reference_scores}
    dataset = with_obs_moments(scale_unbounded_actions(dataset, low, high))
    return dataset, {"hash": content_hash(stored.storage.data_path.parent)} | record


def stand_in_dataset(args: RunArgs) -> Dataset:
    """Enough to build an agent that is not to be trained. Its checkpoint has all that it took from the data."""
    if args.eval_only and (spaces := read_spaces(run_folders(args)[0])):
        return blank_dataset(args.env_id, spaces.observation, spaces.action, size=4)
    source = source_of(open_dataset(args.env_id))
    return blank_dataset(args.env_id, source.observation_space, source.action_space, size=4)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def blank_dataset(env_id: str, observation_space: gym.Space, action_space: gym.Space, size: int) -> Dataset:
    """Zeros. Until it is filled, it claims two episodes of one step."""
    features = count_features(observation_space)
    low, high = continuous_bounds(env_id, action_space)
    return Dataset(
        obs=aligned_zeros((size, features), np.float32),
        action=aligned_zeros((size, len(low)), np.float32) if len(low) else aligned_zeros((size,), np.int32),
        reward=aligned_zeros((size,), np.float32),
        terminated=aligned_zeros((size,), bool),
        is_final=aligned_zeros((size,), bool),
        rows=np.array([0, 2], np.int32),
        held_out_rows=np.zeros(0, np.int32),
        returns=np.array([0, 1], np.float32),
        lengths=np.ones(2, np.int32),
        obs_mean=np.zeros(features, np.float32),
        obs_std=np.ones(features, np.float32),
        action_scale=action_scale(low, high),
    )


def flat_episodes(env_id: str, stored: Any, source: Source) -> Iterator[Episode]:
    # Minari opens the file anew for each batch. While it is open, HDF5 keeps some 20 kB for each episode that was read.
    batches = np.array_split(stored.episode_indices, math.ceil(stored.total_episodes / EPISODES_AT_ONCE) or 1)
    number = 0
    try:
        episodes = chain.from_iterable(map(stored.iterate_episodes, batches))
        for episode in tqdm(episodes, "reading", stored.total_episodes, leave=False, unit="episode", disable=None):
            if len(episode.rewards):
                yield flat_episode(episode, source.observation_space, source.action_space)
            number += 1
    except UserError as error:
        raise UserError(f"{env_id}, episode {number}: {error}") from None
    except (OSError, LookupError, ValueError, AssertionError) as error:
        raise UserError(f"{env_id}, episode {number}: Minari cannot read it: {error!r}") from error


def fill(dataset: Dataset, episodes: Iterator[Episode], env_id: str) -> Dataset:
    returns = []
    lengths = []
    start = 0
    for episode in episodes:
        final = start + len(episode.reward)
        require(final < len(dataset.obs), f"{env_id} has more steps than its metadata.json counts")
        dataset.obs[start : final + 1] = episode.obs
        dataset.action[start:final] = episode.action
        dataset.reward[start:final] = episode.reward
        dataset.terminated[final - 1] = episode.terminated
        dataset.is_final[final] = True
        returns.append(episode.reward.sum(dtype=float))
        lengths.append(len(episode.reward))
        start = final + 1
    require(lengths, f"{env_id} has no transitions")
    rows = np.arange(start, dtype=np.int32)[~dataset.is_final[:start]]
    return dataset._replace(rows=rows, returns=np.array(returns, np.float32), lengths=np.array(lengths, np.int32))


def say_summary(env_id: str, dataset: Dataset) -> None:
    returns = dataset.returns
    counts = f"{len(dataset.rows):,} transitions in {len(returns):,} episodes, of which {dataset.terminated.sum():,}"
    spread = f"{returns.mean():.2f} on average, from {returns.min():.2f} to {returns.max():.2f}"
    say(f"{env_id} has {counts} terminate. Their return is {spread}.")


def choose_held_out(num_episodes: int, share: float | None, source: Source) -> np.ndarray:
    """True for each episode that is not trained on. They are the same for every seed and every script."""
    if not source.environment:
        say("It has no environment, so there are no evaluations.")
    if share is None:
        share = 0 if source.environment or num_episodes == 1 else HELD_OUT_SHARE
    require(not share or num_episodes > 1, "--held-out-share needs a data set of at least two episodes")
    count = min(max(round(share * num_episodes), 1), num_episodes - 1) if share else 0
    if count:
        say(f"{count:,} of the episodes are held out, and the losses on them are logged under held_out/.")
    return np.random.RandomState(0).permutation(num_episodes) < count  # NumPy never changes this generator's stream.


def hold_out(dataset: Dataset, is_held_out: np.ndarray) -> Dataset:
    by_transition = np.repeat(is_held_out, dataset.lengths)
    return dataset._replace(
        rows=dataset.rows[~by_transition],
        held_out_rows=np.random.RandomState(0).permutation(dataset.rows[by_transition])[:HELD_OUT_TRANSITIONS],
        returns=dataset.returns[~is_held_out],
        lengths=dataset.lengths[~is_held_out],
    )


def in_chunks(dataset: Dataset) -> list[np.ndarray]:
    """The rows that are trained on."""
    return np.array_split(dataset.rows, min(len(dataset.rows), 1 + dataset.obs.nbytes // BYTES_AT_ONCE))


def with_obs_moments(dataset: Dataset) -> Dataset:
    chunks = in_chunks(dataset)
    mean = sum(dataset.obs[rows].sum(axis=0, dtype=float) for rows in chunks) / len(dataset.rows)
    variance = sum(np.square(dataset.obs[rows] - mean).sum(axis=0) for rows in chunks) / len(dataset.rows)
    return dataset._replace(obs_mean=np.float32(mean), obs_std=np.float32(np.sqrt(variance)))


def scale_unbounded_actions(dataset: Dataset, low: np.ndarray, high: np.ndarray) -> Dataset:
    if (np.abs([low, high]) < UNBOUNDED).all():
        return dataset
    chunks = in_chunks(dataset)
    low = np.where(low > -UNBOUNDED, low, np.min([dataset.action[rows].min(axis=0) for rows in chunks], axis=0))
    high = np.where(high < UNBOUNDED, high, np.max([dataset.action[rows].max(axis=0) for rows in chunks], axis=0))
    say(f"Where the actions have no bound, the data's extreme is taken: they span from {low} to {high}.")
    return dataset._replace(action_scale=action_scale(low, high))
