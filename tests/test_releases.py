"""The two promises: programs written against a release keep working, and its run folders keep opening.

data/release-0.1.0.tar.xz has that release's `cleanrl` and `cleanrl_utils`, and three small run folders that it made.
"""

import csv
import inspect
import json
import shutil
import tarfile
from functools import partial

import jax
import numpy as np
import pytest
from flax import serialization
from launches import tool
from scripts import (
    RELEASED,
    ROOT,
    checkpoint,
    contents,
    curves,
    each,
    finish,
    import_file,
    is_procgen,
    name,
    offered,
    parse,
    quick,
    result,
    same,
    start,
)

from cleanrl import dqn, ppo, ppo_continuous_action
from cleanrl_utils import load_policy, plot
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.storage.older_formats import todays_script
from cleanrl_utils.harness.storage.restoring import restore_state

ARCHIVE = ROOT / "tests/data/release-0.1.0.tar.xz"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def runs(release, tmp_path):
    return shutil.copytree(release / "runs", tmp_path / "runs")


def released(release, module):
    return import_file(release / f"{module}.py")


def test_format_1_resumes_with_its_own_script(runs):
    folder = runs / "ppo_stopped"
    flags = "--num-envs 2 --num-steps 16 --total-timesteps 128 --num-minibatches 2 --update-epochs 1".split()
    with pytest.raises(UserError, match=f"differs from {folder}/script.py: use that"):
        ppo.train(parse(ppo, [*flags, "--run-dir", folder]))
    finish(start(folder / "script.py", *flags, "--eval-episodes", 0, "--run-dir", folder, cwd=runs))
    assert curves(folder)["charts/SPS"][:, 0].tolist() == [32, 64, 96, 128]


def test_format_1_replays(runs):
    output = finish(tool("enjoy", runs / "ppo_finished", "--episodes", 2, cwd=runs))
    assert f"of {result(runs / 'ppo_finished')['eval_returns']}" in output


@pytest.mark.parametrize(("script", "run"), [(ppo, "ppo_finished"), (dqn, "dqn_stopped")], ids=["ppo", "dqn"])
def test_format_1_evaluates_with_todays_script_and_opens_whole(script, runs, run, capsys):
    before = contents(runs)
    flags = ["--eval-only", "--eval-episodes", 2, "--eval-max-steps", 30, "--run-dir", runs / run]
    state = script.train(parse(script, flags))
    assert same(jax.tree.leaves(serialization.to_state_dict(state)), jax.tree.leaves(checkpoint(runs / run)["state"]))
    assert f"of {result(runs / run)['eval_returns'] if script is ppo else '['}" in capsys.readouterr().out
    assert contents(runs) == before


@each(RELEASED)
def test_every_scripts_released_state_opens_whole(script, release, tmp_path):
    old = released(release, f"cleanrl/{name(script)}")
    args = quick(script, tmp_path, **offered(script, {"separate_optimisers": True}))
    envs = script.Envs(args, [1, 2])
    network = script.make_network(args, envs)
    today = jax.eval_shape(partial(script.initialise, args, network, envs))
    names = ["first_phasic_state", "first_state", "initialise_lstm", "initialise", "begin"]
    first = next(getattr(old, function) for function in names if hasattr(old, function))
    then = jax.eval_shape(
        partial(first, args, old_network(old, network), envs.first_obs if is_procgen(script) else envs)
    )
    if not is_procgen(script):
        today, then = today[0], then[0]
    if script is ppo_continuous_action:
        then = then._replace(normaliser=jax.eval_shape(partial(old.Normaliser.initial, 17)))
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), serialization.to_state_dict(then))
    restored = restore_state(today, [zeros], tmp_path)
    assert jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), restored) == today


def old_network(old, network):
    fields = {field: value for field, value in vars(network).items() if field in inspect.get_annotations(type(network))}
    fields.pop("hidden_sizes", None)
    return getattr(old, type(network).__name__)(**fields)


def test_format_1_plots_beside_format_2(runs, tmp_path):
    ppo.train(quick(ppo, runs / "new", exp_name="today", total_timesteps=512))
    assert [json.loads((runs / run / "config.json").read_text())["format"] for run in ("ppo_finished", "new")] == [1, 2]
    plot.main([str(runs), "--out", str(tmp_path / "out")])
    with open(tmp_path / "out/runs.csv") as file:
        assert {row["experiment"] for row in csv.DictReader(file)} == {"ppo", "today"}


def test_each_released_script_is_known_by_its_code(release):
    for path in (release / "cleanrl").glob("[!_]*.py"):
        assert todays_script(path) == ROOT / "cleanrl" / path.name


def test_format_1_is_a_parent(runs, tmp_path):
    state = dqn.train(quick(dqn, tmp_path / "child", init_from=str(runs / "dqn_stopped"), learning_starts=1000))
    assert same(state.q.params, checkpoint(runs / "dqn_stopped")["state"]["q"]["params"])


def test_format_1_loads_as_a_policy_unless_it_was_edited(runs):
    folder = runs / "ppo_finished"
    obs = np.random.default_rng(0).normal(size=(50, 4))
    policy, _ = ppo.Agent(2, (64, 64)).apply(checkpoint(folder)["state"]["params"], obs)
    assert load_policy(folder, greedy=True)(obs).tolist() == policy.logits.argmax(axis=1).tolist()
    (folder / "script.py").write_text((folder / "script.py").read_text() + "EDITED = True\n")
    with pytest.raises(UserError, match=r"an edited script of release 0\.1\.0"):
        load_policy(folder)
    assert load_policy(folder, script=ppo.__file__)(obs[0]) in (0, 1)
