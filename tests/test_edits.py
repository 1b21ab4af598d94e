"""Copies of a script, changed as researchers change them."""

import itertools
import signal
from contextlib import ExitStack, suppress

import equinox as eqx
import imageio.v3 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scripts import assert_close, finish, refused, same, start
from selection import slow
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary import Writer
from toy_runs import ITERATED, LOOP, RECORD, Run, in_tmp_path  # noqa: F401

from cleanrl_utils import load_policy
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.metrics import Histogram, Image


def edit(edits, **names):
    return Run().edit(edits, **names)


def in_iteration(line):
    return {ITERATED: f"    {line}\n{ITERATED}"}


def before_iteration(line):
    return {LOOP: f"{LOOP}            {line}\n"}


def before_record(line):
    return {RECORD: f"            {line}\n{RECORD}"}


def after_record(line):
    return {RECORD: f"{RECORD}            {line}\n"}


def with_field(first, then="state.extra"):
    """The edits for a field `extra` of the state, which starts as `first` and becomes `then` in each iteration."""
    edits = {'buffer key")': 'buffer key extra")', "buffer, key)": f"buffer, key, {first})"}
    return edits | in_iteration(f"state = state._replace(extra={then})")


# ---- Leaving the loop ----


@pytest.mark.parametrize("num_seeds", [1, 2])
def test_a_break_finishes_the_run_where_it_stopped(num_seeds):
    run = Run("{seed}", eval_episodes=2, num_seeds=num_seeds).edit(after_record("if run.step == 64: break")).train()
    last = Run(str(num_seeds))
    assert last.result["steps"] == last.saved_step == last.steps()[-1] == 64
    assert last.result["stopped_early"]
    assert last.curves["eval/episodic_return"][0] == pytest.approx([64, np.mean(last.result["eval_returns"])])
    with last.untouched():
        run.train()


def test_a_return_from_inside_the_loop_finishes_it_too():
    run = edit(after_record("return state")).train()
    assert run.result["steps"] == 32
    assert same(run.saved_state["params"], run.state.params)


def test_an_exception_in_the_loop_saves_the_run_and_does_not_finish_it():
    run = edit(after_record("assert run.step < 64, 'mine'")).fails("mine", AssertionError)
    assert (run.saved_step, run.steps(), run.is_finished) == (64, [32, 64], False)


@pytest.mark.parametrize("recorded", [0, 1])
def test_an_iteration_that_is_not_recorded_stops_the_run(recorded):
    run = edit(before_record(f"if next(count) == {recorded}: continue"), count=itertools.count())
    assert not run.fails(r"call run\.record in every iteration").is_finished


CALL = "compiled_iterate(state, env_state, remaining)"
AGAIN = f"state, env_state, episodes, metrics = {CALL}"


@pytest.mark.parametrize(
    "edits, num_seeds",
    [
        (before_record(AGAIN), 1),
        (before_record(f"for _ in range(3): {AGAIN}"), 2),
        (after_record(CALL), 1),
        (before_iteration("run.jit(lambda *given: iterate(args, envs, *given))(state, env_state, 1.0)"), 1),
    ],
    ids=["twice", "in a loop", "dropped", "by another function"],
)
def test_steps_that_are_played_and_not_recorded_stop_the_run(edits, num_seeds):
    edit(edits).fails(r"steps were played and not counted: call run\.record after each", num_seeds=num_seeds)


@pytest.mark.parametrize(
    "edits",
    [
        {LOOP: f"        state, env_state, *_ = compiled_iterate(state, env_state, 1.0)\n{LOOP}"},
        after_record("run.jit(lambda own, x: iterate(args, own, x, first_env_state(own), 0)[1:], envs)(state)"),
        before_record("episodes = run.jit(lambda x: x._replace(returns=2 * x.returns))(episodes)"),
    ],
    ids=["a warm-up", "an evaluation on the training task", "a function of the episodes"],
)
def test_episodes_that_are_not_an_iterations_need_no_record(edits):
    assert edit(edits).train(total_timesteps=64).steps() == [32, 64]


