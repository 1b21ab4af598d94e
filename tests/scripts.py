"""The scripts under test, and ways to run them and to read what they wrote."""

import importlib
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

ROOT = Path(__file__).parents[1]
PATHS = sorted((ROOT / "cleanrl").glob("[!_]*.py"))
SCRIPTS = [importlib.import_module(f"cleanrl.{path.stem}") for path in PATHS]


def name(script):
    return Path(script.__file__).stem


def is_atari(script):
    return "atari" in name(script)


def is_continuous(script):
    return "continuous" in name(script)


def has_replay(script):
    return hasattr(script.Args, "buffer_size")


def each(scripts):
    """Runs a test that takes `script` on these scripts alone."""
    return pytest.mark.parametrize("script", list(scripts), ids=name)


each_ppo, each_replay = each(s for s in SCRIPTS if not has_replay(s)), each(filter(has_replay, SCRIPTS))


def quick_flags(script):
    """For four iterations of 32 steps, each of which learns."""
    replay, ppo = "--learning-starts 15 --batch-size 8 --buffer-size 5000", "--num-minibatches 2 --update-epochs 1"
    own = replay if has_replay(script) else ppo
    return f"--num-envs 2 --num-steps 16 --total-timesteps 128 --eval-episodes 0 {own}".split()


def quick(script, folder, **flags):
    return script.Args(**vars(script.parse_args([*quick_flags(script), "--run-dir", str(folder)])) | flags)


def network(script, args, envs):
    """The network that the `train` of a script with a replay buffer builds."""
    if is_continuous(script):
        return (
            script.GaussianActor(envs.high / 2 - envs.low / 2)
            if "sac" in name(script)
            else script.Actor(envs.num_actions)
        )
    if name(script) == "c51":
        return script.CategoricalQNetwork(envs.num_actions, script.make_atoms(args))
    return (script.NatureQNetwork if is_atari(script) else script.QNetwork)(envs.num_actions)


def same(a, b):
    return jax.tree.all(jax.tree.map(np.array_equal, a, b))


def start(*words, cwd, prefix=(), **variables):
    """Python in a process of its own, which can import the probes and the tools."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.getenv("PYTHONPATH", "")])}
    command, output = [*prefix, sys.executable, *map(str, words)], subprocess.PIPE
    return subprocess.Popen(command, cwd=cwd, env=env | variables, stdout=output, stderr=subprocess.STDOUT, text=True)


def finish(process, status=0):
    """The output of a process, which must exit with this status."""
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_for(condition, process=None):
    deadline = time.monotonic() + (600 if process else 30)
    while not condition():
        assert not process or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def curves(folder):
    """Tag -> array of (step, value) rows, as written."""
    found = defaultdict(list)
    for path in sorted(folder.glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag].append((event.step, value.simple_value))
    return {tag: np.array(points) for tag, points in found.items()}


def result(folder):
    return json.loads((folder / "result.json").read_text())


def checkpoint(folder):
    return serialization.msgpack_restore((folder / "checkpoints/latest.msgpack").read_bytes())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
