"""Let a trained agent play. This executes the script saved in the run folder, so use it only on folders you trust.

python -m cleanrl_utils.enjoy runs/NAME --episodes 5 --capture-video

Any other flag is passed on to that script.
"""

import argparse
import os
import sys
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.cli import UserError
from cleanrl_utils.folders import read_config


def main(argv: list[str]) -> int:
    parser = cli.new_parser("enjoy", __doc__)
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="one run's folder")
    parser.add_argument("--episodes", type=cli.at_least(1), default=10, metavar="N", help="how many to play (10)")
    parser.add_argument("--capture-video", action=argparse.BooleanOptionalAction, help="film the first as an MP4")
    args, others = parser.parse_known_args(cli.respell(argv, "--capture-video"))

    script = args.run_dir.absolute() / "script.py"
    if not script.is_file():
        raise UserError(f"{args.run_dir} is not one run's folder: it has no script.py")
    saved = read_config(args.run_dir)["flags"]
    if not any(args.run_dir.glob("checkpoints/*")):
        raise UserError(f"{args.run_dir} has no checkpoint: it ran with --no-save-model, or stopped before its first")

    # With --eval-only, a script reads its training flags from the folder itself.
    flags = [f"--{name}={saved[name]}" for name in ("eval_max_steps", "cuda", "deterministic") if name in saved]
    flags += [f"--run-dir={args.run_dir}", "--eval-only", f"--eval-episodes={args.episodes}"]
    if args.capture_video:
        flags.append("--capture-video")
    # First the run's own harness, and then the user's own modules.
    path = os.pathsep.join(filter(None, [str(script.parent), os.getcwd(), os.getenv("PYTHONPATH")]))
    os.execve(sys.executable, [sys.executable, "-B", str(script), *flags, *others], os.environ | {"PYTHONPATH": path})


if __name__ == "__main__":
    cli.run(main)
