"""Runs of the toy script, or of any other, in the current folder: flags go in, and files and errors come out."""

import csv
import io
import json
import re
import signal
from collections import Counter
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import mkdtemp
from unittest import mock

import pytest
import toy
from flax import serialization
from scripts import contents, curves, edited_copy, parse, quick

from cleanrl_utils import benchmark, plot
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.run import TrainingRun

# Lines of the toy script, for edits.
LOOP = "        for remaining in run.iterations(args.num_envs * args.num_steps):\n"
RECORD = "            run.record(state, episodes, metrics, env_state)\n"
ITERATED = "    return state, env_state, episodes, metrics\n"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def after_each_iteration(action):
    """Calls `action` with the `TrainingRun`."""
    record = TrainingRun.record

    def record_and_act(run, *results):
        record(run, *results)
        action(run)

    with mock.patch.object(TrainingRun, "record", record_and_act):
        yield


def at_step(step, action, *arguments):
    return after_each_iteration(lambda run: run.step == step and action(*arguments))


def kill():
    """Ends a run without a chance to save."""
    raise KeyboardInterrupt


class Run:
    """A folder, and the script and the flags to train in it with. An id that begins with jax_ is of a JAX task."""

    def __init__(self, path="run", script=toy, **flags):
        self.path, self.script, self.flags = Path(path).absolute(), script, flags

    def __truediv__(self, name):
        return self.path / name

    def __str__(self):
        return str(self.path)

    __fspath__ = __str__

    def seed(self, seed):
        return Run(self / f"seed-{seed}", self.script)

    def edit(self, edits, **names):
        """From now on, with a copy of the script that has these replacements and these global names."""
        self.script = edited_copy(self.script, Path(mkdtemp(dir=".")).absolute(), edits)
        vars(self.script).update(names)
        return self

    def args(self, **flags):
        flags = self.flags | flags
        if "env_id" in flags and hasattr(self.script.Args, "env_backend"):
            flags.setdefault("env_backend", "jax" if flags["env_id"].startswith("jax_") else "auto")
        return quick(self.script, self, **flags)

    def train(self, **flags):
        self.state = self.script.train(self.args(**flags))
        return self

    def stop_at(self, step, **flags):
        with at_step(step, signal.raise_signal, signal.SIGTERM), pytest.raises(SystemExit, match="143"):
            self.train(**flags)
        return self

    def kill_at(self, step, **flags):
        with at_step(step, kill), pytest.raises(KeyboardInterrupt):
            self.train(**flags)

    def fails(self, message, error=UserError, **flags):
        with pytest.raises(error, match=message):
            self.train(**flags)
        return self

    @contextmanager
    def untouched(self):
        before = self.path.exists(), contents(self.path)
        yield
        assert (self.path.exists(), contents(self.path)) == before

    def refuses(self, message, error=UserError, **flags):
        """It fails, and has neither made nor changed its folder."""
        with self.untouched():
            self.fails(message, error, **flags)

    def command(self, *words):
        """With these words in the place of its flags. A mistake ends in `SystemExit`."""
        with mock.patch("sys.argv", ["script.py", "--run-dir", str(self), *map(str, words)]):
            self.script.main(self.script.Args, self.script.train)

    def replay(self, *words):
        """What `--eval-only` prints, which must change nothing."""
        with self.untouched(), redirect_stdout(io.StringIO()) as output:
            words = ["--eval-only", "--eval-episodes", 2, "--run-dir", self, *words]
            self.state = self.script.train(parse(self.script, words))
        return output.getvalue()

    def checkpoint(self, name="latest"):
        return serialization.msgpack_restore((self / f"checkpoints/{name}.msgpack").read_bytes())

    def json(self, name):
        return json.loads((self / f"{name}.json").read_text())

    result = property(lambda self: self.json("result"))
    config = property(lambda self: self.json("config"))
    saved_state = property(lambda self: self.checkpoint()["state"])
    saved_step = property(lambda self: self.checkpoint()["step"])
    is_finished = property(lambda self: (self / "result.json").exists())

    def steps(self, tag="charts/SPS"):
        return curves(self.path)[tag][:, 0].tolist()

    def values(self, tag="charts/episodic_return"):
        return curves(self.path)[tag][:, 1].tolist()

    @property
    def curves(self):
        """Those that do not depend on the clock."""
        return {tag: points for tag, points in curves(self.path).items() if "SPS" not in tag}


def train(*place_and_script, **flags):
    return Run(*place_and_script, **flags).train()


def experiments(*words):
    """The plotter's label for each experiment, and its number of runs."""
    out = mkdtemp(dir=".")
    plot.main([*map(str, words), "--out", out, "--formats"])
    with open(f"{out}/runs.csv") as file:
        return Counter(row["experiment"] for row in csv.DictReader(file))


def pooled(*words):
    """How many runs each experiment has."""
    return sorted(experiments(*words).values())


def launchers_folder(command, env_id="probes:Count-v0"):
    with redirect_stdout(io.StringIO()) as output:
        benchmark.main(["--command", command, "--env-ids", env_id, "--num-seeds", "1"])
    return Path(re.search(r"runs/[^\s']+", output.getvalue())[0])
