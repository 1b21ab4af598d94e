"""Games of several agents, from PettingZoo or JaxMARL, as arrays with an axis for the agents."""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils.harness.backends import env_options
from cleanrl_utils.harness.envs import Outcome, Simulator, Timestep, VectorEnvs, with_info, with_logs
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import TaskArgs
from cleanrl_utils.harness.masks import ActionMask
from cleanrl_utils.harness.memory import check_rollouts_fit, size_in_bytes
from cleanrl_utils.harness.pictures import large_images
from cleanrl_utils.harness.python_envs import python_simulator
from cleanrl_utils.harness.simulators.games.jaxmarl import open_jaxmarl
from cleanrl_utils.harness.simulators.games.joint import OBSERVATIONS, STATE, Status, team_of
from cleanrl_utils.harness.simulators.games.pettingzoo import make_game
from cleanrl_utils.harness.simulators.jax.pool import task_simulator
from cleanrl_utils.harness.simulators.override import overridable
from cleanrl_utils.harness.spaces import flatten

FORMS = "my_module:make, for a function that returns a PettingZoo parallel environment, or jaxmarl/ID"


class Observation(NamedTuple):
    """All that the agents see. Those who have fewer features, parts or choices than others are padded."""

    features: Array  # [envs, agents, features], and 0 for an agent that is not `shown`
    allowed: Array  # [envs, agents, parts, choices], the action masks. A part that an agent lacks has one choice.
    acting: Array  # [envs, agents], who takes the next step
    shown: Array  # [envs, agents], who acts, or has a final observation to bootstrap from
    state: Array  # [envs, numbers], the global state. It is empty if there is none, or none was asked for.


@overridable
def open_games(args: TaskArgs, seeds: list[int], with_state: bool) -> Simulator:
    env_id = args.env_id
    is_listed = env_id.startswith("jaxmarl/")
    require(is_listed or ":" in env_id, f"--env-id takes {FORMS}. For one agent, as in {env_id}, use ppo_general.py")
    backend = args.env_backend if args.env_backend != "auto" else "jax" if is_listed else "gymnasium"
    require(backend != "envpool", "--env-backend takes gymnasium, subprocess or jax for a game, and not envpool")
    require(backend == "jax" or not is_listed, f"{env_id} runs on the backend jax alone")
    if backend == "jax":
        require(not args.env_wrappers, "--env-wrappers needs a PettingZoo game: wrap this one in my_module:make")
        open_task = partial(open_jaxmarl, env_id, args.env_kwargs, with_state)
        return task_simulator(f"{env_id} {args.env_kwargs} {with_state}", open_task, seeds)
    make = partial(make_game, env_id, env_options(args), args.env_wrappers, with_state, args.log_info)
    return python_simulator(make, seeds, args.log_info, backend == "subprocess", args.envs_per_process)


