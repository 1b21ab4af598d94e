"""The scripts under test, and ways to run them and to read what they wrote."""

import importlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization

from cleanrl import ppo
from cleanrl_utils.harness.flags import parse_flags
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.storage.events import read_scalars
from cleanrl_utils.harness.training.evaluation import Evaluator, Scores
from cleanrl_utils.harness.training.seeds import for_each_seed

ROOT = Path(__file__).parents[2]
PATHS = sorted((ROOT / "cleanrl").glob("[!_]*.py"))
ALL_SCRIPTS = [importlib.import_module(f"cleanrl.{path.stem}") for path in PATHS]
OFFLINE = [script for script in ALL_SCRIPTS if hasattr(script, "DatasetEnvs")]  # tested in tests/cleanrl/offline
SCRIPTS = [script for script in ALL_SCRIPTS if script not in OFFLINE]  # those that play


def name(script):
    return Path(script.__file__).stem


def is_atari(script):
    return any(hasattr(script, opener) for opener in ("EnvPoolGames", "AleGames", "open_game"))


def is_procgen(script):
    return hasattr(script, "procgen_simulator")


def sees_images(script):
    return is_atari(script) or is_procgen(script)


def is_continuous(script):
    return hasattr(script, "action_bounds") and not hasattr(script, "count_actions")


def has_replay(script):
    return hasattr(script.Args, "buffer_size")


def has_goals(script):
    return hasattr(script, "relabel")


def plays_games(script):
    return hasattr(script, "GameEnvs")


def wrappers_for(script):
    """The flags that make a probe a task for this script."""
    if hasattr(script, "sort_out_pictures"):
        return {"env_wrappers": ("images:as_image",)}
    return {"env_wrappers": ("goals:WithGoals",)} if has_goals(script) else {}


def each(scripts):
    """Runs a test that takes `script` on these scripts alone."""
    return pytest.mark.parametrize("script", list(scripts), ids=name)


each_replay = each(filter(has_replay, SCRIPTS))
# The buffer of whole episodes has its own tests, in test_hindsight.py.
REPLAYING_STEPS = [script for script in SCRIPTS if has_replay(script) and not has_goals(script)]


DDPG = "qf1_values qf1_loss qf_loss actor_loss"
TD3 = f"{DDPG} qf2_values qf2_loss"
PPO = "loss policy_loss value_loss entropy old_approx_kl approx_kl clipfrac values explained_variance"
LOSSES = {
    "ppo": PPO,
    "ppg": f"{PPO} aux/kl_loss aux/aux_value_loss aux/real_value_loss",
    "ddpg": DDPG,
    "td3": TD3,
    "sac": f"{TD3} alpha alpha_loss",
    "dqn": "td_loss q_values",
    "c51": "loss q_values",
    "rpo": PPO,
    "mappo": PPO,
    "crossq": f"{TD3} alpha alpha_loss",
    "simbav2": "qf1_values qf_loss actor_loss alpha alpha_loss",
    "pqn": "td_loss q_values",
    "rainbow": "td_loss q_values",
}


def tags(script):
    losses = {f"losses/{tag}" for tag in LOSSES[name(script).split("_")[0]].split()}
    return losses | {"charts/SPS", "charts/SPS_update"} | (set() if has_replay(script) else {"charts/learning_rate"})


# For four iterations of 32 steps, each of which learns.
QUICK = {"num_envs": 2, "num_steps": 16, "total_timesteps": 128, "eval_episodes": 0}
QUICK |= {"learning_starts": 15, "batch_size": 8, "buffer_size": 5000, "num_minibatches": 2, "update_epochs": 1}
QUICK |= {"n_iteration": 2, "e_auxiliary": 1, "num_aux_rollouts": 2, "num_devices": 1}
QUICK |= {"hidden_sizes": (32,), "critic_sizes": (32,), "num_iterations_obs_norm_init": 1}
QUICK |= {"num_unrolls": 1, "actor_width": 16, "critic_width": 16}


def quick_flags(script):
    return [
        word for flag, value in offered(script, QUICK).items() for word in (f"--{flag}", *map(str, np.ravel(value)))
    ]


def offered(script, flags):
    """Those of the flags that this script has."""
    return {flag: value for flag, value in respelt(script, flags).items() if flag in script.Args.__dataclass_fields__}


def respelt(script, flags):
    per_device = hasattr(script.Args, "local_num_envs")
    return {"local_num_envs" if k == "num_envs" and per_device else k: v for k, v in flags.items()}


