"""What every script owes its user. Compiling is what costs, so each is trained once for all of these."""

import ast
import json
import re
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import imageio.v2 as imageio
import jax
import numpy as np
import optax
import pytest
from scripts import (
    ALL_SCRIPTS,
    SCRIPTS,
    checkpoint,
    contents,
    curves,
    each,
    has_goals,
    offered,
    parse,
    quick,
    result,
    same,
    stop_at,
    tags,
)
from selection import each_slow_except, slow_except

from cleanrl import dqn, dqn_atari, ppo, ppo_continuous_action, ppo_procgen
from cleanrl_utils.harness.atari import EnvPoolGames
from cleanrl_utils.harness.simulators.python.checks import sample_observations
from cleanrl_utils.harness.simulators.reuse import Reuse
from cleanrl_utils.harness.training.eval_programs import are_set_up_alike
from cleanrl_utils.policy.loading import load_agent

EVALUATION = {"eval_episodes": 1, "eval_max_steps": 24}


def smaller(script):
    """Narrow layers, and the least frames that the Nature CNN takes."""
    if issubclass(script.Envs, EnvPoolGames):
        return {"env_kwargs": {"img_height": 36, "img_width": 36}}
    short_episodes = {"env_kwargs": {"max_episode_steps": 7}} if has_goals(script) else {}  # It learns from whole ones.
    return offered(script, {"hidden_sizes": (16,)}) | short_episodes


@pytest.fixture(scope="module", params=slow_except(SCRIPTS, quick=[ppo, dqn]))
def trained(request, tmp_path_factory):
    script, folder = request.param, tmp_path_factory.mktemp("trained") / "run"
    with chdir(folder.parent), redirect_stdout(StringIO()) as output:
        state = script.train(quick(script, folder, capture_video=True, **EVALUATION, **smaller(script)))
    return SimpleNamespace(script=script, folder=folder, state=jax.device_get(state), output=output.getvalue())


def test_it_says_where_it_runs(trained):
    assert re.fullmatch(rf"backend: \w+, device: .+, run folder: {trained.folder}", trained.output.splitlines()[0])


def test_the_folder_has_its_code_flags_and_result(trained):
    config = json.loads((trained.folder / "config.json").read_text())
    assert (trained.folder / "script.py").read_bytes() == Path(trained.script.__file__).read_bytes()
    assert (config["format"], config["flags"]["num_steps"], config["versions"]["jax"]) == (3, 16, jax.__version__)
    assert result(trained.folder)["steps"] == checkpoint(trained.folder)["step"] == 128


def test_it_logs_its_tags_once_an_iteration(trained):
    logged = curves(trained.folder)
    assert tags(trained.script) | {"eval/episodic_return"} <= set(logged)
    assert logged["charts/SPS"][:, 0].tolist() == [32, 64, 96, 128]


def test_it_records_an_episode_in_which_something_moves(trained):
    frames = imageio.mimread(trained.folder / "videos/128.mp4")
    assert 5 < len(frames) <= 24
    assert not np.array_equal(frames[0], frames[-1])


def test_its_checkpoint_replays_the_final_evaluation_and_changes_nothing(trained, capsys):
    before = contents(trained.folder)
    flags = ["--eval-only", "--eval-episodes", 1, "--eval-max-steps", 24, "--run-dir", trained.folder]
    state = trained.script.train(parse(trained.script, flags))
    if hasattr(state, "buffer"):  # An evaluation makes none.
        assert jax.tree.leaves(state.buffer) == []
        state = state._replace(buffer=trained.state.buffer)
    assert same(state, trained.state)
    assert capsys.readouterr().out.splitlines()[-1] in trained.output.splitlines()
    assert contents(trained.folder) == before


def test_its_evaluations_can_share_their_compiled_code(trained):
    agent = load_agent(trained.folder, "best", greedy=True)
    reuse, opened = Reuse(), []
    for seed in (1, 2):
        with reuse.opening():
            opened.append(agent.evaluator.make_envs(agent.args, [seed]))
        opened[-1].pool.close()
    opens_its_own_games = hasattr(trained.script, "open_game")
    assert are_set_up_alike(*opened) != opens_its_own_games


def test_its_agent_loads_as_a_function_from_observations_to_actions(trained):
    agent = load_agent(trained.folder, "best", greedy=True)
    memory = agent.evaluator.blank_memory and agent.evaluator.blank_memory(3)
    obs = sample_observations(agent.spaces.observation, 3)
    action, _ = jax.eval_shape(agent.decide, agent.state, obs, jax.random.key(0), memory)
    assert jax.tree.map(np.shape, action) == jax.tree.map(lambda x: (3, *np.shape(x)), agent.spaces.action.sample())


# Each has something of its own to take up again.
@each_slow_except([ppo_continuous_action, ppo_procgen, dqn, dqn_atari], quick=[ppo_continuous_action, dqn])
def test_it_resumes_with_all_its_state(script, probe, tmp_path, monkeypatch):
    args = probe("Count")
    with stop_at(64, monkeypatch):
        script.train(args)
    state = script.train(args)
    assert curves(tmp_path)["charts/SPS"][:, 0].tolist() == [32, 64, 96, 128]
    if script is dqn:
        assert state.buffer.added == 96  # One step in four only resets.
    elif script is dqn_atari:
        assert optax.tree.get(state.q.opt_state, "count") == len(range(16, 128, 4))
    else:
        assert optax.tree.get(state.opt_state, "count") == 8
        assert (state.moments if script is ppo_procgen else state.normaliser.returns).seen == 96


@each(ALL_SCRIPTS)
def test_it_imports_only_the_harness_from_this_repository(script):
    nodes = list(ast.walk(ast.parse(Path(script.__file__).read_text())))
    modules = ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    ours = [module for module in modules if module.startswith(("cleanrl", "benchmark", "tools", "."))]
    assert ours
    assert all(module.startswith("cleanrl_utils.harness.") for module in ours)
