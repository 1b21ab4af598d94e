"""Seeds on several devices. The tests' process has two CPU devices."""

import jax
import numpy as np
import pytest
from scripts import assert_close, checkpoint, curves, edited_copy, finish, quick, quick_flags, same, start, stop_at

from cleanrl import dqn, ppo
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.training.spread import Spread

LOOP = "        for remaining in run.iterations(args.batch_size):\n"


def logs(folder):
    return {tag: x for tag, x in curves(folder).items() if "SPS" not in tag}


def devices_of(state):
    return {len(x.devices()) for x in jax.tree.leaves(state)}


@pytest.mark.parametrize(
    ("script", "env_id", "num_seeds"),
    [(ppo, "CartPole-v1", 3), (ppo, "gymnax/CartPole-v1", 3), (dqn, "CartPole-v1", 4)],
)
def test_each_seed_trains_as_it_does_on_one_device(script, env_id, num_seeds, tmp_path):
    flags = {"env_id": env_id, "num_seeds": num_seeds, "eval_episodes": 2}
    spread = script.train(quick(script, tmp_path / "spread", **flags))
    together = script.train(quick(script, tmp_path / "together", spread_seeds=False, **flags))
    assert (devices_of(spread), devices_of(together)) == ({2}, {1})
    assert_close(spread, together)
    for seed in range(1, num_seeds + 1):
        folders = [tmp_path / name / f"seed-{seed}" for name in ("spread", "together")]
        assert_close(*(checkpoint(folder)["state"] for folder in folders))
        assert_close(*map(logs, folders))


def test_seeds_that_do_not_divide_evenly_resume_exactly(tmp_path, monkeypatch):
    flags = {"env_id": "gymnax/CartPole-v1", "num_seeds": 3}
    unbroken = dqn.train(quick(dqn, tmp_path / "unbroken", **flags))
    with stop_at(64, monkeypatch):
        dqn.train(quick(dqn, tmp_path / "broken", **flags))
    assert same(dqn.train(quick(dqn, tmp_path / "broken", **flags)), unbroken)


@pytest.mark.parametrize(("num_seeds", "buffer_bytes", "per_device"), [(4, 10**9, 2), (5, 0, 3), (5, 10**9, 5)])
def test_a_large_buffer_is_never_padded(num_seeds, buffer_bytes, per_device):
    assert Spread(num_seeds, jax.devices(), buffer_bytes).per_device == per_device


def test_the_iteration_is_traced_once(tmp_path, capsys):
    line = "    key, collect_key, update_key = jax.random.split(state.key, 3)\n"
    script = edited_copy(ppo, tmp_path, {line: f'{line}    print("traced")\n'})
    script.train(quick(script, tmp_path / "run", num_seeds=2))
    assert capsys.readouterr().out.count("\ntraced") == 1


def test_a_part_of_the_spread_state_can_be_a_fixed_argument(tmp_path):
    teacher = "        teach = run.jit(lambda first, key: key - first, state.key)\n"
    edits = {LOOP: f"{teacher}        assert not teach(state.key).any()\n{LOOP}"}
    script = edited_copy(ppo, tmp_path, edits)
    assert devices_of(script.train(quick(script, tmp_path / "run", num_seeds=2))) == {2}


def test_a_simulator_is_not_stepped_once_by_each_device(tmp_path):
    own = "        own = Envs(args, [1, 2])\n        jax.jit(own.step)(own.handle, state.key[:, 0].astype(int) % 2)\n"
    script = edited_copy(ppo, tmp_path, {LOOP: own + LOOP})
    with pytest.raises(UserError, match="--no-spread-seeds"):
        script.train(quick(script, tmp_path / "run", num_seeds=2))
    script.train(quick(script, tmp_path / "run", num_seeds=2, spread_seeds=False))


def test_a_pool_that_was_stepped_before_the_start_stays_whole(tmp_path):
    line = "        agent = make_network(args, envs)\n        state"
    script = edited_copy(ppo, tmp_path, {line: f"        envs.step(envs.handle, jnp.zeros(4, int))\n{line}"})
    assert devices_of(script.train(quick(script, tmp_path / "run", num_seeds=2))) == {1}


def test_each_copy_is_drawn_from_the_pool_that_steps_it(tmp_path):
    last = "    return state\n\n\ndef act"
    images = "    return [envs.render(index) for index in range(4)]\n\n\ndef act"
    script = edited_copy(ppo, tmp_path, {last: images})
    flags = {"num_seeds": 2, "env_kwargs": {"render_mode": "rgb_array"}, "env_backend": "envpool"}
    spread, together = (script.train(quick(script, tmp_path / f"{x}", spread_seeds=x, **flags)) for x in (True, False))
    np.testing.assert_array_equal(spread, together)


@pytest.mark.parametrize(("devices", "line"), [("", "on 2 devices"), ("4", "on 3 devices")])
def test_a_command_makes_a_device_for_each_core_unless_told_how_many(devices, line, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    two_cores = "from cleanrl_utils.harness import device; device.usable_cores = lambda: [0, 1]"
    code = f"{two_cores}; from cleanrl import ppo; ppo.main(ppo.Args, ppo.train)"
    (tmp_path / "idea.py").write_text(code)
    count = {"JAX_NUM_CPU_DEVICES": devices} if devices else {}
    assert line in finish(start("idea.py", *quick_flags(ppo), "--num-seeds", 5, cwd=tmp_path, **count))
