"""Opening Atari games, in EnvPool, ale-py or PettingZoo. The learner may see lives, and the logs show whole games."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym

from cleanrl_utils.harness.backends import env_options
from cleanrl_utils.harness.envs import Outcome, Simulator, Timestep, VectorEnvs, with_info
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.flags import RunArgs
from cleanrl_utils.harness.python_envs import python_simulator
from cleanrl_utils.harness.simulators.envpool import envpool_families, envpool_simulator
from cleanrl_utils.harness.simulators.override import overridable
from cleanrl_utils.harness.simulators.python.workers import OnEnvThread


class EnvPoolGames(VectorEnvs):
    """One game per seed, with EnvPool's own preprocessing. `--env-kwargs` overrides its `options`."""

    def __init__(self, args: RunArgs, seeds: list[int], on_host: bool = False, **options: Any) -> None:
        env_id = args.env_id.replace("NoFrameskip-v4", "-v5")  # The preprocessing is EnvPool's under either name.
        is_atari = envpool_families().get(env_id) == "envpool.atari"
        require(is_atari, f"{args.env_id} is none of EnvPool's Atari games, whose ids read like Breakout-v5")
        simulator = envpool_simulator(env_id, seeds, options | env_options(args), on_host)
        super().__init__(with_info(simulator, args.log_info))
        self.num_actions = int(self.action_space.n)

    def timestep(self, outcome: Outcome) -> Timestep:
        game_over = outcome.info["terminated"].astype(bool) | outcome.truncated  # `terminated` may mark a lost life.
        return super().timestep(outcome)._replace(raw_reward=outcome.info["reward"], episode_over=game_over)


@overridable
def ale_simulator(args: RunArgs, seeds: list[int], make_game: Callable[[str, dict[str, Any]], gym.Env]) -> Simulator:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or it prints a banner
    is_atari = args.env_id in gym.registry and "ale_py" in str(gym.registry[args.env_id].entry_point)
    require(is_atari, f"{args.env_id} is none of ale-py's games, such as PongNoFrameskip-v4 or ALE/Pong-v5")
    make = partial(make_game, args.env_id, env_options(args))
    try:
        return python_simulator(make, seeds, list(dict.fromkeys(["raw_reward", "game_over", *args.log_info])))
    except TypeError as error:
        if "keyword argument" not in str(error):  # a fault in the preprocessing
            raise
        raise UserError(f"Gymnasium cannot make {args.env_id}: {error}") from error


class AleGames(VectorEnvs):
    """One game per seed, from `make_game(env_id, kwargs)`. Its infos have the `raw_reward` and `game_over`."""

    def __init__(self, args: RunArgs, seeds: list[int], make_game: Callable[[str, dict[str, Any]], gym.Env]) -> None:
        super().__init__(with_info(ale_simulator(args, seeds, make_game), args.log_info))
        self.num_actions = int(self.action_space.n)

    def timestep(self, outcome: Outcome) -> Timestep:
        timestep = super().timestep(outcome)
        return timestep._replace(raw_reward=outcome.info["raw_reward"], episode_over=outcome.info["game_over"] > 0)


def open_game(args: RunArgs) -> Any:
    """PettingZoo's environment for two players, on the ROMs that come with ale-py."""
    try:
        import multi_agent_ale_py  # noqa: F401
        import pettingzoo
    except ModuleNotFoundError as error:
        raise UserError(f"{error}: pip install 'pettingzoo[atari]', or this package's extra `pettingzoo`") from error
    names = [name for name in pettingzoo.parallel_registry if name.startswith("atari/")]
    games = {name.removeprefix("atari/").replace("-", "_"): name for name in names}
    require(args.env_id in games, f"{args.env_id} is none of PettingZoo's Atari games: {', '.join(games)}")
    kwargs = {"auto_rom_install_path": Path(ale_py.__file__).parent, "render_mode": "rgb_array"} | args.env_kwargs
    try:
        env = OnEnvThread(partial(pettingzoo.make, "parallel", games[args.env_id], **kwargs))
    except (TypeError, AssertionError, OSError) as error:
        raise UserError(f"PettingZoo cannot make {args.env_id}: {error}") from error
    require(len(env.possible_agents) == 2, f"{args.env_id} has {len(env.possible_agents)} players, not 2")
    return env