class GameEnvs(VectorEnvs):
    """A timestep's `reward`, `terminated` and `truncated` are [envs, agents]. An episode ends when all have left.

    The agents are in the order of `names`, in which the members of a team stand together.
    """

    video_fps = 8  # Many games last only a few dozen steps.

    def __init__(self, args: TaskArgs, seeds: list[int], with_state: bool) -> None:
        super().__init__(with_info(open_games(args, seeds, with_state), args.log_info))
        self.names = list(self.action_space.keys())
        self.teams = Counter(map(team_of, self.names))  # a team's name -> the number of its agents
        self.has_state = STATE in self.observation_space.keys()
        spaces = self.observation_space[OBSERVATIONS]
        source = self.simulator.mask_source
        self.masks = [ActionMask(spaces[name], self.action_space[name], bool(source)) for name in self.names]
        layouts = [mask.layout for mask in self.masks]
        self.num_parts = max(len(layout.choices) for layout in layouts)
        self.num_choices = max(max(layout.choices, default=1) for layout in layouts)
        # The continuous parts of the actions, each [agents, numbers].
        self.low = stack_padded([layout.low for layout in layouts], -1)
        self.high = stack_padded([layout.high for layout in layouts], 1)
        self.has_number = stack_padded([np.ones(len(layout.low), bool) for layout in layouts], False)
        self.remarks = self.describe()
        if self.backend != "none":  # as it is where a trained agent is loaded
            for fault, where in self.mask_faults(self.first_obs).items():
                require(not where.any(), f"{fault} in the first observation")
        self.first_obs = self.observe(self.first_obs)

    def describe(self) -> list[str]:
        teams = " and ".join(f"{count} of the team {team}" for team, count in self.teams.items())
        lines = [f"Agents: {teams}."]
        if keys := [mask.key for mask in self.masks if mask.key]:
            lines.append(f"The action masks come from {self.simulator.mask_source or f'obs[agent][{keys[0]!r}]'}.")
        if self.backend == "jax" and self.simulator.time_limit == np.inf:
            lines.append("This game has no `max_steps`, so every ending counts as a termination.")
        for shape in dict.fromkeys(large_images(self.observation_space)):
            lines.append(f"warning: this script flattens the image of {shape}. --env-wrappers can make it smaller.")
        return lines

    def mask_faults(self, joint_obs: dict[str, Any]) -> dict[str, Array]:
        """A message -> the copies in which it holds."""
        acting = Status.of(joint_obs).acting != 0
        return {
            f"for {name}, {fault}": where & acting[:, i]
            for i, (name, mask) in enumerate(zip(self.names, self.masks, strict=True))
            for fault, where in mask.faults(joint_obs[OBSERVATIONS][name]).items()
        }

    def observe(self, joint_obs: dict[str, Any]) -> Observation:
        status = Status.of(joint_obs)
        acting = jnp.asarray(status.acting) != 0
        shown = acting | (status.truncated != 0)
        own = [(mask, joint_obs[OBSERVATIONS][name]) for name, mask in zip(self.names, self.masks, strict=True)]
        features = [flatten(mask.seen_space, obs) for mask, obs in own]
        width = max(x.shape[1] for x in features)
        padded = jnp.stack([jnp.pad(x, [(0, 0), (0, width - x.shape[1])]) for x in features], axis=1)
        no_state = jnp.zeros((len(acting), 0))
        return Observation(
            features=jnp.where(shown[..., None], padded, 0.0),
            allowed=jnp.stack([self.allowed(mask, obs) for mask, obs in own], axis=1),
            acting=acting,
            shown=shown,
            state=flatten(self.observation_space[STATE], joint_obs[STATE]) if self.has_state else no_state,
        )

    def allowed(self, mask: ActionMask, obs: Any) -> Array:
        """[envs, parts, choices], for one agent."""
        own = mask.allowed(obs)
        _, parts, choices = own.shape
        only_first = (np.arange(self.num_parts)[:, None] >= parts) & (np.arange(self.num_choices) == 0)
        return jnp.pad(own, [(0, 0), (0, self.num_parts - parts), (0, self.num_choices - choices)]) | only_first

    def join(self, discrete: Array, continuous: Array) -> dict[str, Any]:
        """Each agent's action, from [envs, agents, parts] counted from 0, and [envs, agents, numbers] to be clipped."""
        layouts = [mask.layout for mask in self.masks]
        return {
            name: layout.join(discrete[:, i, : len(layout.choices)], continuous[:, i, : len(layout.low)])
            for i, (name, layout) in enumerate(zip(self.names, layouts, strict=True))
        }

    def timestep(self, outcome: Outcome) -> Timestep:
        status = Status.of(outcome.obs)
        returns = jnp.where(status.has_played != 0, status.returns, jnp.nan)
        agent_returns = {name: returns[:, i] for i, name in enumerate(self.names)}
        outcome = with_logs(outcome, faults=self.mask_faults(outcome.obs), agent_returns=agent_returns)
        joint = super().timestep(outcome)
        return joint._replace(
            obs=self.observe(outcome.obs),
            reward=status.reward,
            terminated=status.terminated != 0,
            truncated=status.truncated != 0,
        )


def stack_padded(rows: list[np.ndarray], fill: Any) -> np.ndarray:
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row)), constant_values=fill) for row in rows])


def check_rollout_fits(args: TaskArgs, first_obs: Observation, num_steps: int) -> None:
    """A rollout is held raw and standardised, and a central critic reads it again for each agent."""
    size = 3 * args.num_seeds * num_steps * size_in_bytes(first_obs)
    fix = "lower --num-envs or --num-steps, or make the observations smaller with --env-wrappers"
    check_rollouts_fit(0 if args.eval_only else size, "an iteration's observations", fix)
