"""The two promises: programs written against a release keep working, and its run folders keep opening.

Each archive in data/ has a release's scripts, some small run folders that it made, and in checkpoint_shapes.json the
flags of a short run of each script, with the type and shape of each array in that run's checkpoint.
"""

import csv
import json
import shutil
import tarfile

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from launches import tool
from scripts import (
    ROOT,
    SCRIPTS,
    checkpoint,
    contents,
    curves,
    finish,
    import_file,
    name,
    parse,
    quick,
    quick_flags,
    result,
    same,
    start,
    stop_at,
    trace_only,
)

from cleanrl import dqn, ppo, ppo_procgen
from cleanrl_utils import export, load_policy, plot
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.run import TrainingRun
from cleanrl_utils.harness.storage.description import check_spaces
from cleanrl_utils.harness.storage.older_formats import todays_script
from cleanrl_utils.harness.storage.pytrees import named_leaves, to_fields, without_buffer
from cleanrl_utils.harness.storage.restoring import restore_state

ARCHIVES = {version: ROOT / f"tests/data/release-{version}.tar.xz" for version in ("0.1.0", "0.2.0")}
TODAY = {name(script): script for script in SCRIPTS}
each_release = pytest.mark.parametrize("version", ARCHIVES)


def stored_shapes(version):
    with tarfile.open(ARCHIVES[version]) as archive:
        return json.load(archive.extractfile("checkpoint_shapes.json"))


SHAPES = {version: stored_shapes(version) for version in ARCHIVES}


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for version, path in ARCHIVES.items():
        with tarfile.open(path) as archive:
            archive.extractall(folder / version, filter="data")
    return folder


@pytest.fixture
def runs(releases, version, tmp_path):
    return shutil.copytree(releases / version / "runs", tmp_path / "runs")


def typed_flags(folder):
    """Those of the quick flags that this run was given."""
    flags = json.loads((folder / "config.json").read_text())["flags"]
    names = ["seed", "num_envs", "num_steps", "total_timesteps", "num_minibatches", "update_epochs", "hidden_sizes"]
    return [word for flag in names if flag in flags for word in (f"--{flag}", *np.ravel(flags[flag]))]


# ---- Users' copies of the scripts ----


@pytest.mark.parametrize("stem", SHAPES["0.2.0"])
def test_a_copy_of_a_released_script_builds_and_traces_its_iteration(releases, stem, tmp_path, monkeypatch):
    copy = import_file(releases / f"0.2.0/cleanrl/{stem}.py")
    traces = trace_only(copy, monkeypatch)
    copy.train(quick(copy, tmp_path, eval_episodes=1))
    assert traces


@pytest.mark.slow
@pytest.mark.parametrize("stem", ["ppo", "sac_continuous_action", "dqn_atari"])
def test_a_copy_of_a_released_script_trains_as_todays_does(releases, stem, tmp_path):
    copy = releases / f"0.2.0/cleanrl/{stem}.py"
    finish(start(copy, *quick_flags(TODAY[stem]), "--run-dir", "copy", cwd=tmp_path))
    TODAY[stem].train(quick(TODAY[stem], tmp_path / "today"))
    today = checkpoint(tmp_path / "today")["state"]
    if stem == "dqn_atari":  # The released script saves no buffer.
        today["buffer"] = None
    assert same(checkpoint(tmp_path / "copy")["state"], today)


@pytest.mark.slow
def test_a_copy_of_a_released_atari_script_resumes_by_refilling_its_buffer(releases, tmp_path, monkeypatch, capsys):
    copy = import_file(releases / "0.2.0/cleanrl/dqn_atari.py")
    args = quick(copy, tmp_path, env_kwargs={"img_height": 36, "img_width": 36})
    with stop_at(64, monkeypatch):
        copy.train(args)
    updates = optax.tree.get(copy.train(args).q.opt_state, "count")
    assert updates == sum(not 64 <= step < 78 for step in range(16, 128, 4))
    assert "Refilling the replay buffer" in capsys.readouterr().out


