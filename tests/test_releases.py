"""The two promises: copies of the latest release's scripts run, and the run folders of every release open.

Each archive in data/ has a release's scripts, some small run folders that it made, and in checkpoint_shapes.json the
flags of a short run of each script, with the type and shape of each array in that run's checkpoint.
"""

import ast
import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
import recorded
from flax import serialization
from launches import tool
from scripts import ROOT, assert_close, exported, finish, import_file, named, parse, refused, same, start, trace_only
from selection import slow
from toy_runs import Run, experiments, in_tmp_path, train  # noqa: F401

from cleanrl import dqn, ppo, ppo_continuous_action, ppo_procgen
from cleanrl_utils import load_policy
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.storage.experiment import read_config
from cleanrl_utils.harness.storage.older_formats import loadable_script
from cleanrl_utils.harness.storage.restoring import restore_state
from cleanrl_utils.harness.storage.trust import is_shipped

VERSIONS = ["0.1.0", "0.2.0", "0.3.0"]  # whose folders are of formats 1, 2 and 3
OBS = np.float32(np.random.default_rng(0).normal(size=(50, 4)))
each_release = pytest.mark.parametrize("version", VERSIONS)


def read_archive(version):
    with tarfile.open(ROOT / f"tests/data/release-{version}.tar.xz") as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}


FILES = {version: read_archive(version) for version in VERSIONS}
SHAPES = {version: json.loads(FILES[version]["checkpoint_shapes.json"]) for version in VERSIONS}


def unpack(version, prefix):
    """A file or a folder of that release's archive."""
    for name, content in FILES[version].items():
        if name.startswith(prefix):
            Path(version, name).parent.mkdir(parents=True, exist_ok=True)
            Path(version, name).write_bytes(content)
    return Path(version, prefix).absolute()


def released_script(version, stem):
    return import_file(unpack(version, f"cleanrl/{stem}.py"))


def as_args(flags):
    return {flag: tuple(x) if isinstance(x, list) else x for flag, x in flags.items()}


def released_run(version, name="ppo_finished", script=ppo):
    """With the flags that it was trained with."""
    run = Run(unpack(version, f"runs/{name}"), script)
    run.flags = as_args({flag: run.config["flags"][flag] for flag in run.config["training_flags"]})
    run.flags.setdefault("hidden_sizes", script.Args.hidden_sizes)
    return run


@pytest.fixture
def data_set(minari_folder):
    """For the offline scripts."""
    return recorded.of_probe("probes:Skew")


# ---- Users' copies of the scripts ----


def has_changed(stem):
    sources = FILES["0.3.0"][f"cleanrl/{stem}.py"], (ROOT / f"cleanrl/{stem}.py").read_bytes()
    return len({ast.dump(ast.parse(source)) for source in sources}) > 1


@pytest.mark.parametrize("stem", [slow(stem) if has_changed(stem) else stem for stem in SHAPES["0.3.0"]])
def test_a_copy_of_a_released_script_runs(stem, monkeypatch, data_set):
    """Where its code is today's, today's tests trace it."""
    copy = released_script("0.3.0", stem)
    run = Run("run", copy, **as_args(SHAPES["0.3.0"][stem]["flags"]))
    assert run.args().exp_name == stem
    if has_changed(stem):
        traces = trace_only(copy, monkeypatch)
        run.train(eval_episodes=1)
        assert traces


def assert_as_released(run):
    released = released_run("0.3.0", "jax_finished")
    assert_close([run.curves, run.saved_state], [released.curves, released.saved_state])


def test_a_seed_on_a_jax_task_gives_the_same_curves_as_with_the_release():
    assert_as_released(train("run", ppo, eval_episodes=2, **released_run("0.3.0", "jax_finished").flags))


def test_so_does_one_that_the_release_began_and_a_copy_of_its_script_resumes():
    assert_as_released(released_run("0.3.0", "jax_stopped", released_script("0.3.0", "ppo")).train(eval_episodes=2))


def test_a_run_that_the_release_began_on_envpool_resumes_there(capsys):
    run = released_run("0.3.0", "ppo_stopped", released_script("0.3.0", "ppo")).train()
    assert (run.flags["env_id"], run.flags["env_backend"], run.is_finished) == ("CartPole-v1", "auto", True)
    assert "backend: envpool" in capsys.readouterr().out


