"""Writing a Minari data set, which appears whole or not at all."""

import json
import tempfile
from collections.abc import Iterable
from contextlib import closing, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from cleanrl_utils.harness.backends import open_simulator
from cleanrl_utils.harness.envs import Simulator
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.flags import ENV_FLAGS, TaskArgs
from cleanrl_utils.harness.offline.catalogue import TASK_FLAGS, dataset_folder, is_dataset, library
from cleanrl_utils.harness.offline.environment import misfit
from cleanrl_utils.harness.simulators.python.global_seeds import seeded_globals
from cleanrl_utils.harness.simulators.python.hidden import PRIVILEGED, drop_hidden, seen_space
from cleanrl_utils.harness.storage.config import read_config
from cleanrl_utils.policy.episodes import Played, joined, open_simulator_of, play, stepper
from cleanrl_utils.policy.loading import LoadedAgent

TRIAL_STEPS = 50


def check_is_new(dataset_id: str) -> None:
    folder = dataset_folder(dataset_id)
    fix = f"choose another --dataset-id, or remove it by: minari delete {dataset_id}"
    require(not folder.exists(), f"{folder} exists already: {fix}")


def describe_task(agent: LoadedAgent) -> dict[str, Any]:
    """The data set's spaces, and the metadata by which its environment can be opened again, if it can."""
    simulator = open_simulator_of(agent, seed=0)
    simulator.pool.close()
    observations = simulator.pool.single_observation_space
    actions = simulator.pool.single_action_space
    described = {"observation_space": observations, "action_space": actions}
    args = agent.args
    if is_dataset(args.env_id):  # The agent has learned from one, and plays in its environment.
        return described | inherited_environment(args)
    if not isinstance(args, TaskArgs):  # Its script sets up the task in a way that no flag says.
        return described
    if not flags_give_the_task(agent, observations, simulator.backend):
        return described
    flags = {name: getattr(args, name) for name in ENV_FLAGS} | {"env_backend": simulator.backend}
    return described | {TASK_FLAGS: flags} | gymnasium_spec(args, simulator.backend)


def flags_give_the_task(agent: LoadedAgent, space: gym.Space, backend: str) -> bool:
    """False if the script has wrappers or options of its own, which shows when the agent's actions are played again."""
    trial = None  # A script cannot wrap a JAX task, and at most randomises its physics.
    if backend != "jax":
        with closing(play(agent, TRIAL_STEPS, noise=0, env_seed=0, policy_seed=0)) as episodes:
            trial = next(episodes)
    with seeded_globals(0), agent.own_modules():
        plain = open_simulator(agent.args, [0], prefer_gymnasium=backend == "gymnasium")
        with closing(plain.pool):
            fits = plain.backend == backend and not misfit(plain, seen_space(space, [PRIVILEGED]), agent.spaces.action)
            return fits and (trial is None or plays_alike(plain, trial, space))


def plays_alike(simulator: Simulator, played: Played, space: gym.Space) -> bool:
    step = stepper(simulator)
    outcomes = [step(jax.tree.map(itemgetter([t]), played.actions)) for t in range(len(played.rewards))]
    observations = joined([simulator.first_obs, *(outcome.obs for outcome in outcomes)])
    rewards = joined([outcome.reward for outcome in outcomes])
    expected = drop_hidden(space, [PRIVILEGED], played.observations), played.rewards
    return jax.tree.all(jax.tree.map(np.allclose, (observations, rewards), expected))


def inherited_environment(args: TaskArgs) -> dict[str, Any]:
    environment = read_config(Path(str(args.run_dir)))["dataset"]["environment"]
    if args.env_kwargs or args.env_wrappers:
        return {}
    if "flags" in environment:
        return {TASK_FLAGS: environment["flags"]}
    return {"env_spec": json.dumps(environment["spec"])}


def gymnasium_spec(args: TaskArgs, backend: str) -> dict[str, str]:
    """For other programs, if Gymnasium has the same task and can write it down."""
    env_id = args.env_id.rpartition(":")[2]
    has_own_options = backend == "envpool" and args.env_kwargs
    if backend != "jax" and env_id in gym.registry and not (args.env_wrappers or has_own_options):
        with suppress(gym.error.Error, ImportError, TypeError, ValueError), gym.make(env_id, **args.env_kwargs) as env:
            return {"env_spec": env.spec.to_json()} if env.spec else {}
    return {}


def as_buffer(episode: Played) -> Any:
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return library().data_collector.EpisodeBuffer(
        observations=episode.observations,
        actions=episode.actions,
        rewards=episode.rewards,
        terminations=is_last & episode.terminated,
        truncations=is_last & (not episode.terminated),
    )


def write_dataset(dataset_id: str, episodes: Iterable[Played], metadata: dict[str, Any]) -> Path:
    """Each episode is written as it comes. Minari's own call would leave half a data set behind if it were stopped."""
    minari = library()
    metadata = metadata | {"dataset_id": dataset_id, "minari_version": minari.__version__}
    spaces = metadata.pop("observation_space"), metadata.pop("action_space")
    folder = dataset_folder(dataset_id)
    with tempfile.TemporaryDirectory(prefix=".recording-", dir=minari.storage.get_dataset_path()) as temporary:
        unfinished = Path(temporary, "dataset")
        unfinished.mkdir()
        # JPEG would change the images.
        storage = minari.dataset.minari_storage.MinariStorage.new(unfinished / "data", *spaces, jpeg_encoding=False)
        storage.update_metadata(metadata)
        storage.update_episodes(map(as_buffer, episodes))
        namespace = dataset_id.rpartition("/")[0]
        if namespace and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
        try:
            unfinished.rename(folder)
        except OSError as error:
            raise UserError(f"cannot make {folder}, as when another process has meanwhile: {error}") from error
    return folder
