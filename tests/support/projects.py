"""A user's project of several files, made from ppo.py."""

import json
import sys
from pathlib import Path

from cleanrl import ppo

NETS = "import flax.linen as nn\n\n\ndef activation(x):\n    return nn.tanh(x)\n"
TASK = """from pathlib import Path

import gymnasium as gym
from probes import Count


class Paid(Count):
    def __init__(self):
        super().__init__(pay=1.0 * int((Path(__file__).parent / "pay.txt").read_text()))


gym.register("Paid-v0", Paid)
"""


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def with_import(line):
    """ppo.py, with its activation from a module that this line imports as `nets`."""
    text = Path(ppo.__file__).read_text()
    assert "nn.tanh" in text
    return text.replace("import dataclasses", f"import dataclasses\n{line}", 1).replace("nn.tanh", "nets.activation")


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def config(folder):
    return json.loads((folder / "config.json").read_text())


def forget(*names):
    """So that the next import reads the files again, as a new process would."""
    for name in [name for name in sys.modules if name.partition(".")[0] in names]:
        del sys.modules[name]