JOINED = "episodes = jax.tree.map(lambda *both: jnp.vstack(both), first, episodes)"


@pytest.mark.parametrize("line", [f"{RECORD.strip()}; {AGAIN}", f"first = episodes; {AGAIN}; {JOINED}"])
def test_two_iterations_in_one_turn_of_the_loop_count_if_both_are_recorded(line):
    flags = {"env_kwargs": {"edge": 9.0}, "total_timesteps": 192, "eval_episodes": 1, "eval_frequency": 96}
    run = edit(before_record(line)).train(**flags)
    assert (run.saved_step, run.state.opt_state, run.values("charts/episodic_length")) == (192, 6, [5] * 32)
    assert run.steps("eval/episodic_return") == [128, 192]


def test_a_scripts_own_evaluation_in_other_environments_is_no_part_of_the_budget():
    """They are not spread over devices with the seeds, as training's are."""
    opening = "        others = Envs(args, run.env_seeds(args.num_envs))\n"
    opening += "        test = run.jit(lambda own, state: iterate(args, own, state, first_env_state(own), 0), others)\n"
    edits = {LOOP: opening + LOOP} | after_record("run.log(run.step, {'own': test(state)[2].lengths.max(axis=(1, 2))})")
    run = edit(edits).train(env_id="CartPole-v1", env_backend="envpool", num_seeds=2, total_timesteps=64)
    assert run.seed(2).steps("own") == run.seed(2).steps() == [32, 64]


@pytest.mark.parametrize("line", ["continue", slow("break"), slow("raise SystemExit")])
def test_an_iteration_ends_before_its_environments_close(line):
    """Otherwise EnvPool is freed while it is being stepped, and the process hangs or crashes."""
    ready = []
    noting = "        close = envs.pool.close\n"
    noting += "        envs.pool.close = lambda: (ready.append(episodes.over.is_ready()), close())\n"
    start_line = "        state = run.start("
    run = edit(before_record(line) | {start_line: noting + start_line}, ready=ready)
    with suppress(UserError, SystemExit):
        run.train(env_id="CartPole-v1", env_backend="envpool", num_steps=8192, total_timesteps=10**6)
    assert ready == [True]


def test_a_policy_sees_its_observations_where_the_environments_are_made_from_the_scripts_own_args():
    run = edit({"TrainingRun(args, Envs, act)": "TrainingRun(args, lambda _, seeds: Envs(args, seeds), act)"})
    weights = run.train(env_id="CartPole-v1").state.params
    obs = np.random.default_rng(0).normal(size=(32, 4))
    assert load_policy(run, greedy=True)(obs).tolist() == (obs @ weights).argmax(axis=1).tolist()


def test_a_run_that_an_exit_stack_enters_stores_its_script():
    opening = "with ExitStack() as stack:\n        run = stack.enter_context(TrainingRun(args, Envs, act))"
    run = edit({"with TrainingRun(args, Envs, act) as run:": opening}, ExitStack=ExitStack).train()
    assert "stack.enter_context" in (run / "script.py").read_text()


@pytest.mark.parametrize("values", [[0.1 + 0.2, 0.3], [-1e30, -1e30], [0.0, 0.0]])
def test_a_histogram_counts_values_that_are_nearly_equal(values):
    counts, _ = Histogram(np.array(values)).bins()
    assert counts.sum() == 2


# ---- The seed axis ----

MEAN, STD = jnp.array([1.0, 2, 3]), jnp.array([10.0, 20, 30])  # as long as there are seeds
PLACES = {"fixed": "iterate, args, envs,", "call": "compiled_iterate("}
OWN = "run.per_seed([jnp.array([n, n]) for n in (1, 2, 3)])"
ONCE = "run.once(lambda args: 2 * args.seed, args)"


def given(argument, place):
    """A run of three seeds, whose iteration gets this argument too, and logs its sum."""
    edits = in_iteration("metrics['given'] = sum(jnp.sum(x) for x in jax.tree.leaves(given))")
    edits |= {"iterate(args, envs,": "iterate(args, envs, given,", PLACES[place]: f"{PLACES[place]} {argument},"}
    return Run(env_id="wild:Coin-v0", num_seeds=3, total_timesteps=32).edit(edits, MEAN=MEAN, STD=STD)