def test_a_copy_of_a_released_script_resumes_its_run_on_todays_harness(releases, tmp_path):
    folder = shutil.copytree(releases / "0.2.0/runs/ppo_stopped", tmp_path / "run")
    copy = import_file(releases / "0.2.0/cleanrl/ppo.py")
    copy.train(parse(copy, [*typed_flags(folder), "--eval-episodes", 0, "--run-dir", folder]))
    assert curves(folder)["charts/SPS"][:, 0].tolist() == [32, 64, 96, 128]
    assert any(folder.glob("cleanrl_utils/until-step-64-*/harness/run.py"))


# ---- Run folders ----


def test_an_agent_that_saw_no_contact_forces_is_not_shown_them(releases, tmp_path):
    folder = shutil.copytree(releases / "0.2.0/runs/ppo_stopped", tmp_path / "run")
    config = folder / "config.json"
    config.write_text(config.read_text().replace("CartPole-v1", "Humanoid-v4"))
    replay = parse(ppo, ["--eval-only", "--run-dir", folder])
    assert (replay.env_backend, replay.env_kwargs) == ("envpool", {"post_constraint": False})
    with pytest.raises(UserError, match="trained without the contact forces"):
        check_spaces(folder, None)


def test_a_folder_that_stored_only_the_file_with_args_says_so(releases, tmp_path):
    folder = shutil.copytree(releases / "0.2.0/runs/ppo_stopped", tmp_path / "run")
    (folder / "script.py").write_text((folder / "script.py").read_text().partition("# ---- Mathematics")[0])
    with pytest.raises(UserError, match="stored only the file with `Args`"):
        load_policy(folder)


@each_release
def test_a_run_resumes_with_its_own_script(runs):
    folder = runs / "ppo_stopped"
    flags = [*typed_flags(folder), "--eval-episodes", 0, "--run-dir", folder]
    with pytest.raises(UserError, match=f"differs from {folder}/script.py: choose another --run-dir, or repeat"):
        ppo.train(parse(ppo, flags))
    finish(start(folder / "script.py", *flags, cwd=runs))
    assert curves(folder)["charts/SPS"][:, 0].tolist() == [32, 64, 96, 128]


@each_release
def test_a_run_replays(runs):
    output = finish(tool("enjoy", runs / "ppo_finished", "--episodes", 2, cwd=runs))
    assert f"of {result(runs / 'ppo_finished')['eval_returns']}" in output


@each_release
@pytest.mark.parametrize(("script", "run"), [(ppo, "ppo_finished"), (dqn, "dqn_stopped")], ids=["ppo", "dqn"])
def test_a_run_evaluates_with_todays_script_and_opens_whole(script, runs, run, capsys):
    before = contents(runs)
    flags = ["--eval-only", "--eval-episodes", 2, "--eval-max-steps", 30, "--run-dir", runs / run]
    state = script.train(parse(script, flags))
    agent = without_buffer(checkpoint(runs / run)["state"])
    assert same(jax.tree.leaves(serialization.to_state_dict(state)), jax.tree.leaves(agent))
    assert f"of {result(runs / run)['eval_returns'] if script is ppo else '['}" in capsys.readouterr().out
    assert contents(runs) == before


class Started(Exception):
    pass


def first_state(script, flags, monkeypatch):
    """With zeros for all its values."""

    def stop(run, state, envs):
        envs.pool.close()
        raise Started(state)

    trace_only(script, monkeypatch)
    monkeypatch.setattr(TrainingRun, "start", stop)
    with pytest.raises(Started) as started:
        script.train(script.Args(**{flag: tuple(x) if isinstance(x, list) else x for flag, x in flags.items()}))
    return started.value.args[0]


@pytest.mark.parametrize(("version", "stem"), [(version, stem) for version in SHAPES for stem in SHAPES[version]])
def test_every_released_checkpoint_opens_whole_in_todays_script(version, stem, tmp_path, monkeypatch):
    stored = SHAPES[version][stem]
    ones = jax.tree.map(lambda x: np.ones(x[1:], x[0]), stored["state"], is_leaf=lambda x: isinstance(x, list))
    restored = restore_state(first_state(TODAY[stem], stored["flags"], monkeypatch), [ones], tmp_path)
    filled = [x for x in named_leaves(to_fields(restored)).values() if np.all(x == 1)]
    assert len(filled) == len(jax.tree.leaves(ones))


