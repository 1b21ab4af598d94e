"""The released `Run`, which knew its script's `Envs` and `act`, on top of today's `TrainingRun`."""

from types import ModuleType
from typing import Any

from cleanrl_utils.harness.config import FORMAT, training_flags
from cleanrl_utils.harness.evaluation import Player
from cleanrl_utils.harness.flags import MAY_CHANGE
from cleanrl_utils.harness.procgen import LEVELS
from cleanrl_utils.harness.python_envs import called_back
from cleanrl_utils.harness.run import TrainingRun


def player_of(script: ModuleType) -> Player:
    """What the script's `train` evaluates."""
    if hasattr(script, "act_with_memory"):
        return Player(script.Envs, script.act_with_memory, script.Memory.blank)
    if hasattr(script, "act_against_random"):
        return Player(script.Duels, script.act_against_random)
    return Player(called_back(script.Envs) if hasattr(script, "collect_on_host") else script.Envs, script.act)


class OneSeedRun(TrainingRun):
    FORMAT = FORMAT
    MAY_CHANGE = MAY_CHANGE

    @property
    def checkpoint(self) -> Any:
        return self.folders[0].checkpoint

    @property
    def saved(self) -> dict[str, Any]:
        return self.folders[0].saved

    @property
    def recent(self) -> list[list[Any]]:
        return self.journals[0].recent if self.journals else self.saved["recent"]

    @property
    def result(self) -> dict[str, Any]:
        return self.journals[0].result

    def saved_flags(self) -> dict[str, Any]:
        return training_flags(self.dir)

    def match_or_write_config(self) -> None:
        self.folders[0].check(self.args)
        self.folders[0].describe(self.args)

    def write(self, **fields: Any) -> None:
        self.journals[0].events.write(**fields)

    def average(self, count: int) -> list[Any]:
        return self.journals[0].average(count)

    def evaluate(self, name: str, beside_training: bool = False) -> list[float]:  # type: ignore[override]
        super().evaluate(name, beside_training)
        return self.result.get("eval_returns", [])


def run_class(script: ModuleType, with_held_out: bool = False) -> type:
    class Run(OneSeedRun):
        SOURCE = script.Args.script.source

        def __init__(self, args: Any) -> None:
            has_unseen_levels = with_held_out and args.num_levels and args.start_level + args.num_levels < LEVELS
            super().__init__(args, *player_of(script), held_out=script.held_out(args) if has_unseen_levels else None)

    return Run