@pytest.mark.parametrize(
    "argument, place, sums",
    [
        ("({'teacher': (run.shared(MEAN), STD[:2])}, 30)", "fixed", [66, 66, 66]),
        ("(run.shared({'mean': MEAN, 'std': STD[:2]}), 30)", "call", [66, 66, 66]),
        (OWN, "fixed", [2, 4, 6]),
        (f"({OWN}, {ONCE}, STD)", "call", [14, 28, 42]),
    ],
)
def test_fixed_arguments_are_shared_and_those_of_a_call_have_a_row_for_each_seed_unless_marked(argument, place, sums):
    run = given(argument, place).train()
    assert [run.seed(seed).values("given")[0] for seed in (1, 2, 3)] == sums


@pytest.mark.parametrize(
    "argument, place, message",
    [
        ("{'teacher': (MEAN, STD[:2])}", "fixed", r"of \(3,\) .*run.per_seed.*run.shared"),
        (ONCE, "fixed", r"of \(3,\) .*run.per_seed.*run.shared"),
        ("(MEAN, STD[:2])", "call", r"shape \(2,\).* a row for each of the 3 seeds.*run.shared"),
        ("run.per_seed([1, 2])", "call", "takes a list of 3, and was given 2"),
    ],
)
def test_an_argument_that_could_be_meant_either_way_is_refused(argument, place, message):
    given(argument, place).fails(message)


def test_each_seed_gets_its_own_row_of_a_part_of_the_state_in_run_once():
    line = "run.log(run.step, {'gap': run.once(jnp.max, state.key) - state.key.max(axis=1)})"
    run = edit(after_record(line)).train(env_id="wild:Coin-v0", num_seeds=2, total_timesteps=32)
    assert [run.seed(seed).values("gap")[0] for seed in (1, 2)] == [0, 0]


@pytest.mark.parametrize("num_seeds", [1, 2])
def test_a_dictionary_of_settings_keeps_its_order(num_seeds):
    line = "run.log(run.step, {'first': run.once(lambda own: jnp.array([*own.values()])[0], {'b': 1.0, 'a': 2.0})})"
    run = edit(after_record(line)).train(env_id="wild:Coin-v0", num_seeds=num_seeds, total_timesteps=32)
    assert (run if num_seeds == 1 else run.seed(2)).values("first") == [1]


def test_one_seed_takes_the_marked_arguments_too():
    assert given("(run.shared(MEAN), run.per_seed([STD]))", "call").train(num_seeds=1).values("given") == [66]


def test_a_part_of_the_state_that_was_made_for_one_seed_is_refused():
    run = edit({"run.start(state,": "run.start(state._replace(params=jnp.zeros(5)),"})
    run.refuses(r"state/params has shape \(5,\).*within run.once", num_seeds=2)


def test_so_is_a_histogram():
    run = edit(after_record("run.log(run.step, {'own': Histogram(jnp.zeros(5))})"), Histogram=Histogram)
    run.fails("own.* a row for each of the 2 seeds", env_id="wild:Coin-v0", num_seeds=2)


@pytest.mark.slow
def test_a_network_can_be_initialised_inside_the_iteration_of_ten_seeds(all_cores):
    """In a process of its own, since JAX's batched QR factorisation would hang this one."""
    layers = "[jax.nn.initializers.orthogonal()(own, (64, 64)) for own in jax.random.split(key, 6)]"
    run = edit(in_iteration(f"metrics['fresh'] = sum({layers}).sum()"))
    finish(start(run.script.__file__, "--num-seeds", 10, "--run-dir", run, cwd="."))
    assert run.seed(10).is_finished


# ---- What a checkpoint holds ----


def as_arrays(state):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)


