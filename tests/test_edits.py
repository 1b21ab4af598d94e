"""Copies of ppo.py, changed as researchers change them."""

import contextlib
import itertools
import json
from typing import NamedTuple

import equinox as eqx
import imageio.v3 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripts
from flax import nnx
from scripts import checkpoint, contents, curves, finish, quick_flags, result, same, start, stop_at
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanrl import ppo
from cleanrl_utils import load_policy
from cleanrl_utils.harness.errors import Diverged, UserError

RECORD = "            run.record(state, episodes, metrics, env_state)\n"
LOOP = "        for remaining in run.iterations(args.batch_size):\n"
ITERATED = "    return state, env_state, episodes, metrics\n"


def quick(script, folder, **flags):
    """With no hidden layer, which halves the time to compile."""
    return scripts.quick(script, folder, hidden_sizes=(), **flags)


@pytest.fixture
def edit(tmp_path):
    def make(edits, **names):
        idea = scripts.edited_copy(ppo, tmp_path, edits)
        vars(idea).update(names)
        return idea

    return make


def with_field(first, then="state.extra"):
    """The edits for a field `extra` of the state, which starts as `first` and becomes `then` in each iteration."""
    return {
        "    opt_state: optax.OptState\n": "    opt_state: optax.OptState\n    extra: Any\n",
        "opt_state=opt_state, key=key)": f"opt_state=opt_state, key=key, extra={first})",
        ITERATED: f"    state = state._replace(extra={then})\n{ITERATED}",
    }


def after_record(*lines):
    return {RECORD: RECORD + "".join(f"            {line}\n" for line in lines)}


# ---- Leaving the loop ----


@pytest.mark.parametrize("num_seeds", [1, 2])
def test_a_break_finishes_the_run_where_it_stopped(edit, tmp_path, num_seeds):
    idea = edit(after_record("if run.step == 64:", "    break"))
    args = quick(idea, tmp_path / "run", eval_episodes=2, num_seeds=num_seeds)
    idea.train(args)
    folder = tmp_path / ("run" if num_seeds == 1 else "run/seed-2")
    assert result(folder)["steps"] == checkpoint(folder)["step"] == 64
    assert result(folder)["stopped_early"]
    assert curves(folder)["eval/episodic_return"].tolist() == [[64, np.mean(result(folder)["eval_returns"])]]
    before = contents(folder)
    idea.train(args)
    assert contents(folder) == before


def test_a_return_from_inside_the_loop_finishes_it_too(edit, tmp_path):
    idea = edit(after_record("return state"))
    idea.train(quick(idea, tmp_path / "run"))
    assert result(tmp_path / "run")["steps"] == 32


def test_an_exception_in_the_loop_saves_the_run_and_does_not_finish_it(edit, tmp_path):
    idea = edit(after_record("assert run.step < 64"))
    with pytest.raises(AssertionError):
        idea.train(quick(idea, tmp_path / "run"))
    assert checkpoint(tmp_path / "run")["step"] == 64
    assert not (tmp_path / "run/result.json").exists()


@pytest.mark.parametrize("recorded", [0, 1])
def test_an_iteration_that_is_not_recorded_stops_the_run(edit, tmp_path, recorded):
    skip = f"            if next(count) == {recorded}:\n                continue\n"
    idea = edit({RECORD: skip + RECORD}, count=itertools.count())
    with pytest.raises(UserError, match=r"call run\.record in every iteration"):
        idea.train(quick(idea, tmp_path / "run"))
    assert not (tmp_path / "run/result.json").exists()


@pytest.mark.parametrize("line", ["continue", "break", "raise SystemExit"])
def test_an_iteration_ends_before_its_environments_close(edit, tmp_path, line):
    """Otherwise EnvPool is freed while it is being stepped, and the process hangs or crashes."""
    ready = []
    on_closing = "run.training_envs.callback(lambda: ready.append(episodes.over.is_ready()))"
    idea = edit({RECORD: f"            {on_closing}\n            {line}\n"}, ready=ready)
    args = quick(idea, tmp_path / "run", num_steps=8192, total_timesteps=10**6)
    with contextlib.suppress(UserError, SystemExit):
        idea.train(args)
    assert ready == [True]


# ---- Arguments that the seeds share ----


class Teacher(NamedTuple):
    mean: jax.Array
    std: jax.Array


