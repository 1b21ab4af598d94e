"""Publishing a run folder on the Hugging Face Hub."""

import dataclasses
import json
import re
import shlex
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.harness.errors import flag, require
from cleanrl_utils.harness.flags import with_flags
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.storage.checkpoints import write_checkpoint
from cleanrl_utils.harness.storage.config import read, training_flags
from cleanrl_utils.harness.storage.hub import HUB, hub_library
from cleanrl_utils.harness.storage.pytrees import to_fields, without_buffer
from cleanrl_utils.harness.training.evaluation import Evaluator
from cleanrl_utils.harness.training.logger import Logger
from cleanrl_utils.harness.training.video import video_path

PUBLISHED = ["config.json", "result.json", "spaces.json", "script.py", "events.out.tfevents.*"]
PUBLISHED += ["cleanrl_utils/__init__.py", "cleanrl_utils/harness/**/*.py", "videos/*.mp4", "checkpoints/*.msgpack"]
REPLACED = [*PUBLISHED, "cleanrl_utils/harness/*", "replay.mp4"]  # In the Hub's patterns, `**/` needs a subfolder.


def repository_name(args: Any, seed: int) -> str:
    """CleanRL's, in the characters that the Hub allows."""
    experiment = re.sub(r"\W+", "-", f"{args.env_id}-{args.exp_name}", flags=re.ASCII)[:80].strip("-")
    return f"{args.hf_entity}/{experiment}-seed{seed}".lstrip("/")


def check_upload(args: Any) -> None:
    with hub_library("upload to the Hugging Face Hub") as library:
        require(library.get_token(), "--upload-model needs a token: run `hf auth login`, or set HF_TOKEN")
        library.utils.validate_repo_id(repository_name(args, args.seed))
        library.HfApi().whoami()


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


def model_card(args: Any, folder: Path, repository: str, has_video: bool) -> str:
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
        video if has_video else "",
        "To let it play, read `script.py` and `cleanrl_utils/`, which this runs:",
        block(f"python -m cleanrl_utils.enjoy {HUB}{repository} --trust-remote-code"),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def upload_run(args: Any, folder: Path, write_latest: Any, video: Path) -> str:
    """`write_latest(path)` writes the checkpoint without its buffer. Returns the run's new address."""
    with hub_library(f"upload {folder}, which is whole: repeat the command to try again") as library:
        api = library.HfApi()
        repository = api.create_repo(repository_name(args, args.seed), exist_ok=True).repo_id
        with tempfile.TemporaryDirectory() as temporary:
            staged = Path(temporary)
            write_latest(staged / "checkpoints/latest.msgpack")
            for path in (path for pattern in PUBLISHED for path in folder.glob(pattern)):
                copy = staged / path.relative_to(folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                if not copy.exists():
                    shutil.copy(path, copy)
            if video.exists():
                shutil.copy(video, staged / "replay.mp4")
            (staged / "README.md").write_text(model_card(args, folder, repository, video.exists()), "utf-8")
            # An earlier upload's logs and checkpoints would be taken for this run's. They stay in the Hub's history.
            api.upload_folder(repo_id=repository, folder_path=staged, delete_patterns=REPLACED)
    return HUB + repository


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
    write_latest = partial(write_checkpoint, details=folder.saved, fields=without_buffer(to_fields(state)))
    say(f"Uploaded to {upload_run(logger.args, folder.path, write_latest, video)}")