ADD_ONE = "jax.tree.map(lambda x: x + 1, state.extra)"
STATES = {
    "typed keys": {"jax.random.PRNGKey": "jax.random.key"},
    "NNX state": with_field("nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(key)))", ADD_ONE),
    "Equinox module": with_field("eqx.nn.Linear(2, 3, key=key)", ADD_ONE),
    "scores from -inf": with_field("jnp.full(9, -jnp.inf)", "jnp.roll(state.extra, 1).at[0].set(remaining)"),
}


@pytest.mark.parametrize("kind, num_seeds", [*((kind, 1) for kind in STATES), ("typed keys", 2)])
def test_any_pytree_of_arrays_is_saved_and_resumed(kind, num_seeds):
    seen = {}
    run = edit(STATES[kind] | before_record("SEEN[run.step] = state"), nnx=nnx, eqx=eqx, SEEN=seen)
    run.flags = {"env_id": "wild:Coin-v0", "num_seeds": num_seeds}
    restored = run.stop_at(64).train(eval_only=True, eval_episodes=1).state
    assert same(as_arrays(restored), as_arrays(seen[32]))
    run.train()
    assert list(seen) == [0, 32, 64, 96]


def test_a_state_that_no_checkpoint_can_hold_is_refused_before_training():
    run = edit(with_field("None") | {"run.start(state,": "run.start(state._replace(extra={'f': print}),"})
    run.refuses("state/extra/f is of type builtin_function")


def test_a_state_that_changes_its_shape_is_refused_at_once():
    run = edit(with_field("jnp.zeros(0)", "jnp.append(state.extra, 1.0)"))
    run.fails(r"state/extra was \(0,\) in run.start, and is \(1,\)")


def test_a_nan_among_scores_that_start_at_minus_infinity_is_not_saved():
    run = edit(with_field("jnp.full(9, -jnp.inf)", "state.extra.at[0].set(jnp.nan)"))
    assert not (run.fails("state/extra has nan") / "checkpoints").exists()


# ---- Starting from another run, and flags ----


def test_a_second_optimiser_starts_afresh_whatever_its_name(capsys):
    second = optax.sgd(optax.linear_schedule(1.0, 0.0, 4))

    def step(model, model_opt):
        change, model_opt = second.update(jnp.ones(()), model_opt)
        return {"model": model + change, "model_opt": model_opt}

    edits = with_field('{"model": jnp.zeros(()), "model_opt": second.init(0.0)}', "step(**state.extra)")
    parent = edit(edits, second=second, step=step).train()
    child = Run("child", parent.script).train(init_from="run")
    assert (parent.state.extra["model"], child.state.extra["model"]) == (-2.5, -5)
    listed = "Inherited: extra, params. Initialised anew: buffer, extra/model_opt, key, opt_state."
    assert listed in capsys.readouterr().out


def test_a_users_flag_is_part_of_the_experiment_unless_declared_not_to_be():
    flags = "    eval_mix: float = 0.0\n    note: int = dataclasses.field(default=0, metadata={'training': False})\n"
    run = edit({"    num_envs: int": f"{flags}    num_envs: int"}).train().train(note=1)
    assert {"eval_mix", "note"} & set(run.config["training_flags"]) == {"eval_mix"}
    run.refuses(r"trained with --eval-mix 0\.0", eval_mix=0.5)


def test_a_copy_with_a_field_of_its_own_loads_as_a_policy(rng):
    run = edit(with_field("jnp.full(9, -jnp.inf)") | STATES["typed keys"] | after_record("break")).train()
    obs = rng.normal(size=(50, 2))
    assert same(load_policy(run, greedy=True)(obs), (obs @ run.state.params).argmax(axis=1))


# ---- Logging more than numbers ----


def test_a_scripts_own_event_files_stay():
    edits = {"        envs = Envs(": "        writer = Writer(str(run.dir))\n        envs = Envs("}
    run = edit(edits | before_record("writer.add_scalar('own', 1.0, run.step); writer.flush()"), Writer=Writer)
    assert not any(run.stop_at(64).train().path.glob("earlier-start-*"))
    assert [event.step for event in EventAccumulator("run").Reload().Tensors("own")] == [0, 32, 64, 96]


