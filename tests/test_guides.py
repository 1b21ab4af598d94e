"""The guides' own files and commands, run as they stand but for smaller budgets."""

import os
import re
import subprocess
import sys
from pathlib import Path

from scripts import ROOT, result


def follow(guide, folder, smaller=None):
    """Write out the files that a page shows, run its shell blocks, and return their output."""
    for part in ("cleanrl", "cleanrl_utils", "benchmark"):
        (folder / part).symlink_to(ROOT / part)
    page = (ROOT / "docs" / guide).read_text()
    for file, text in re.findall(r'```\w+ title="(.+?)"\n(.*?)```', page, re.DOTALL):
        (folder / file).write_text(text)
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    for old, new in (smaller or {}).items():
        commands = re.sub(old, new, commands)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.check_output(["bash", "-ec", commands], cwd=folder, env=env, text=True)


def test_own_environments_and_masks(tmp_path):
    follow("environments.md", tmp_path)
    corridor, locked = (result(folder) for folder in sorted((tmp_path / "runs").iterdir()))
    assert corridor["final_return"] > -12  # The best is -8, and random play earns about -60.
    assert locked["final_return"] > 1.3  # Random choice between the open doors earns 1.


def test_from_an_edit_to_a_figure(tmp_path):
    smaller = {r"(python \S+\.py)": r"\1 --total-timesteps 2048", "--num-seeds 10": "--num-seeds 1", " CartPole-v1": ""}
    assert "ppo_no_bootstrap and ppo cannot be told apart" in follow("idea.md", tmp_path, smaller)
    assert (tmp_path / "results/Acrobot-v1-steps.png").exists()
