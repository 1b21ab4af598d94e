"""Publishing a run folder on the Hugging Face Hub."""

import dataclasses
import json
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.harness.errors import UserError, flag, require
from cleanrl_utils.harness.flags import with_flags
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.sharing.clean_copy import copy_to_share
from cleanrl_utils.harness.sharing.hub import HUB, hub_library
from cleanrl_utils.harness.sharing.repositories import check_write_access, choose_repository, repository_name
from cleanrl_utils.harness.storage.config import read, training_flags
from cleanrl_utils.harness.storage.events import EVENTS
from cleanrl_utils.harness.storage.pytrees import to_fields, without_buffer
from cleanrl_utils.harness.training.evaluation import Evaluator
from cleanrl_utils.harness.training.logger import Logger
from cleanrl_utils.harness.training.video import video_path

# An earlier upload's logs and checkpoints would be taken for this one's. They stay in the Hub's history.
REPLACED = [EVENTS, "cleanrl_utils/harness/*", "videos/*.mp4", "checkpoints/*.msgpack", "replay.mp4"]
OVERTAKEN = 412  # the Hub's status for a commit whose parent is no longer the latest
ATTEMPTS = 3


def check_upload(args: Any) -> None:
    with hub_library("upload to the Hugging Face Hub") as library:
        require(library.get_token(), "--upload-model needs a token: run `hf auth login`, or set HF_TOKEN")
        library.utils.validate_repo_id(repository_name(args))
        check_write_access(library.HfApi().whoami(), args.hf_entity)


def training_command(args: Any, folder: Path) -> str:
    """With the flags that differ from the script's defaults."""
    defaults: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(args)}
    defaults["env_kwargs"] = {}
    words = ["python", "script.py"]
    for name, value in training_flags(folder).items():
        if value == json.loads(json.dumps(defaults[name], default=str)) and name not in ("env_id", "seed"):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            words += [flag(name), *map(str, value)]
        else:
            words += [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    if args.init_from and args.checkpoint != "latest":
        words += ["--checkpoint", str(args.checkpoint)]
    return shlex.join(words)


def model_card(args: Any, folder: Path, repository: str, left_out: str) -> str:
    """The user's words stand only in indented blocks, where Markdown leaves them as they are."""

    def block(text: str) -> str:
        return "\n".join(f"    {line}" for line in text.splitlines())

    result = read(folder / "result.json", json.loads)
    returns = result["eval_returns"]
    score = f"{np.mean(returns):.2f} ± {np.std(returns):.2f} over {len(returns)} episodes" if returns else "not taken"
    video = f'<video controls src="https://huggingface.co/{repository}/resolve/main/replay.mp4"></video>'
    paragraphs = [
        "---\nlibrary_name: cleanrl-jax\npipeline_tag: reinforcement-learning\ntags: [jax]\n---",
        "# A reinforcement-learning agent",
        f"It was trained for {result['steps']:,} steps, by `script.py` in these files:",
        block(training_command(args, folder)),
        f"Its return in the final evaluation: {score}.",
        video if (folder / "replay.mp4").exists() else "",
        f"Credentials and local paths were left out of these:\n\n{block(left_out)}" if left_out else "",
        "To let it play, read `script.py` and `cleanrl_utils/`, which this runs:",
        block(f"python -m cleanrl_utils.enjoy {HUB}{repository} --trust-remote-code"),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def upload_copy(library: Any, args: Any, folder: Path, copy: Path, left_out: str) -> str:
    """Returns the repository's name. If another run takes that first, it chooses again."""
    api = library.HfApi()
    for _ in range(ATTEMPTS):
        repository = choose_repository(api, args, folder, copy)
        (copy / "README.md").write_text(model_card(args, copy, repository.name, left_out), "utf-8")
        try:
            api.upload_folder(
                repo_id=repository.name, folder_path=copy, delete_patterns=REPLACED, parent_commit=repository.commit
            )
            return repository.name
        except library.errors.HfHubHTTPError as error:
            if error.response.status_code != OVERTAKEN:
                raise
    raise UserError(f"{folder} was not uploaded, since {repository.name} keeps changing: repeat the command")


def upload_run(args: Any, folder: Path, details: dict[str, Any], agent: Any, video: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary)
        left_out = "; ".join(copy_to_share(folder, details, agent, copy))
        if video.exists():
            shutil.copyfile(video, copy / "replay.mp4")
        with hub_library(f"upload {folder}, which is whole: repeat the command to try again") as library:
            name = upload_copy(library, args, folder, copy, left_out)
    say(f"Uploaded to {HUB}{name}, which is {'public' if args.hf_public else 'private'}.")
    if not name.endswith(repository_name(args)):
        say(f"The usual name, {repository_name(args)}, has another run or the other visibility.")
    if left_out:
        say(f"Left out, as credentials or local paths: {left_out}")


def publish(logger: Logger, evaluator: Evaluator, state: Any, step: int) -> None:
    """Upload one seed's folder, with a video of its final agent if the environment can be recorded."""
    folder = logger.folder
    finished_at = read(folder.path / "result.json", json.loads)["steps"]
    require(step == finished_at, f"{folder.path} has no checkpoint of its final agent, so there is nothing to upload")
    video = video_path(logger.args, folder.path, step)
    if not video.exists():
        try:
            recorded = with_flags(logger.args, num_seeds=1, eval_episodes=1, capture_video=True)
            evaluator.evaluate(recorded, state, step, [video])
        except Exception as error:  # Environments have many ways of not drawing.
            video.unlink(missing_ok=True)
            say(f"warning: the model card has no video: {error}")
    upload_run(logger.args, folder.path, folder.saved, without_buffer(to_fields(state)), video)