def test_a_released_procgen_network_gives_the_same_outputs_in_todays_modules(releases, tmp_path):
    old = import_file(releases / "0.2.0/cleanrl/ppo_procgen.py").Agent(15)
    obs = np.random.default_rng(0).integers(256, size=(1, 64, 64, 3), dtype=np.uint8)
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(old.init, jax.random.key(0), obs)
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.05, x.shape)), shapes)
    today = ppo_procgen.Agent(15)
    like = jax.eval_shape(today.init, jax.random.key(0), obs)
    like = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
    restored = restore_state(like, [to_fields(params)], tmp_path)
    (old_policy, old_value), (policy, value) = jax.jit(old.apply)(params, obs), jax.jit(today.apply)(restored, obs)
    np.testing.assert_allclose(np.c_[policy.logits, value], np.c_[old_policy.logits, old_value], rtol=1e-4, atol=1e-6)


def test_runs_of_every_release_plot_together(releases, tmp_path):
    ppo.train(quick(ppo, tmp_path / "new", exp_name="today", total_timesteps=512))
    folders = [releases / "0.1.0/runs/ppo_finished", releases / "0.2.0/runs/ppo_finished", tmp_path / "new"]
    assert [json.loads((folder / "config.json").read_text())["format"] for folder in folders] == [1, 2, 3]
    plot.main([*map(str, folders), "--out", str(tmp_path / "out")])
    with open(tmp_path / "out/runs.csv") as file:
        assert len({row["experiment"] for row in csv.DictReader(file)}) == 3


@each_release
def test_a_run_is_a_parent(runs, tmp_path):
    parent = runs / "dqn_stopped"
    sizes = json.loads((parent / "config.json").read_text())["flags"].get("hidden_sizes", dqn.Args.hidden_sizes)
    flags = {"init_from": str(parent), "learning_starts": 1000, "hidden_sizes": tuple(sizes)}
    state = dqn.train(quick(dqn, tmp_path / "child", **flags))
    assert same(state.q.params, checkpoint(parent)["state"]["q"]["params"])


def greedy_actions(folder, obs):
    params = checkpoint(folder)["state"]["params"]
    sizes = json.loads((folder / "config.json").read_text())["flags"].get("hidden_sizes", ppo.Args.hidden_sizes)
    policy, _ = ppo.Agent(2, tuple(sizes)).apply(params, obs)
    return policy.logits.argmax(axis=1).tolist()


OBS = np.float32(np.random.default_rng(0).normal(size=(50, 4)))


@pytest.mark.parametrize(
    ("version", "run"), [("0.1.0", "ppo_finished"), ("0.2.0", "ppo_finished"), ("0.2.0", "standalone_finished")]
)
def test_a_run_loads_as_a_policy(runs, run):
    assert load_policy(runs / run, greedy=True)(OBS).tolist() == greedy_actions(runs / run, OBS)


@pytest.mark.slow
@each_release
def test_a_run_exports(runs, tmp_path):
    import onnxruntime

    export.main([str(runs / "ppo_finished"), "--out", str(tmp_path / "policy.onnx")])
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": OBS})
    assert actions.tolist() == greedy_actions(runs / "ppo_finished", OBS)


def test_each_script_of_format_1_is_known_by_its_code(releases):
    for path in (releases / "0.1.0/cleanrl").glob("[!_]*.py"):
        assert todays_script(path) == ROOT / "cleanrl" / path.name


@pytest.mark.parametrize("version", ["0.1.0"])
def test_an_edited_script_of_format_1_loads_only_through_one_of_todays(runs):
    folder = runs / "ppo_finished"
    (folder / "script.py").write_text((folder / "script.py").read_text() + "EDITED = True\n")
    with pytest.raises(UserError, match=r"an edited script of release 0\.1\.0"):
        load_policy(folder)
    assert load_policy(folder, script=ppo.__file__)(OBS[0]) in (0, 1)