MEAN, STD = jnp.array([1.0, 2, 3]), jnp.array([10.0, 20, 30])  # as long as there are seeds
GIVEN = {
    '    args: Args, agent: Agent, envs: "Envs", state:': '    args: Args, agent: Agent, envs: "Envs", given, state:',
    ITERATED: f"    metrics['given'] = sum(x.sum() for x in jax.tree.leaves(given))\n{ITERATED}",
}


def sums_given(folder):
    return [curves(folder / f"seed-{seed}")["given"][0, 1] for seed in (1, 2, 3)]


@pytest.mark.parametrize(
    "given",
    [(MEAN, STD), Teacher(MEAN, STD), {"obs": np.stack([MEAN, STD], axis=1)}],
    ids=["tuple", "teacher", "data set"],
)
def test_each_seed_gets_the_whole_of_a_fixed_argument(edit, tmp_path, given):
    idea = edit(GIVEN | {"iterate, args, agent, envs)": "iterate, args, agent, envs, FIXED)"}, FIXED=given)
    idea.train(quick(idea, tmp_path / "run", num_seeds=3, total_timesteps=32))
    assert sums_given(tmp_path / "run") == [66, 66, 66]


@pytest.mark.parametrize(
    "given", ["run.per_seed([jnp.array([n, n]) for n in (1, 2, 3)])", "run.once(lambda args: 2 * args.seed, args)"]
)
def test_each_seed_gets_its_own_part_of_what_the_run_stacked(edit, tmp_path, given):
    idea = edit(GIVEN | {"iterate, args, agent, envs)": f"iterate, args, agent, envs, {given})"})
    idea.train(quick(idea, tmp_path / "run", num_seeds=3, total_timesteps=32))
    assert sums_given(tmp_path / "run") == [2, 4, 6]


@pytest.mark.slow
def test_a_network_can_be_initialised_inside_the_iteration_of_ten_seeds(edit, tmp_path, all_cores):
    """In a process of its own, since JAX's batched QR factorisation would hang this one."""
    shrink = "jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, state.params, agent.init(key, env_state.obs))"
    idea = edit({ITERATED: f"    state = state._replace(params={shrink})\n{ITERATED}"})
    finish(start(idea.__file__, *quick_flags(ppo), "--num-seeds", 10, "--run-dir", "run", cwd=tmp_path))
    assert result(tmp_path / "run/seed-10")["steps"] == 128


# ---- What a checkpoint holds ----


def as_arrays(state):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(state)]


ADD_ONE = "jax.tree.map(lambda x: x + 1, state.extra)"
STATES = {
    "typed keys": {"jax.random.PRNGKey": "jax.random.key"},
    "NNX state": with_field("nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(key)))", ADD_ONE),
    "Equinox module": with_field("eqx.nn.Linear(2, 3, key=key)", ADD_ONE),
    "scores from -inf": with_field("jnp.full(9, -jnp.inf)", "jnp.roll(state.extra, 1).at[0].set(remaining)"),
}


@pytest.mark.parametrize(("kind", "num_seeds"), [*((kind, 1) for kind in STATES), ("typed keys", 2)])
def test_any_pytree_of_arrays_is_saved_and_resumed(edit, tmp_path, monkeypatch, kind, num_seeds):
    seen = {}
    idea = edit(STATES[kind] | after_record("SEEN[run.step] = state"), nnx=nnx, eqx=eqx, SEEN=seen)
    args = quick(idea, tmp_path / "run", num_seeds=num_seeds)
    with stop_at(64, monkeypatch):
        idea.train(args)
    restored = idea.train(quick(idea, tmp_path / "run", num_seeds=num_seeds, eval_only=True, eval_episodes=1))
    assert jax.tree.structure(restored) == jax.tree.structure(seen[64])
    assert same(as_arrays(restored), as_arrays(seen[64]))
    idea.train(args)
    assert list(seen) == [32, 64, 96, 128]


