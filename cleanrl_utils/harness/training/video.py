"""Recording an evaluation's episode."""

import copy
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.simulators.envs import simulator_of
from cleanrl_utils.harness.simulators.jax_pool import state_of_copy
from cleanrl_utils.harness.system.errors import require

FRAMES_AT_ONCE = 100  # Brax and Playground set up a renderer for each call.


def snapshot(envs: Any, env_state: Any, index: int) -> Any:
    """What the simulator draws one copy from."""
    if envs.backend == "jax":
        return state_of_copy(env_state, index)
    return copy.copy(envs.render(index) if index else envs.render())


def check_can_draw(envs: Any) -> None:
    (image,) = simulator_of(envs).draw([snapshot(envs, envs.handle, 0)])
    require(getattr(image, "ndim", 0) >= 2, "--capture-video needs rgb_array rendering, and `render` gives no image")


class Recorder(ExitStack):
    """An MP4 of the copy at `index`, from its first state on."""

    def __init__(self, path: Path, envs: Any, index: int) -> None:
        import imageio.v2 as imageio  # Few runs need it.

        super().__init__()
        check_can_draw(envs)
        path.parent.mkdir(exist_ok=True)
        writer: Any = imageio.get_writer(path, fps=getattr(envs, "video_fps", 30), macro_block_size=2)
        self.file = self.enter_context(writer)
        self.envs = envs
        self.index = index
        self.snapshots: list[Any] = []  # which are yet to be drawn
        self.callback(self.draw)
        self.add_frame(envs.handle)

    def add_frame(self, env_state: Any) -> None:
        if len(self.snapshots) == FRAMES_AT_ONCE:
            self.draw()
        self.snapshots.append(snapshot(self.envs, env_state, self.index))

    def draw(self) -> None:
        for image in simulator_of(self.envs).draw(self.snapshots):
            self.file.append_data(image)
        self.snapshots = []
