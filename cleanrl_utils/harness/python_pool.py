"""The copies of a Python environment, stepped as one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.harness.batching import BadObservation, stack_observations
from cleanrl_utils.harness.copies import Copy
from cleanrl_utils.harness.crews import ProcessCrew, ThreadCrew


class PythonPool(gym.vector.VectorEnv):
    """Gymnasium's own vector environments merge every `info`, which is slow, and fails if they differ in shape."""

    def __init__(
        self, crew: ThreadCrew | ProcessCrew, make: Callable[[], gym.Env], seeds: list[int], info_keys: Sequence[str]
    ) -> None:
        self.crew = crew
        self.info_keys = info_keys
        self.num_envs = len(seeds)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.steps = 0  # of all copies together
        self.holds_failures = False
        self.failure: BaseException | None = None
        try:
            crew.open(partial(Copy, make, info_keys), seeds)
            rows = crew.call_all("reset", seeds)  # before the spaces are read, since a wrapper may then settle them
            self.single_observation_space, self.single_action_space = crew.call_one("spaces", 0)
            self.obs = self.stack_first(rows)
        except Exception:
            crew.close()
            raise
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)

    @property
    def envs(self) -> list[gym.Env]:
        return [one.env for one in getattr(self.crew, "copies", [])]

    def stack_first(self, rows: list) -> Any:
        return stack_observations(self.single_observation_space, rows, [False] * len(rows), "the first observation")

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        seeds = [seed + i for i in range(self.num_envs)] if isinstance(seed, int) else seed or [None] * self.num_envs
        self.obs = self.stack_first(self.crew.call_all("reset", seeds))
        return self.obs, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """While it `holds_failures`, every step from the first failure on is a time limit that pays 0.

        An exception that passed through compiled code would take the training state with it.
        """
        if not self.failure:
            try:
                return self.step_copies(actions)
            except BaseException as error:
                if not self.holds_failures:
                    raise
                self.failure = error
        zeros = np.zeros(self.num_envs)
        return self.obs, zeros, zeros > 0, zeros == 0, dict.fromkeys(self.info_keys, zeros)

    def step_copies(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        answers = self.crew.call_all("step", np.array(actions, self.single_action_space.dtype))
        rows, rewards, terminated, truncated, infos = zip(*answers, strict=True)
        try:
            self.obs = stack_observations(self.single_observation_space, rows, terminated)
        except BadObservation as error:
            raise BadObservation(error.copy, f"{error}, at step {self.steps + error.copy + 1}") from None
        self.steps += self.num_envs
        info = dict(zip(self.info_keys, np.array(infos).T, strict=True)) if self.info_keys else {}
        return self.obs, np.array(rewards), np.array(terminated), np.array(truncated), info

    def close_extras(self, **_: Any) -> None:
        self.crew.close()


def hold_failures(pool: Any, step: int = 0) -> None:
    """From now on, what a Python environment raises waits for `raise_failure`. Its steps are counted from `step`."""
    if isinstance(pool, PythonPool):
        pool.holds_failures = True
        pool.steps = step


def has_failed(pool: Any) -> bool:
    return isinstance(pool, PythonPool) and pool.failure is not None


def raise_failure(pool: Any) -> None:
    if has_failed(pool):
        raise pool.failure
