"""Let a trained agent play. This executes the script saved in the run folder, so use it only on folders you trust.

python -m cleanrl_utils.enjoy runs/NAME --episodes 5 --capture-video

Any other flag is passed on to that script, such as --checkpoint best, --eval-greedy, --env-id or --eval-out.
"""

import dataclasses
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import tyro

from cleanrl_utils import cli
from cleanrl_utils.harness.storage.experiment import read_config
from cleanrl_utils.harness.storage.older_formats import replay_command
from cleanrl_utils.harness.storage.paths import HUB, file_name, locate_run
from cleanrl_utils.harness.storage.stored_code import CURRENT_MODULES
from cleanrl_utils.harness.system.errors import require
from cleanrl_utils.harness.system.modules import module_name
from cleanrl_utils.launch.commands import modules_in


@dataclasses.dataclass(frozen=True)
class Args:
    run_dir: tyro.conf.Positional[str]  # one run's folder, or hf://owner/name
    episodes: int = 10  # how many to play
    capture_video: bool = False  # record the first as an MP4
    trust_remote_code: bool = False  # run the code that comes from hf://


def download(address: str) -> Path:
    """Into runs/, since videos are written to the folder, and the Hub's cache is not ours to change."""
    snapshot = locate_run(address)
    folder = Path("runs") / file_name(f"hf__{address.removeprefix(HUB)}"[:70] + f"__{snapshot.name[:8]}")
    shutil.copytree(snapshot, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    return folder


def current_modules(config: dict[str, Any], words: list[str]) -> list[str]:
    """If the command line names an environment or a wrapper, their modules are taken as they are now."""
    named = modules_in(words)
    of_environment = [module_name(file) for file, record in config["modules"].items() if record.get("environment")]
    return named + of_environment if named else []


def main(argv: list[str]) -> int:
    args, others = cli.parse_known(Args, argv)
    is_remote = args.run_dir.startswith(HUB)
    fix = "read its script.py and cleanrl_utils/ on the Hub, and pass --trust-remote-code"
    require(args.trust_remote_code or not is_remote, f"this would run code from {args.run_dir}: {fix}")
    folder = download(args.run_dir) if is_remote else Path(args.run_dir)
    require((folder / "script.py").is_file(), f"{folder} is not one run's folder: it has no script.py")
    config = read_config(folder)
    message = f"{folder} has no checkpoint: it ran with --no-save-model, or stopped before its first"
    require(any(folder.glob("checkpoints/*")), message)
    program, words = replay_command(folder.absolute(), config, others)

    # With --eval-only, a script reads its training flags from the folder itself.
    saved = config["flags"]
    flags = [f"--{name}={saved[name]}" for name in ("eval_max_steps", "cuda", "deterministic") if name in saved]
    flags += [f"--run-dir={folder}", "--eval-only", f"--eval-episodes={args.episodes}"]
    if saved.get("log_info") and not any(word.startswith("--env-") for word in others):
        flags += ["--log-info", *saved["log_info"]]
    if args.capture_video:
        flags.append("--capture-video")
    # First the run's own harness, and then the user's own modules.
    home = program if program.is_dir() else program.parent
    path = os.pathsep.join([str(home), os.getcwd(), os.getenv("PYTHONPATH", "")])
    variables = {"PYTHONPATH": path, CURRENT_MODULES: " ".join(current_modules(config, others))}
    os.execve(sys.executable, [sys.executable, "-B", str(program), *flags, *words], os.environ | variables)


if __name__ == "__main__":
    cli.run(main)
