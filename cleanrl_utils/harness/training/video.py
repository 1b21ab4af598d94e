"""Recording an evaluation's episode."""

import json
import warnings
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.envs import EnvState
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.flags import RunArgs, environment_flag_names, for_evaluation
from cleanrl_utils.harness.simulators.jax.pool import state_of_copy
from cleanrl_utils.harness.storage.config import training_flags
from cleanrl_utils.harness.system.display import draw_without_display

STATES_AT_ONCE = 100  # Brax and Playground set up a renderer for each call.


def prepare_to_record() -> None:
    draw_without_display()
    warnings.filterwarnings("ignore", r"os.fork\(\) was called")  # The child at once becomes ffmpeg.


def check_can_draw(envs: Any) -> None:
    if envs.backend != "jax":
        require(envs.render() is not None, "--capture-video needs rgb_array rendering")
        return
    require(envs.simulator.draw, "this task cannot be recorded on video: give it a method `render`")
    envs.simulator.draw([state_of_copy(envs.handle, 0)])


class Recorder(ExitStack):
    """An MP4 of the copy at `index`."""

    def __init__(self, path: Path, envs: Any, index: int) -> None:
        import imageio.v2 as imageio  # Few runs need it.

        super().__init__()
        if envs.backend == "jax":
            check_can_draw(envs)
        path.parent.mkdir(exist_ok=True)
        self.file: Any = self.enter_context(
            imageio.get_writer(path, fps=getattr(envs, "video_fps", 30), macro_block_size=2)
        )
        self.envs = envs
        self.index = index
        self.states: list[Any] = []  # of a JAX task, which are yet to be drawn
        self.callback(self.draw_states)

    def add_frame(self, now: EnvState) -> None:
        if self.envs.backend != "jax":
            self.file.append_data(self.envs.render(self.index) if self.index else self.envs.render())
            return
        self.states.append(state_of_copy(now, self.index))
        if len(self.states) == STATES_AT_ONCE:
            self.draw_states()

    def draw_states(self) -> None:
        states, self.states = self.states, []
        for image in self.envs.simulator.draw(states) if states else []:
            self.file.append_data(image)


def video_path(args: RunArgs, folder: Path, step: int) -> Path:
    """A replay's video does not replace training's, and one of another environment or of greedy play has its own."""
    if not args.eval_only:
        return folder / f"videos/{step}.mp4"
    trained = training_flags(folder)
    played = for_evaluation(args)
    now = json.loads(json.dumps({name: getattr(played, name) for name in environment_flag_names(args)}))
    changes = {name: value for name, value in now.items() if value != trained.get(name, type(value)())}
    elsewhere = f"-{zlib.crc32(json.dumps(changes).encode()):08x}" if changes else ""
    return folder / f"videos/replay-{step}{'-greedy' if args.eval_greedy else ''}{elsewhere}.mp4"
