"""Seeds on several devices. The tests' process has two CPU devices."""

import jax
import jax.numpy as jnp
import pytest
from scripts import assert_close, finish, same, start
from selection import slow
from toy_runs import ITERATED, LOOP, Run, train

from cleanrl_utils.harness.training.spread import Spread

ENVPOOL = {"env_id": "CartPole-v1", "env_backend": "envpool"}


def devices_of(run):
    return {len(x.devices()) for x in jax.tree.leaves(run.state)}


@pytest.mark.parametrize("task, num_seeds", [(ENVPOOL, 3), ({}, 3), slow(ENVPOOL, 4)])
def test_each_seed_trains_as_it_does_on_one_device(task, num_seeds):
    spread = train("spread", **task, num_seeds=num_seeds, eval_episodes=2, buffer_rows=3)
    together = train("together", spread_seeds=False, **spread.flags)
    assert (devices_of(spread), devices_of(together)) == ({2}, {1})
    assert_close(spread.state, together.state)
    for seed in range(1, num_seeds + 1):
        assert_close(*([run.seed(seed).saved_state, run.seed(seed).curves] for run in (spread, together)))


@pytest.mark.parametrize("num_seeds, devices", [(2, {2}), (3, {1})])
def test_a_large_buffer_is_never_padded(num_seeds, devices):
    assert devices_of(train(num_seeds=num_seeds, buffer_rows=10**6, save_model=False)) == devices


def test_the_iteration_is_traced_once(capsys):
    Run().edit({ITERATED: f"    print('traced')\n{ITERATED}"}).train(num_seeds=2)
    assert capsys.readouterr().out.count("\ntraced") == 1


def test_a_part_of_the_spread_state_can_be_shared():
    check = (
        "        assert not run.jit(lambda keys, key: (keys - key).prod(0))(run.shared(state.key), state.key).any()\n"
    )
    assert devices_of(Run().edit({LOOP: check + LOOP}).train(num_seeds=2)) == {2}


def test_a_simulator_is_not_stepped_once_by_each_device():
    own = "        own = Envs(args, [1, 2])\n        jax.jit(own.step)(own.handle, state.key)\n"
    run = Run(**ENVPOOL, num_seeds=2).edit({LOOP: own + LOOP})
    assert run.fails("--no-spread-seeds").train(spread_seeds=False).seed(2).is_finished


def test_a_pool_that_was_stepped_before_the_start_stays_whole():
    line = "        state, env_state = run.once"
    run = Run().edit({line: f"        envs.step(envs.handle, jnp.zeros((4, 2)))\n{line}"})
    assert devices_of(run.train(**ENVPOOL, num_seeds=2)) == {1}


def test_a_function_that_ran_before_the_start_is_spread_after_it():
    line = "        state = run.start("
    early = "        early = run.jit(lambda x: x + 1)\n        early(state.opt_state)\n"
    run = Run().edit({line: early + line, "    return state\n": "    return early(state.opt_state)\n"})
    counts = run.train(num_seeds=2, total_timesteps=32).state
    assert (counts.tolist(), len(counts.devices())) == ([2, 2], 2)


def test_each_copy_is_drawn_from_the_pool_that_steps_it():
    script = Run().edit({"    return state\n": "    return [envs.render(index) for index in range(4)]\n"}).script
    flags = ENVPOOL | {"env_kwargs": {"render_mode": "rgb_array"}}
    assert same(*(train(str(on), script, num_seeds=2, spread_seeds=on, **flags).state for on in (True, False)))


@pytest.mark.slow
@pytest.mark.parametrize("variables, devices", [({}, 2), ({"JAX_NUM_CPU_DEVICES": "4"}, 3)])
def test_a_command_makes_a_device_for_each_core_unless_told_how_many(variables, devices, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    script = Run().edit({"import jax\n": "import jax, os\nos.sched_getaffinity = lambda _: {0, 1}\n"}).script
    flags = ["--num-seeds", 5, "--no-pin-threads"]
    assert f"on {devices} devices" in finish(start(script.__file__, *flags, cwd=".", **variables))


@pytest.mark.parametrize("num_seeds", [2, 3])
def test_no_empty_array_enters_a_devices_program_since_xla_may_crash_on_one(num_seeds):
    constant = jnp.ones((1, 0))

    def f(rows, shared):
        return rows | {"sum": rows["full"] + rows["empty"].sum() + shared.sum() + (2 * constant).sum()}

    mapped = Spread(num_seeds, jax.devices()).map(f)
    arguments = {"full": jnp.arange(num_seeds), "empty": jnp.ones((num_seeds, 0))}, jnp.ones(0)
    (entry,) = (eqn for eqn in jax.make_jaxpr(mapped)(*arguments).eqns if eqn.primitive.name == "shard_map")
    assert all(x.aval.size for x in entry.invars)
    results = jax.jit(mapped)(*arguments)
    assert results["sum"][:num_seeds].tolist() == list(range(num_seeds))
    assert len(results["empty"]) == len(results["full"])
