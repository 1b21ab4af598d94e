"""Making a finished run ready for the Hugging Face Hub."""

import json
from functools import partial
from typing import Any

from cleanrl_utils.harness.checkpoints import without_buffer, write_checkpoint
from cleanrl_utils.harness.config import read
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.evaluation import Player
from cleanrl_utils.harness.flags import with_flags
from cleanrl_utils.harness.hub import upload_run
from cleanrl_utils.harness.journal import Journal
from cleanrl_utils.harness.progress import say


def publish(journal: Journal, player: Player, state: Any, step: int) -> None:
    """Upload one seed's folder, with a video of its final agent if the environment can be filmed."""
    folder = journal.folder
    finished_at = read(folder.path / "result.json", json.loads)["steps"]
    require(step == finished_at, f"{folder.path} has no checkpoint of its final agent, so there is nothing to upload")
    video = folder.path / "videos" / f"{step}.mp4"
    if not video.exists():
        try:
            filmed = with_flags(journal.args, num_seeds=1, eval_episodes=1, capture_video=True)
            player.evaluate(filmed, state, step, [video])
        except Exception as error:  # Environments have many ways of not drawing.
            video.unlink(missing_ok=True)
            say(f"warning: the model card has no video: {error.__cause__ or error}")
    write_latest = partial(write_checkpoint, notes=folder.saved, state=without_buffer(state))
    say(f"Uploaded to {upload_run(journal.args, folder.path, write_latest, video)}")
