"""Opening Atari games, in EnvPool, ale-py or PettingZoo. The learner may see lives, and the logs show whole games."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym

from cleanrl_utils.harness.simulators.envpool import EnvPoolSimulator, envpool_families
from cleanrl_utils.harness.simulators.envs import Timestep, VectorEnvs
from cleanrl_utils.harness.simulators.python_pool import PythonSimulator
from cleanrl_utils.harness.simulators.simulator import Outcome, Simulator
from cleanrl_utils.harness.simulators.task import Task, making
from cleanrl_utils.harness.storage.args import RunArgs
from cleanrl_utils.harness.system.errors import import_extra, require


class EnvPoolGames(VectorEnvs):
    """One game per seed, with EnvPool's own preprocessing. `--env-kwargs` overrides its `options`."""

    def __init__(self, args: RunArgs, seeds: list[int], on_host: bool = False, **options: Any) -> None:
        def open_games(task: Task, seeds: list[int]) -> Simulator:
            env_id = task.env_id.replace("NoFrameskip-v4", "-v5")  # The preprocessing is EnvPool's under either name.
            is_atari = envpool_families().get(env_id) == "envpool.atari"
            require(is_atari, f"{task.env_id} is none of EnvPool's Atari games, whose ids read like Breakout-v5")
            return EnvPoolSimulator(env_id, seeds, options | task.options, on_host=on_host)

        super().__init__(Task.of(args).open(open_games, seeds))
        self.num_actions = int(self.action_space.n)

    def timestep(self, outcome: Outcome) -> Timestep:
        game_over = outcome.info["terminated"].astype(bool) | outcome.truncated  # `terminated` may mark a lost life.
        return super().timestep(outcome)._replace(raw_reward=outcome.info["reward"], episode_over=game_over)


class AleGames(VectorEnvs):
    """One game per seed, from `make_game(env_id, kwargs)`. Its infos have the `raw_reward` and `game_over`."""

    def __init__(self, args: RunArgs, seeds: list[int], make_game: Callable[[str, dict[str, Any]], gym.Env]) -> None:
        def make(task: Task) -> gym.Env:
            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or it prints a banner
            is_atari = "ale_py" in str(getattr(gym.registry.get(task.env_id), "entry_point", ""))
            require(is_atari, f"{task.env_id} is none of ale-py's games, such as PongNoFrameskip-v4 or ALE/Pong-v5")
            with making(task.env_id):
                return make_game(task.env_id, task.options)

        adapter = partial(PythonSimulator, make=make, more_keys=["raw_reward", "game_over"])
        super().__init__(Task.of(args).open(adapter, seeds))
        self.num_actions = int(self.action_space.n)

    def timestep(self, outcome: Outcome) -> Timestep:
        timestep = super().timestep(outcome)
        return timestep._replace(raw_reward=outcome.info["raw_reward"], episode_over=outcome.info["game_over"] > 0)


def open_game(args: RunArgs) -> Any:
    """PettingZoo's environment for two players, on the ROMs that come with ale-py."""
    import_extra("multi_agent_ale_py", "pettingzoo", "'pettingzoo[atari]'")
    pettingzoo = import_extra("pettingzoo", "pettingzoo", "'pettingzoo[atari]'")
    kwargs = {"auto_rom_install_path": Path(ale_py.__file__).parent, "render_mode": "rgb_array"} | args.env_kwargs
    with making(args.env_id, pettingzoo.env_registry.exceptions.PettingZooRegistryError, AssertionError, OSError):
        env = pettingzoo.make("parallel", f"atari/{args.env_id}", **kwargs)
    require(len(env.possible_agents) == 2, f"{args.env_id} has {len(env.possible_agents)} players, not 2")
    return env