def quick(script, folder, **flags):
    return script.Args(**offered(script, QUICK) | {"run_dir": str(folder)} | respelt(script, flags))


def parse(script, words):
    return parse_flags(script.Args, list(map(str, words)))


def evaluate(script, args, state, step):
    return Evaluator(script.Envs, script.act).evaluate(args, state, step).returns.ravel().tolist()


def edited_copy(script, folder, edits):
    """A user's copy of the script with these replacements, imported."""
    text = Path(script.__file__).read_text()
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    (folder / "idea.py").write_text(text)
    return import_file(folder / "idea.py")


def import_file(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def trace_only(script, monkeypatch):
    """Makes `train` do one iteration, in which it compiles nothing and gets zeros. Returns the list of its traces."""
    traces = []

    def zeros_from(compiled, *inputs):
        traces.append(compiled.trace(*inputs))
        return jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), traces[-1].out_info)

    def jit(f, **options):
        return partial(zeros_from, jax.jit(f))

    def run_jit(run, f, *fixed, **options):
        return jit(for_each_seed(run.args.num_seeds, f, *fixed, spread=run.compiler.spread))

    def run_once(f):
        results = jit(f)()
        traces.pop()  # A QR factorisation lowers only with CUDA's libraries at hand.
        return results

    monkeypatch.setattr("cleanrl_utils.harness.run.run_once", run_once)
    monkeypatch.setattr(script, "jit_convolutions", jit, raising=False)
    monkeypatch.setattr(TrainingRun, "jit", run_jit)
    monkeypatch.setattr(TrainingRun, "iterations", lambda *_, **__: [1.0])
    monkeypatch.setattr(TrainingRun, "record", lambda *_: None)
    monkeypatch.setattr(TrainingRun, "record_updates", lambda *_: None)
    return traces


@contextmanager
def stop_at(step, monkeypatch):
    """The run inside gets a SIGTERM at this step, and must obey it."""
    add = TrainingRun.add

    def add_and_signal(run, *results):
        add(run, *results)
        if run.step == step:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(TrainingRun, "add", add_and_signal)
        yield


def one_score(score):
    """An evaluation of one whole episode."""
    zeros = np.zeros((1, 1), int)
    return Scores(np.full((1, 1), score), env_seeds=zeros, cut=zeros > 0, info={}, agent_returns={})


def same(a, b):
    return jax.tree.all(jax.tree.map(np.array_equal, a, b))


def assert_close(a, b):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-5), a, b)


def play(envs, handle, actions):
    return jax.device_get(jax.jit(partial(jax.lax.scan, envs.step))(handle, actions))


def random_rollout(steps, envs):
    """Transitions with 2 features and 3 actions, some of which are not valid, and their advantages."""
    rng, shape = np.random.default_rng(0), (steps, envs)
    (value, reward, advantage), (ended, valid) = np.float32(rng.normal(size=(3, *shape))), rng.random((2, *shape)) < 0.7
    obs, log_prob = np.float32(rng.normal(size=(*shape, 2))), np.float32(rng.uniform(-1.4, -0.8, shape))
    return ppo.Transition(obs, rng.integers(3, size=shape), log_prob, value, reward, ended, ended, valid), advantage


def start(*words, cwd, prefix=(), **variables):
    """Python in a process of its own, which can import the probes and the tools."""
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support"), os.getenv("PYTHONPATH", "")])
    }
    command, output = [*prefix, sys.executable, *map(str, words)], subprocess.PIPE
    return subprocess.Popen(command, cwd=cwd, env=env | variables, stdout=output, stderr=subprocess.STDOUT, text=True)


def without_the_package(*words, cwd):
    """Python with the third-party libraries, but with neither the checkout nor what points to it from among them."""
    libraries = cwd / ".libraries"
    libraries.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "cleanrl" not in path.name:
            (libraries / path.name).symlink_to(path)
    return start("-S", *words, cwd=cwd, PYTHONPATH=str(libraries))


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


def kill_after_a_checkpoint(process, folder, number, later_than=0):
    wait_for(lambda: any(folder.glob("checkpoints/*.msgpack")) and checkpoint(folder)["step"] > later_than, process)
    process.send_signal(number)
    return finish(process, -number if number == signal.SIGKILL else 128 + number)


def curves(folder):
    """Tag -> array of (step, value) rows, as written."""
    return {tag: np.c_[points.steps, points.values] for tag, points in read_scalars(folder).items()}


def result(folder):
    return json.loads((folder / "result.json").read_text())


def checkpoint(folder):
    return serialization.msgpack_restore((folder / "checkpoints/latest.msgpack").read_bytes())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
