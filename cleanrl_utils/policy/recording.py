"""Letting a trained agent play, and writing what its simulator showed, took and paid as a Minari data set."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.backends import open_simulator
from cleanrl_utils.harness.datasets import misfit
from cleanrl_utils.harness.simulators.envs import VectorEnvs
from cleanrl_utils.harness.simulators.minari import Episode
from cleanrl_utils.harness.simulators.python_env import seeded_globals
from cleanrl_utils.harness.simulators.simulator import Simulator
from cleanrl_utils.harness.simulators.spaces import float32_bounds, hidden_parts, is_real
from cleanrl_utils.harness.storage.args import ENV_FLAGS, TaskArgs, with_flags
from cleanrl_utils.harness.storage.catalogue import TASK_FLAGS, dataset_folder, is_dataset, library
from cleanrl_utils.harness.storage.experiment import read_config
from cleanrl_utils.harness.storage.spaces import Spaces
from cleanrl_utils.harness.system.errors import refusing, require
from cleanrl_utils.harness.training.dataset import action_scale
from cleanrl_utils.harness.training.evaluation import Evaluator
from cleanrl_utils.harness.training.loading import LoadedAgent
from cleanrl_utils.harness.training.policy import is_game

TRIAL_STEPS = 50


def open_simulator_of(agent: LoadedAgent, seed: int) -> Simulator:
    """One copy of the task that it was trained on, beneath the script's own preprocessing."""
    require(not is_game(agent), "this run has several agents, and a Minari data set has one")
    require(
        hasattr(agent.example_envs(), "simulator"),
        "this run's script opens its games itself, so they cannot be recorded",
    )
    with agent.own_modules():
        return agent.evaluator.open(agent.args, [seed]).simulator


def add_noise(space: Any, action: Array, noise: float, key: Array) -> Array:
    if isinstance(space, gym.spaces.Discrete):
        chance, choice = jax.random.uniform(key, (2,))
        return jnp.where(chance < noise, int(space.start) + (choice * int(space.n)).astype(int), action)
    require(is_real(space), f"--noise needs Discrete actions or a Box of real numbers, and not {space}")
    low, high = float32_bounds(space)
    noisy = action.ravel() + noise * action_scale(low, high).radius * jax.random.normal(key, low.shape)
    return noisy.clip(low, high).reshape(action.shape)


def play(
    agent: LoadedAgent, open_one: Callable, num_steps: int, noise: float, env_seed: int, policy_seed: int
) -> Iterator[Episode]:
    """Episodes of `num_steps` transitions in all, in the simulator that `open_one(agent, seed)` gives."""
    masks = agent.example_envs().masks
    require(not (noise and masks and masks.key), "--noise would take actions that this agent's masks forbid")

    def act(args: Any, envs: Any, state: Any, obs: Any, key: Array, *recurrence: Any) -> tuple[Any, Any]:
        key, noise_key = jax.random.split(key)
        action, memory = agent.decide(state, obs, key, *recurrence)
        return add_noise(agent.spaces.action, action, noise, noise_key) if noise else action, memory

    def joined(batches: list[Any]) -> Any:
        return jax.tree.map(lambda *rows: np.concatenate(rows), *batches)

    player = Evaluator(VectorEnvs, act, agent.evaluator.blank_memory)
    with seeded_globals(env_seed), closing(open_one(agent, env_seed)) as simulator:
        steps = player.steps(
            agent.args, VectorEnvs(simulator), jax.device_put(agent.state), policy_seed, lambda *both: both
        )
        observations = [simulator.first_obs]
        transitions = []
        for left in reversed(range(num_steps)):
            _, (action, timestep) = next(steps)
            observations.append(timestep.obs)
            transitions.append((action, timestep.reward))
            if timestep.episode_over or not left:
                yield Episode(joined(observations), *joined(transitions), bool(timestep.terminated))
                _, (_, timestep) = next(steps)  # This step only resets.
                observations = [timestep.obs]
                transitions = []


def describe_task(agent: LoadedAgent) -> dict[str, Any]:
    """The data set's spaces, and the metadata by which its environment can be opened again, if it can."""
    simulator = open_simulator_of(agent, seed=0)
    simulator.close()
    described = {"observation_space": simulator.observation_space, "action_space": simulator.action_space}
    args = agent.args
    if is_dataset(args.env_id):  # The agent has learned from one, and plays in its environment.
        environment = read_config(Path(args.run_dir))["dataset"]["environment"]
        if args.env_kwargs or args.env_wrappers:
            return described
        if "flags" in environment:
            return described | {TASK_FLAGS: environment["flags"]}
        return described | {"env_spec": json.dumps(environment["spec"])}
    if not (isinstance(args, TaskArgs) and flags_give_the_task(agent, simulator)):
        return described
    described[TASK_FLAGS] = {name: getattr(args, name) for name in ENV_FLAGS} | {"env_backend": simulator.backend}
    env_id = args.env_id.rpartition(":")[2]
    is_gymnasiums = simulator.backend != "jax" and not (simulator.backend == "envpool" and args.env_kwargs)
    if is_gymnasiums and not args.env_wrappers:  # For other programs, if Gymnasium can write it down.
        with suppress(gym.error.Error, ImportError, TypeError, ValueError), gym.make(env_id, **args.env_kwargs) as env:
            described["env_spec"] = env.spec.to_json()  # type: ignore[union-attr]
    return described


def flags_give_the_task(agent: LoadedAgent, own: Simulator) -> bool:
    """False if the script has wrappers or options of its own, which shows when the agent plays without them."""

    def open_plain(agent: LoadedAgent, seed: int) -> Simulator:
        args = with_flags(agent.args, _task=None, env_backend=own.backend)
        with agent.own_modules():
            return open_simulator(args, [seed], privileged=bool(hidden_parts(own.observation_space)))

    with closing(open_plain(agent, 0)) as plain:
        if misfit(plain, Spaces(own.observation_space, own.action_space)):
            return False
    if own.backend == "jax":  # A script cannot wrap it, and at most randomises its physics.
        return True
    trials = [list(play(agent, open_one, TRIAL_STEPS, 0, 0, 0)) for open_one in (open_simulator_of, open_plain)]
    return jax.tree.map(np.shape, trials[0]) == jax.tree.map(np.shape, trials[1]) and jax.tree.all(
        jax.tree.map(np.allclose, *trials)
    )


def as_buffer(episode: Episode) -> Any:
    is_last = np.arange(len(episode.reward)) == len(episode.reward) - 1
    return library().data_collector.EpisodeBuffer(
        observations=episode.obs,
        actions=episode.action,
        rewards=episode.reward,
        terminations=is_last & episode.terminated,
        truncations=is_last & (not episode.terminated),
    )


def write_dataset(dataset_id: str, episodes: Iterable[Episode], metadata: dict[str, Any]) -> None:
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
        with refusing(f"cannot make {folder}, as when another process has meanwhile", OSError):
            unfinished.rename(folder)
