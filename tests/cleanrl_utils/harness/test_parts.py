"""The harness's small parts, each against the plain way of doing the same."""

import ast
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripts import ROOT, quick
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from cleanrl import ppo
from cleanrl_utils.harness.envs import Timestep
from cleanrl_utils.harness.loops import every, for_range, scan_until
from cleanrl_utils.harness.projects.source import code_hash
from cleanrl_utils.harness.storage.events import EventWriter
from cleanrl_utils.harness.training.evaluation import Evaluator
from cleanrl_utils.harness.training.summaries import read_metrics
from cleanrl_utils.standalone import our_imports


def imports_of(folder):
    """The modules of this distribution that the files in `folder` import."""
    trees = [ast.parse(path.read_text()) for path in (ROOT / folder).rglob("*.py")]
    return {tuple(module.split(".")) for tree in trees for _, module in our_imports(tree)}


def test_the_harness_imports_no_script_and_no_tool():
    assert {module[:2] for module in imports_of("cleanrl_utils/harness")} == {("cleanrl_utils", "harness")}


def test_the_top_level_of_the_harness_is_what_the_scripts_import():
    top_level = {path.stem for path in (ROOT / "cleanrl_utils/harness").glob("[!_]*.py")}
    for_edits = {"metrics", "progress"}  # Released scripts import the second.
    assert imports_of("cleanrl") == {("cleanrl_utils", "harness", name) for name in top_level - for_edits}


@pytest.mark.parametrize(
    ("edited", "alike"),
    [
        (b'"""Other."""\r\ndef f(x):\r\n\t# why\r\n\treturn (x\r\n+ 1, \'a\')\r\n', True),
        (b'\xef\xbb\xbfdef f(x):\n    "Doc."\n    return x + 1, "a"', True),
        (b'def f(x):\n    return x + 1.0, "a"', False),
        (b'def f(x):\n    return x + True, "a"', False),
        (b'def f(x):\n    return x - 1, "a"', False),
        (b'def f(x):\n    return x + 1, "a "', False),
    ],
)
def test_code_is_named_by_what_it_does(edited, alike):
    assert (code_hash(edited) == code_hash(b'def f(x):\n    return x + 1, "a"\n')) == alike


def test_the_name_of_code_stays_as_released():
    assert code_hash(b'async def f(x, *, y=None):\n    return f"{x!r:>{y}}", [0, b"", ...]\n') == "db0376c6"


@given(st.lists(st.tuples(st.integers(0, 2**40), st.floats(width=32, allow_nan=False)), max_size=5))
def test_tensorboard_reads_what_the_event_file_was_given(tmp_path_factory, points):
    folder = tmp_path_factory.mktemp("events")
    events = EventWriter(folder)
    with events.file:
        events.write_scalars(("a", "é"), [step for step, _ in points], [[x, -x] for _, x in points])
    loaded = LegacyEventFileLoader(str(next(folder.iterdir()))).Load()
    found = [(event.step, value.tag, value.simple_value) for event in loaded for value in event.summary.value]
    assert found == [row for step, x in points for row in [(step, "a", x), (step, "é", -x)]]


@pytest.mark.parametrize(
    ("stop", "total", "logged"), [(8, 9, {"all": 4.5, "thirds": 4.5}), (3, 0, {"all": 2}), (1, 0, {})]
)
def test_loops_log_the_mean_of_what_ran(stop, total, logged):
    def turn(state, i):
        state, metrics = every(3, i, lambda state: (state + i, {"thirds": 1.0 * i}), state)
        return state, metrics | {"all": 1.0 * i}

    state, metrics = for_range(2, stop, turn, jnp.int32(0))
    assert (state, read_metrics(metrics, 1)) == (total, [logged])


def test_a_scan_that_stops_early_has_the_mean_of_the_turns_that_ran():
    state, outputs = scan_until(lambda x: x > 2, lambda state, x: (state + x, x), 0.0, jnp.array([1.0, 5, 7, 9]))
    assert (state, outputs.mean()) == (6, 3)


def test_a_field_added_to_the_timestep_leaves_the_evaluation_right(tmp_path):
    Richer = namedtuple("Richer", [*Timestep._fields, "alive"])

    class Envs(ppo.Envs):
        def step(self, handle, action):
            handle, timestep = super().step(handle, action)
            return handle, Richer(*timestep, alive=~timestep.episode_over)

    args = quick(ppo, tmp_path, env_id="probes:Count-v0", env_kwargs={"length": 9}, eval_episodes=2)
    evaluator = Evaluator(Envs, lambda args, envs, state, obs, key: jax.random.randint(key, (len(obs),), 0, 2))
    np.testing.assert_array_equal(evaluator.evaluate(args, None).returns, [[9, 9]])
