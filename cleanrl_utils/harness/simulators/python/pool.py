"""The copies of a Python environment, stepped as one."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.projects.imports import Module
from cleanrl_utils.harness.simulators.python.checks import BadObservation, stack_observations, unstack_actions
from cleanrl_utils.harness.simulators.python.env import ResettingEnv
from cleanrl_utils.harness.simulators.python.workers import ProcessWorkers, ThreadWorkers


class PythonPool(gym.vector.VectorEnv):
    """Gymnasium's own vector environments merge every `info`, which is slow, and fails if they differ in shape."""

    def __init__(
        self,
        workers: ThreadWorkers | ProcessWorkers,
        make: Callable[[], gym.Env],
        seeds: list[int],
        info_keys: Sequence[str],
    ) -> None:
        self.workers = workers
        self.info_keys = info_keys
        self.num_envs = len(seeds)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.steps = 0  # of all copies together
        self.holds_failures = False
        self.failure: BaseException | None = None
        try:
            workers.open(partial(ResettingEnv, make, info_keys), seeds)
            rows = self.call_with("reset", seeds)  # before the spaces are read, since a wrapper may then settle them
            (self.description,) = self.call_each("describe", (), [0])
            self.single_observation_space = self.description.observation_space
            self.single_action_space = self.description.action_space
            self.obs = self.stack_first(rows)
        except Exception:
            workers.close()
            raise
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)

    @property
    def envs(self) -> list[gym.Env]:
        if isinstance(self.workers, ProcessWorkers):
            raise UserError("the copies are in other processes: use envs.get_attr, envs.set_attr or envs.env_method")
        return [one.env for one in self.workers.copies]

    def call_with(self, method: str, values: Iterable) -> list:
        """A method of `ResettingEnv` on every copy, each with its own value."""
        return self.workers.call(method, [(index, (value,)) for index, value in enumerate(values)])

    def call_each(self, method: str, arguments: tuple, indices: Sequence[int] | None) -> list:
        """The same on the copies at `indices`, or on all, each with the same arguments."""
        every = range(self.num_envs)
        chosen = every if indices is None else np.ravel(indices).tolist()
        is_valid = all(type(index) is int and index in every for index in chosen)
        require(is_valid, f"`indices` takes whole numbers from 0 to {self.num_envs - 1}, not {indices}")
        return self.workers.call(method, [(index, arguments) for index in chosen])

    def stack_first(self, rows: list) -> Any:
        return stack_observations(self.single_observation_space, rows, [False] * len(rows), "the first observation")

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        seeds = [seed + i for i in range(self.num_envs)] if isinstance(seed, int) else seed or [None] * self.num_envs
        self.obs = self.stack_first(self.call_with("reset", seeds))
        return self.obs, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """While it `holds_failures`, every step from the first failure on is a time limit that pays 0.

        An exception that passed through compiled code would take the training state with it.
        """
        if not self.failure:
            try:
                return self.step_copies(actions)
            except BaseException as error:
                self.hold(error)
        zeros = np.zeros(self.num_envs)
        return self.obs, zeros, zeros > 0, zeros == 0, dict.fromkeys(self.info_keys, zeros)

    def hold(self, error: BaseException) -> None:
        """Keep the first failure for `raise_failure`, or raise it now."""
        if not self.holds_failures:
            raise error
        self.failure = self.failure or error

    def step_copies(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        answers = self.call_with("step", unstack_actions(self.single_action_space, actions))
        rows, rewards, terminated, truncated, infos = zip(*answers, strict=True)
        try:
            self.obs = stack_observations(self.single_observation_space, rows, terminated)
        except BadObservation as error:
            raise BadObservation(error.copy, f"{error}, at step {self.steps + error.copy + 1}") from None
        self.steps += self.num_envs
        info = dict(zip(self.info_keys, np.array(infos).T, strict=True)) if self.info_keys else {}
        return self.obs, np.array(rewards), np.array(terminated), np.array(truncated), info

    def close_extras(self, **_: Any) -> None:
        self.workers.close()


def hold_failures(pool: Any, step: int = 0) -> None:
    """From now on, what a Python environment raises waits for `raise_failure`. Its steps are counted from `step`."""
    if isinstance(pool, PythonPool):
        pool.holds_failures = True
        pool.steps = step


def raise_failure(pool: Any) -> None:
    if isinstance(pool, PythonPool) and pool.failure is not None:
        raise pool.failure


def modules_of(pool: Any) -> list[Module]:
    """The user's own that define a Python environment and its wrappers. In a process of its own, that is all."""
    if not isinstance(pool, PythonPool):
        return []
    (modules,) = pool.call_each("modules", (isinstance(pool.workers, ProcessWorkers),), [0])
    return modules