def test_a_state_that_no_checkpoint_can_hold_is_refused_before_training(edit, tmp_path):
    edits = with_field("None") | {"run.start(state, envs)": "run.start(state._replace(extra={'f': print}), envs)"}
    idea = edit(edits)
    with pytest.raises(UserError, match="state/extra/f is of type builtin_function"):
        idea.train(quick(idea, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_a_state_that_changes_its_shape_is_refused_at_once(edit, tmp_path):
    idea = edit(with_field("jnp.zeros(0)", "jnp.append(state.extra, 1.0)"))
    with pytest.raises(UserError, match=r"state/extra was \(0,\) in run.start, and is \(1,\)"):
        idea.train(quick(idea, tmp_path / "run"))


def test_a_nan_among_scores_that_start_at_minus_infinity_is_not_saved(edit, tmp_path):
    idea = edit(with_field("jnp.full(9, -jnp.inf)", "state.extra.at[0].set(jnp.nan)"))
    with pytest.raises(Diverged, match="state/extra has nan"):
        idea.train(quick(idea, tmp_path / "run"))
    assert not (tmp_path / "run/checkpoints").exists()


# ---- Starting from another run, and flags ----


def test_a_second_optimiser_starts_afresh_whatever_its_name(edit, tmp_path, capsys):
    step = """
def step_model(extra):
    change, model_opt = SECOND.update(jnp.ones(2), extra["model_opt"])
    return {"model": extra["model"] + change, "model_opt": model_opt}


SECOND = optax.sgd(optax.linear_schedule(1.0, 0.0, 4))


def iterate("""
    first = '{"model": jnp.zeros(2), "model_opt": SECOND.init(jnp.zeros(2))}'
    idea = edit(with_field(first, "step_model(state.extra)") | {"\ndef iterate(": step})
    parent = idea.train(quick(idea, tmp_path / "parent"))
    child = idea.train(quick(idea, tmp_path / "child", init_from=str(tmp_path / "parent")))
    assert (parent.extra["model"][0], child.extra["model"][0]) == (-2.5, -5)
    listed = "Inherited: params, extra/model. Initialised anew: opt_state, extra/model_opt, key."
    assert listed in capsys.readouterr().out


def test_a_users_flag_is_part_of_the_experiment_unless_declared_not_to_be(edit, tmp_path):
    flags = "    eval_mix: float = 0.0\n    note: int = dataclasses.field(default=0, metadata={'training': False})\n"
    idea = edit({"    gamma: float = 0.99": f"{flags}    gamma: float = 0.99"})
    idea.train(quick(idea, tmp_path / "run", total_timesteps=32))
    training_flags = json.loads((tmp_path / "run/config.json").read_text())["training_flags"]
    assert ("eval_mix" in training_flags, "note" in training_flags) == (True, False)
    idea.train(quick(idea, tmp_path / "run", total_timesteps=32, note=1))
    with pytest.raises(UserError, match=r"trained with --eval-mix 0\.0"):
        idea.train(quick(idea, tmp_path / "run", total_timesteps=32, eval_mix=0.5))


def test_a_copy_with_a_field_of_its_own_loads_as_a_policy(edit, tmp_path):
    idea = edit(with_field("jnp.full(9, -jnp.inf)") | STATES["typed keys"] | after_record("break"))
    state = idea.train(quick(idea, tmp_path / "run"))
    obs = np.random.default_rng(0).normal(size=(50, 4))
    policy, _ = ppo.Agent(2, ()).apply(state.params, obs)
    assert load_policy(tmp_path / "run", greedy=True)(obs).tolist() == policy.logits.argmax(axis=1).tolist()


# ---- Logging more than numbers ----


def test_a_scripts_own_event_files_stay(edit, tmp_path, monkeypatch):
    opening = "        from tensorboard.summary import Writer\n\n        writer = Writer(str(run.dir))\n"
    edits = {"        agent = make_network(args, envs)\n": f"        agent = make_network(args, envs)\n{opening}"}
    idea = edit(edits | after_record("writer.add_scalar('own', 1.0, run.step)", "writer.flush()"))
    with stop_at(64, monkeypatch):
        idea.train(quick(idea, tmp_path / "run"))
    idea.train(quick(idea, tmp_path / "run"))
    assert not any((tmp_path / "run").glob("earlier-start-*"))
    assert [event.step for event in EventAccumulator(str(tmp_path / "run")).Reload().Tensors("own")] == [
        32,
        64,
        96,
        128,
    ]


ARRAYS = {
    "from cleanrl_utils.harness.run": "from cleanrl_utils.harness.metrics import Histogram, Image\n"
    "from cleanrl_utils.harness.run",
    ITERATED: f"    metrics['seeds'] = Histogram(jnp.full((5, 7), args.seed))\n{ITERATED}",
} | after_record("run.log(run.step, {'eye': Image(jnp.eye(3, 4))})")


def test_histograms_and_images_reach_tensorboard(edit, tmp_path):
    idea = edit(ARRAYS)
    idea.train(quick(idea, tmp_path / "run", num_seeds=2, total_timesteps=32))
    events = EventAccumulator(str(tmp_path / "run/seed-2")).Reload()
    (histogram,), (image,) = events.Histograms("seeds"), events.Images("eye")
    assert (histogram.step, sum(histogram.histogram_value.bucket), histogram.histogram_value.sum) == (32, 35, 70)
    np.testing.assert_array_equal(imageio.imread(image.encoded_image_string), 255 * np.eye(3, 4))


@pytest.mark.slow
def test_histograms_and_images_reach_weights_and_biases(edit, tmp_path):
    finish(start(edit(ARRAYS).__file__, *quick_flags(ppo), "--track", cwd=tmp_path))
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    assert b'"histogram"' in next(folder.glob("*.wandb")).read_bytes()
    np.testing.assert_array_equal(imageio.imread(next(folder.rglob("eye*.png"))), 255 * np.eye(3, 4))


def test_an_array_among_the_metrics_is_refused_by_name(edit, tmp_path):
    idea = edit({ITERATED: f"    metrics['advantages'] = advantage\n{ITERATED}"})
    with pytest.raises(UserError, match=r"the metric advantages is an array.*Histogram"):
        idea.train(quick(idea, tmp_path / "run"))


# ---- A curriculum ----


def before_iteration(line):
    return {LOOP: f"{LOOP}            {line}\n"}


@pytest.mark.parametrize("backend", ["gymnasium", "subprocess"])
def test_the_copies_of_a_python_environment_can_be_changed(edit, tmp_path, backend):
    seen = []
    edits = before_iteration("envs.set_attr('pay', 1.0 + run.step, indices=[1])")
    edits |= after_record("SEEN.append((envs.get_attr('pay'), envs.env_method('act', 0, indices=[0])))")
    idea = edit(edits, SEEN=seen)
    flags = {"env_id": "probes:Count-v0", "env_backend": backend, "total_timesteps": 64, "eval_episodes": 1}
    idea.train(quick(idea, tmp_path / "run", **flags))
    assert seen == [([1, 1], [(1, False, False)]), ([1, 33], [(1, False, False)])]
    assert curves(tmp_path / "run")["charts/episodic_return"][:, 1].tolist() == [3] * 8 + [3, 99] * 4
    assert result(tmp_path / "run")["eval_returns"] == [3]


@pytest.mark.parametrize("num_seeds", [1, 2])
def test_each_copy_of_a_jax_task_can_have_its_own_parameters(edit, tmp_path, num_seeds):
    idea = edit(before_iteration("env_state = envs.set_params(env_state, max_steps_in_episode=[3, 7])"))
    flags = {"env_id": "gymnax/CartPole-v1", "num_seeds": num_seeds, "total_timesteps": 32}
    idea.train(quick(idea, tmp_path / "run-{seed}", **flags))
    folder = tmp_path / f"run-{num_seeds}"
    assert curves(folder)["charts/episodic_length"][:, 1].tolist() == [3, 3, 7, 3, 3, 7]


@pytest.mark.parametrize(
    ("flags", "line", "message"),
    [
        ({"env_id": "probes:Count-v0"}, "envs.set_attr('pey', 2)", "has the attribute 'pey'"),
        ({"env_id": "probes:Count-v0"}, "envs.set_attr('pay', 2, indices=[2])", "from 0 to 1"),
        ({"env_id": "probes:Count-v0"}, "envs.set_params(env_state, pay=2)", "use envs.set_attr"),
        ({"env_id": "probes:Count-v0", "env_backend": "subprocess"}, "envs.pool.envs", "use envs.get_attr"),
        ({"env_id": "CartPole-v1"}, "envs.get_attr('gravity')", "pass --env-backend gymnasium"),
        ({"env_id": "gymnax/CartPole-v1"}, "envs.set_params(env_state, gravy=2)", "has no field gravy"),
        ({"env_id": "gymnax/CartPole-v1"}, "envs.set_params(env_state, gravity=[1, 2, 3])", r"broadcast to \(2,\)"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(edit, tmp_path, flags, line, message):
    idea = edit(before_iteration(line))
    with pytest.raises(UserError, match=message):
        idea.train(quick(idea, tmp_path / "run", **flags))
