"""The multi-device script, on two CPU devices in one process and as two processes on loopback."""

import json
import re
import signal
import socket

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from pytest import approx
from scripts import (
    AGENT,
    SMALL_FRAMES,
    assert_close,
    checkpoint,
    curves,
    finish,
    first_state,
    jitted,
    quick_flags,
    random_rollout,
    result,
    same,
    start,
    updates,
    wait_for,
)

from cleanrl import ppo
from cleanrl import ppo_atari_multigpu as multi

REPORT_WEIGHTS = """
import sys, jax
from cleanrl import ppo_atari_multigpu as multi
from cleanrl_utils.harness import flags
from cleanrl_utils.harness.storage import checkpoints
weights = jax.tree.leaves(multi.train(flags.parse_flags(multi.Args, sys.argv[1:])).params)
for device in range(jax.local_device_count()):
    print("weights", sum(checkpoints.checksums([x.addressable_data(device) for x in weights])))
"""


def on_each_device(f, in_specs, *inputs):
    mesh = Mesh(jax.devices("cpu"), ("devices",))
    return jitted(jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=multi.SPLIT, check_vma=False), *inputs)


def update_on_two_devices(rollout, advantage, **flags):
    """The first state, then each device's state and metrics."""
    args = multi.Args(local_num_envs=2, num_steps=8, num_minibatches=1, **flags)
    state = first_state(args)

    def update(rollout, advantage):
        results = multi.update(args, AGENT, state, rollout, advantage, 1.0, state.key)
        return jax.tree.map(lambda x: jnp.asarray(x)[None], results)

    both = on_each_device(update, jax.P(None, "devices"), rollout, advantage)
    return state, *(jax.tree.map(lambda x, i=i: x[i], both) for i in range(2))


def test_the_gradient_is_the_joined_batchs_and_is_clipped_after_averaging():
    rollout, advantage = random_rollout(8, 4)
    rollout.valid[:4, :2] = False
    flags = {"update_epochs": 1, "norm_adv": False, "max_grad_norm": 0.01}
    state, *results = update_on_two_devices(rollout, advantage, **flags)
    args = ppo.Args(num_envs=4, num_steps=8, num_minibatches=1, clip_coef=0.1, **flags)
    joined, metrics = jitted(ppo.update, args, AGENT, state, rollout, advantage, 1.0, state.key)
    for own, own_metrics in results:
        # After one step, Adam's momentum is a tenth of the clipped gradient.
        assert_close(*(1000 * optax.tree.get(s.opt_state, "mu") for s in (own, joined)))
        assert np.linalg.norm(1000 * optax.tree.get(own.opt_state, "mu")) == approx(1, rel=1e-3)
        assert_close(own_metrics, metrics)


@pytest.mark.parametrize("target_kl, epochs", [(0.1, 1), (0.6, 4)])
def test_all_devices_stop_at_the_same_epoch(target_kl, epochs):
    rollout, advantage = random_rollout(8, 4)
    log_prob = np.float32(np.log(1 / 3) - np.tile([0, 0, 1, 1], (8, 1)))  # an approx_kl of 0 on one, 0.72 on the other
    _, *results = update_on_two_devices(rollout._replace(log_prob=log_prob), advantage, target_kl=target_kl)
    assert [updates(state) for state, _ in results] == [epochs] * 2


def launch(folder, processes, second_flags=()):
    flags = [*quick_flags(multi), *"--num-devices 2 --total-timesteps 768 --checkpoint-interval 0 --no-cuda".split()]
    flags += ["--env-kwargs", json.dumps(SMALL_FRAMES | {"max_episode_steps": 7}), "--run-dir", folder]
    if processes == 1:
        return [start("-c", REPORT_WEIGHTS, *flags, cwd=folder.parent)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags += ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num-processes", 2]
    words = ["-c", REPORT_WEIGHTS, *flags, "--process-id"]
    return [start(*words, i, *second_flags * i, cwd=folder.parent, JAX_NUM_CPU_DEVICES="1") for i in range(2)]


def assert_finish_alike(processes):
    first, second = re.findall(r"weights (\d+)", "".join(map(finish, processes)))
    assert first == second


@pytest.mark.slow
def test_two_processes_train_as_two_devices_do_and_survive_a_death_and_a_signal(tmp_path):
    alone, folder, saved = tmp_path / "alone", tmp_path / "together", [0]
    assert_finish_alike(launch(alone, 1))
    lengths = curves(alone)["charts/episodic_length"]
    assert lengths.tolist() == [[32 * game + 24 + env, 7] for game in range(24) for env in range(1, 5)]

    for number in (signal.SIGKILL, signal.SIGTERM):
        leader, follower = launch(folder, 2)
        wait_for(lambda: any(folder.glob("checkpoints/*.msgpack")) and checkpoint(folder)["step"] > saved[-1], leader)
        follower.send_signal(number)
        if number == signal.SIGKILL:
            finish(follower, -number)
            leader.communicate(timeout=90)
            assert leader.returncode
        else:
            assert "Stopped at step" in finish(leader, 128 + number)
            assert "Stopped at step" not in finish(follower, 128 + number)
        saved.append(checkpoint(folder)["step"])
    assert_finish_alike(launch(folder, 2))
    assert (result(folder)["steps"], len(list(folder.glob("events.*")))) == (768, 3)
    losses = [curves(run)["losses/loss"] for run in (alone, folder)]
    assert losses[1][:, 0].tolist() == list(range(64, 769, 64))
    assert_close(*(x[: saved[1] // 64] for x in losses))


@pytest.mark.slow
def test_processes_with_different_flags_are_refused(tmp_path):
    for process in launch(tmp_path / "run", 2, ("--gamma", 0.5)):
        assert "UserError: the processes differ in --gamma" in finish(process, 1)


def test_each_device_plays_games_of_its_own():
    envs = multi.DeviceEnvs(multi.Args(env_id="SpaceInvaders-v5"), [[1, 2], [3, 4]])
    handles = np.concatenate([member.handle for member in envs.members])
    together = on_each_device(envs.step, multi.SPLIT, handles, np.zeros(4, np.int32))[1].obs
    plain = multi.Envs(multi.Args(env_id="SpaceInvaders-v5"), [1, 2, 3, 4])
    assert same(together, jitted(plain.step, plain.handle, np.zeros(4, np.int32))[1].obs)
    assert not same(together[:2], together[2:])