@pytest.mark.slow
def test_a_folder_that_todays_harness_has_resumed_still_runs_by_itself():
    run = released_run("0.3.0", "project_stopped")
    Path("project").mkdir()
    for name in ("script.py", "nets.py"):
        shutil.copy(run / name, "project")
    flags = ["--config", run / "config.json", "--run-dir", run]
    finish(start("script.py", *flags, cwd="project"))
    assert any(run.path.glob("cleanrl_utils/until-step-64-*/harness/run.py"))
    finish(start(run, *flags, "--total-timesteps", 160, cwd="."))
    assert run.steps() == [32, 64, 96, 128, 160]


# ---- Run folders ----


@pytest.mark.slow
@each_release
def test_a_run_resumes_with_its_own_script(version):
    run = released_run(version, "ppo_stopped")
    flags = "--num-envs 2 --num-steps 16 --total-timesteps 128 --num-minibatches 2 --update-epochs 1".split()
    flags += [] if version == "0.1.0" else ["--hidden-sizes", 8]
    finish(start(run / "script.py", *flags, "--seed", run.flags["seed"], "--run-dir", run, cwd="."))
    assert run.steps() == [32, 64, 96, 128]


@pytest.mark.parametrize("version", VERSIONS[:2])
def test_todays_script_sends_an_older_run_to_its_own(version):
    run = released_run(version, "ppo_stopped")
    run.refuses(f"differs from {run}/script.py: choose another --run-dir, or repeat")


@pytest.mark.slow
@each_release
def test_a_run_replays(version):
    run = released_run(version)
    assert f"of {run.result['eval_returns']}" in finish(tool("enjoy", run, "--episodes", 2, cwd="."))


@each_release
@pytest.mark.parametrize("name, script", [("ppo_finished", ppo), slow("dqn_stopped", dqn)])
def test_a_run_evaluates_with_todays_script_and_opens_whole(version, name, script):
    run = released_run(version, name, script)
    assert f"of {run.result['eval_returns'] if run.is_finished else '['}" in run.replay("--eval-max-steps", 30)
    assert same(*map(jax.tree.leaves, [serialization.to_state_dict(run.state), run.saved_state | {"buffer": None}]))


def test_runs_of_every_release_plot_together():
    runs = [*map(released_run, VERSIONS), train(env_id="CartPole-v1")]
    assert [run.config["format"] for run in runs] == [1, 2, 3, 4]
    assert len(experiments(*runs)) == 4


@pytest.mark.slow
@each_release
def test_a_run_is_a_parent(version):
    parent = released_run(version, "dqn_stopped", dqn)
    child = train("child", dqn, **parent.flags | {"init_from": str(parent), "learning_starts": 1000})
    assert same(child.state.q.params, parent.saved_state["q"]["params"])


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_every_released_script_is_known_as_ours_until_it_is_edited(version):
    sources = [FILES[version][f"cleanrl/{stem}.py"] for stem in SHAPES[version]]
    assert all(map(is_shipped, sources))
    assert not any(is_shipped(source + b"print()\n") for source in sources)


def greedy_actions(run):
    policy, _ = ppo.Agent(2, run.flags["hidden_sizes"]).apply(run.saved_state["params"], OBS)
    return policy.logits.argmax(axis=1)


@pytest.mark.parametrize(
    "version, name",
    [
        *((version, "ppo_finished") for version in VERSIONS),
        *((version, "standalone_finished") for version in VERSIONS[1:]),
        ("0.3.0", "project_stopped"),
    ],
)
def test_a_run_loads_as_a_policy(version, name):
    run = released_run(version, name)
    assert same(load_policy(run, greedy=True)(OBS), greedy_actions(run))


@pytest.mark.slow
@each_release
def test_a_run_exports(version):
    run = released_run(version)
    assert same(exported(run).run(None, {"obs": OBS}), [greedy_actions(run)])


def test_a_run_loads_though_its_script_imports_a_name_that_the_harness_has_no_more():
    run = released_run("0.2.0", "continuous_finished", ppo_continuous_action)
    own, todays = (load_policy(run, greedy=True, script=script) for script in (None, ppo_continuous_action.__file__))
    assert b"warn_of_scale" in (run / "script.py").read_bytes()
    assert_close(own(OBS[:, :3]), todays(OBS[:, :3]))