def test_histograms_and_images_reach_tensorboard():
    edits = in_iteration("metrics['seeds'] = Histogram(jnp.full((5, 7), args.seed))")
    edits |= after_record("run.log(run.step, {'eye': Image(jnp.eye(3, 4))})")
    edit(edits, Histogram=Histogram, Image=Image).train(num_seeds=2, total_timesteps=32)
    events = EventAccumulator("run/seed-2").Reload()
    (histogram,), (image,) = events.Histograms("seeds"), events.Images("eye")
    assert (histogram.step, sum(histogram.histogram_value.bucket), histogram.histogram_value.sum) == (32, 35, 70)
    assert same(imageio.imread(image.encoded_image_string), 255 * np.eye(3, 4))


def test_an_array_among_the_metrics_is_refused_by_name():
    edit(before_record("metrics['weights'] = state.params")).fails("the metric weights is an array.*Histogram")


# ---- An `Envs` that does more ----

FIRST_OBS = "        self.first_obs = flatten(self.observation_space, self.first_obs)\n"


@pytest.mark.parametrize("env_id", ["CartPole-v0", "wild:Coin-v0", slow("jax_walk:make")])
def test_each_seed_has_its_own_copies_part_of_what_the_handle_holds(env_id):
    """EnvPool's address has 8 bytes, and these seeds have 8 copies."""
    step = "handle, timestep = super().step(handle, action)"
    answer = "(inner, obs, weights), timestep._replace(obs=obs - weights[0] * before)"
    edits = {
        FIRST_OBS: f"{FIRST_OBS}        self.handle = self.handle, self.first_obs, jnp.full(3, 0.5)\n",
        step: "inner, before, weights = handle; inner, timestep = super().step(inner, action)",
        "return handle, timestep._replace(obs=": "obs = ",
        "timestep.obs))": f"timestep.obs)\n        return {answer}",
    }
    flags = {"env_id": env_id, "num_envs": 4, "total_timesteps": 64, "eval_episodes": 4}
    both = Run("both", **flags).edit(edits).train(seed=4, num_seeds=2)
    alone = Run("alone", both.script, **flags).train(seed=5)
    assert_close([both.seed(5).saved_state, both.seed(5).curves], [alone.saved_state, alone.curves])
    with refused("keeps a state from step to step"):
        load_policy(alone)


def test_a_policy_loads_whose_envs_set_up_their_copies():
    lines = "        self.set_attr('pay', 2.0)\n        self.env_method('observe')\n"
    run = edit({FIRST_OBS: FIRST_OBS + lines}).train(env_id="probes:Count-v0", total_timesteps=32)
    obs = np.eye(len(run.state.params))
    assert set(run.values()) == {6}
    assert same(load_policy(run, greedy=True)(obs), run.state.params.argmax(axis=1))


# ---- A curriculum ----


@pytest.mark.parametrize("backend", ["gymnasium", slow("subprocess")])
def test_the_copies_of_a_python_environment_can_be_changed(backend):
    seen = []
    edits = before_iteration("envs.set_attr('pay', 1.0 + run.step, indices=[1])")
    edits |= after_record("SEEN.append((envs.get_attr('pay'), envs.env_method('act', 0, indices=[0])))")
    run = edit(edits, SEEN=seen).train(
        env_id="probes:Count-v0", env_backend=backend, total_timesteps=64, eval_episodes=1
    )
    assert seen == [([1, 1], [(1, True, False)]), ([1, 33], [(1, True, False)])]  # The first step only reset.
    assert (run.values(), run.result["eval_returns"]) == ([3] * 8 + [3, 99] * 4, [3])


@pytest.mark.parametrize("values, pay", [("[1, 2]", [1, 2, 1, 2]), ("(1, 2, 3, 4)", [1, 2, 3, 4])])
def test_a_list_has_a_value_for_each_copy_of_one_seed_or_of_all(values, pay):
    seen = []
    edits = before_iteration(f"envs.set_attr('pay', {values}); SEEN.append(envs.get_attr('pay'))")
    Run("{seed}").edit(edits, SEEN=seen).train(env_id="probes:Count-v0", num_seeds=2, total_timesteps=32)
    assert seen == [pay]