def test_every_script_of_format_2_is_read_as_far_as_its_flags():
    run = released_run("0.2.0")
    config = run.config | {"flags": run.flags | {"alien": 1}, "training_flags": ["env_id", "alien"]}
    (run / "config.json").write_text(json.dumps(config))
    for stem in SHAPES["0.2.0"]:
        shutil.copy(unpack("0.2.0", f"cleanrl/{stem}.py"), run / "script.py")
        with refused("another script, which has --alien"):
            load_policy(run)


def test_an_agent_that_saw_no_contact_forces_is_not_shown_them():
    run = released_run("0.2.0", "continuous_finished", ppo_continuous_action)
    (run / "config.json").write_text((run / "config.json").read_text().replace("Pendulum-v1", "Humanoid-v4"))
    replay = parse(run.script, ["--eval-only", "--run-dir", run])
    assert (replay.env_backend, replay.env_kwargs) == ("envpool", {"post_constraint": False})
    shutil.copy(run.script.__file__, run / "script.py")
    run.refuses("trained without the contact forces", env_id="Humanoid-v4", total_timesteps=256)


def test_a_folder_that_stored_only_the_file_with_args_says_so():
    script = released_run("0.2.0") / "script.py"
    script.write_text(script.read_text().partition("# ---- Mathematics")[0])
    with refused("stored only the file with `Args`"):
        load_policy(script.parent)


def test_each_script_of_format_1_is_known_by_its_code():
    run = released_run("0.1.0")
    for stem in SHAPES["0.1.0"]:
        shutil.copy(unpack("0.1.0", f"cleanrl/{stem}.py"), run / "script.py")
        assert loadable_script(run.path, read_config(run.path)) == ROOT / f"cleanrl/{stem}.py"


def test_an_edited_script_of_format_1_loads_only_through_one_of_todays():
    run = released_run("0.1.0")
    (run / "script.py").write_text((run / "script.py").read_text() + "EDITED = True\n")
    with refused(r"an edited script of release 0\.1\.0"):
        load_policy(run)
    assert load_policy(run, script=ppo.__file__)(OBS[0]) in (0, 1)


# ---- The checkpoints of every script ----


def first_state(script, flags, monkeypatch):
    """With zeros for all its values."""

    def stop(run, state, envs):
        envs.pool.close()
        raise SystemExit(state)

    trace_only(script, monkeypatch)
    monkeypatch.setattr(TrainingRun, "start", stop)
    with pytest.raises(SystemExit) as stopped:
        script.train(script.Args(**as_args(flags)))
    return stopped.value.args[0]


@pytest.mark.slow
@pytest.mark.parametrize("stem", SHAPES["0.3.0"])
def test_every_released_checkpoint_opens_whole_in_todays_script(stem, monkeypatch, data_set):
    by_shape = {str(shapes[stem]["state"]): shapes[stem] for shapes in SHAPES.values() if stem in shapes}
    for stored in by_shape.values():
        ones = jax.tree.map(lambda x: np.ones(x[1:], x[0]), stored["state"], is_leaf=lambda x: isinstance(x, list))
        like = first_state(named(stem), stored["flags"], monkeypatch)
        restored = jax.tree.leaves(restore_state(like, [ones], Path()))
        assert sum(np.sum(x == 1) for x in restored) == sum(x.size for x in jax.tree.leaves(ones))


@pytest.mark.slow
def test_a_released_procgen_network_gives_the_same_outputs_in_todays_modules(rng):
    old, today = released_script("0.2.0", "ppo_procgen").Agent(15), ppo_procgen.Agent(15)
    obs = rng.integers(256, size=(1, 64, 64, 3), dtype=np.uint8)

    def random_params(agent):
        shapes = jax.eval_shape(agent.init, jax.random.key(0), obs)
        return jax.tree.map(lambda x: np.float32(rng.normal(0, 0.05, x.shape)), shapes)

    params = random_params(old)
    restored = restore_state(random_params(today), [serialization.to_state_dict(params)], Path())
    assert_close(*map(jax.tree.leaves, [jax.jit(old.apply)(params, obs), jax.jit(today.apply)(restored, obs)]))