@pytest.mark.parametrize(
    "env_id, line",
    [
        ("costs:Levels-v0", "envs.set_attr('level', 7)"),
        ("costs:Levels-v0", "envs.env_method('set_level', 7)"),
        ("jax_costs:levels", "env_state = envs.set_params(env_state, level=7)"),
    ],
)
def test_a_level_that_a_reset_reads_holds_from_the_first_episode_and_after_a_resume(env_id, line):
    run = edit(before_iteration(line)).stop_at(64, env_id=env_id).train(env_id=env_id)
    assert (set(run.values()), set(run.values("charts/episodic_length"))) == ({21}, {3})


@pytest.mark.parametrize("value", ["[5, 7, 6, 8]", "list(jnp.array([5, 7, 6, 8]))"])
def test_a_level_that_was_set_once_outlasts_resumes(value):
    edits = before_iteration(f"run.step or envs.set_attr('level', {value})")
    run = Run("{seed}", env_id="costs:Levels-v0", num_seeds=2).edit(edits)
    run.stop_at(32).stop_at(64).train()
    assert [set(Run(seed).values()) for seed in "12"] == [{15, 21}, {18, 24}]


def test_a_value_that_no_checkpoint_can_hold_does_not_keep_one_from_being_written():
    run = edit(before_iteration("envs.set_attr('level', LEVEL)"), LEVEL=signal.SIGINT)  # a member of an enumeration
    assert set(run.stop_at(32, env_id="costs:Levels-v0").train(env_id="costs:Levels-v0").values()) == {6}


def test_a_script_that_carries_more_than_its_env_state_can_set_a_level():
    line = "_, env_state = envs.set_params((state.key, env_state), level=7)"
    run = edit(before_iteration(line)).train(env_id="jax_costs:levels", total_timesteps=32)
    assert (set(run.values()), set(run.values("charts/episodic_length"))) == ({21}, {3})


def test_a_level_that_envs_set_holds_in_every_evaluation_episode():
    run = edit({FIRST_OBS: FIRST_OBS + "        self.set_attr('level', 7)\n"})
    run.train(env_id="costs:Levels-v0", eval_episodes=4, total_timesteps=32)
    assert {*run.values(), *run.result["eval_returns"]} == {21}


@pytest.mark.parametrize("num_seeds", [1, 2])
def test_each_copy_of_a_jax_task_can_have_its_own_parameters(num_seeds):
    edits = before_iteration("env_state = envs.set_params(env_state, max_steps_in_episode=[3, 7])")
    Run("{seed}").edit(edits).train(env_kwargs={"edge": 9.0}, num_seeds=num_seeds, total_timesteps=32)
    assert Run(str(num_seeds)).values("charts/episodic_length") == [3, 3, 7, 3, 3, 7]


@pytest.mark.parametrize(
    "env_id, backend, line, message",
    [
        ("probes:Count-v0", "auto", "envs.set_attr('pey', 2)", "has the attribute 'pey'"),
        ("probes:Count-v0", "auto", "envs.set_attr('pay', 2, indices=[2])", "some of the copies: index 2"),
        ("probes:Count-v0", "auto", "envs.set_attr('pay', [1, 2, 3])", "has 3 values for 2 copies"),
        ("probes:Count-v0", "auto", "envs.set_params(env_state, pay=2)", "use envs.set_attr"),
        ("CartPole-v1", "envpool", "envs.get_attr('gravity')", "pass --env-backend gymnasium"),
        ("CartPole-v1", "auto", "envs.set_params(env_state, total_mass=2)", "cannot set total_mass"),
        ("jax_walk:make", "jax", "envs.set_params(env_state, pey=2)", "cannot set pey: .* has no attribute"),
        ("jax_walk:make", "jax", "envs.set_params(env_state, pay=[1, 2, 3])", r"cannot set pay: .*broadcasting.*\[2\]"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(env_id, backend, line, message):
    edit(before_iteration(line)).fails(message, env_id=env_id, env_backend=backend)
