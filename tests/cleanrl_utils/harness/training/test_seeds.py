"""Many seeds in one process, each as if it were alone."""

import json
import signal

import numpy as np
import pytest
from scripts import (
    SCRIPTS,
    assert_close,
    checkpoint,
    curves,
    each,
    edited_copy,
    kill_after_a_checkpoint,
    quick,
    quick_flags,
    result,
    same,
    start,
    stop_at,
    trace_only,
)
from selection import each_slow_except

from cleanrl import (
    c51_atari,
    dqn,
    dqn_atari,
    ppg_procgen,
    ppo,
    ppo_atari_envpool,
    ppo_atari_envpool_xla_jax,
    ppo_atari_multigpu,
    ppo_continuous_action,
    ppo_pettingzoo_ma_atari,
    ppo_rnd_envpool,
    rainbow_atari,
    sac_atari,
    sac_continuous_action,
)
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.errors import Diverged, UserError
from cleanrl_utils.harness.training.seeds import env_seeds

ONE_SEED_ONLY = [dqn_atari, ppg_procgen, ppo_atari_envpool, ppo_atari_multigpu, ppo_pettingzoo_ma_atari]
ONE_SEED_ONLY += [c51_atari, rainbow_atari, sac_atari, ppo_rnd_envpool]


COMPILED = {  # one of each kind
    ppo: {"target_kl": 1e-9, "update_epochs": 2, "eval_episodes": 3},
    ppo_continuous_action: {},
    dqn: {"env_backend": "gymnasium", "eval_episodes": 3},
    sac_continuous_action: {"env_id": "gymnax/Pendulum-v1"},
    ppo_atari_envpool_xla_jax: {"num_minibatches": 1, "learning_rate": 1e-5},
}


@each_slow_except(COMPILED, quick=[ppo, dqn])
def test_a_seeds_first_iteration_is_that_of_the_seed_alone(script, tmp_path):
    flags = COMPILED[script] | {"total_timesteps": 32}
    script.train(quick(script, tmp_path, seed=4, num_seeds=2, **flags))
    script.train(quick(script, tmp_path / "alone", seed=5, **flags))
    first, second, alone = (checkpoint(tmp_path / name)["state"] for name in ("seed-4", "seed-5", "alone"))
    assert_close(second, alone)
    assert not same(first, alone)
    logs = [{tag: x for tag, x in curves(tmp_path / run).items() if "SPS" not in tag} for run in ("seed-5", "alone")]
    assert_close(*logs)


@each(script for script in SCRIPTS if script not in [*ONE_SEED_ONLY, *COMPILED])
def test_every_other_script_traces_for_many_seeds(script, tmp_path, monkeypatch):
    traces = trace_only(script, monkeypatch)
    script.train(quick(script, tmp_path, num_seeds=6))  # three on each device
    _, _, episodes, _ = traces[-1].out_info
    assert episodes.over.shape == (6, 16, 2)


@each(ONE_SEED_ONLY)
def test_a_script_that_cannot_says_so(script):
    with pytest.raises(UserError, match=r"--num-seeds must be 1, since \w+"):
        script.Args(num_seeds=2)


def with_pay_for_seed_2(script, folder, monkeypatch, pay):
    """Trains seeds 1 to 3 on a probe that pays 1, but `pay` in the second seed's environments."""
    monkeypatch.setattr("probes.Favoured.pay", dict.fromkeys(env_seeds(2, "train", 0, 2), pay))
    env_id = f"probes:{'Continuous' * (script is ppo_continuous_action)}Favoured-v0"
    return script.train(quick(script, folder, env_id=env_id, num_seeds=3))


@each([ppo_continuous_action, dqn])
def test_one_seeds_rewards_do_not_reach_the_others_and_it_diverges_alone(script, tmp_path, monkeypatch):
    with_pay_for_seed_2(script, tmp_path / "a", monkeypatch, -50.0)
    with pytest.raises(Diverged, match=r"^seed 2: the reward is not finite at step 1$"):
        with_pay_for_seed_2(script, tmp_path / "b", monkeypatch, np.nan)
    assert [result(tmp_path / f"a/seed-{seed}")["final_return"] for seed in (1, 2, 3)] == [3, -150, 3]
    assert not (tmp_path / "b/seed-2/result.json").exists()
    for seed in ("seed-1", "seed-3"):
        assert same(checkpoint(tmp_path / "a" / seed)["state"], checkpoint(tmp_path / "b" / seed)["state"])
        assert result(tmp_path / "b" / seed)["steps"] == 128


def test_an_edited_copy_with_state_and_curves_of_its_own_needs_no_more_code(tmp_path):
    edits = {
        "    key: Array\n": "    key: Array\n    seen: Array\n",
        "key=key), first_env_state": "key=key, seen=jnp.float32(args.seed)), first_env_state",
        "    return state, env_state, episodes": "    state = state._replace(seen=state.seen + 10)\n"
        "    return state, env_state, episodes",
        "metrics, env_state)\n": "metrics, env_state)\n            run.log(run.step, {'charts/seen': state.seen})\n",
    }
    idea = edited_copy(ppo, tmp_path, edits)
    idea.train(
        quick(idea, tmp_path / "a {seed} b", num_seeds=2, total_timesteps=64, capture_video=True, eval_episodes=1)
    )
    assert [curves(tmp_path / f"a {seed} b")["charts/seen"][:, 1].tolist() for seed in (1, 2)] == [[11, 21], [12, 22]]
    assert len({(tmp_path / f"a {seed} b/videos/64.mp4").read_bytes() for seed in (1, 2)}) == 2


def test_a_signal_checkpoints_every_seed_and_each_is_tracked(tmp_path):
    flags = [*quick_flags(ppo), "--total-timesteps", 10**8, "--num-seeds", 2, "--checkpoint-interval", 0.1, "--track"]
    process = start(ppo.__file__, *flags, "--run-dir", "run", cwd=tmp_path)
    output = kill_after_a_checkpoint(process, tmp_path / "run/seed-2", signal.SIGTERM)
    (step,) = {checkpoint(folder)["step"] for folder in (tmp_path / "run").iterdir()}
    assert (
        f"Stopped at step {step}. To go on from step {step}, repeat the command with --run-dir 'run/seed-{{seed}}'"
        in output
    )
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2


def test_a_repeat_finishes_seeds_that_stopped_at_different_steps(tmp_path, monkeypatch, capsys):
    with stop_at(32, monkeypatch):
        ppo.train(quick(ppo, tmp_path, num_seeds=3))
    with stop_at(64, monkeypatch):  # as if killed after the first seed's next checkpoint
        ppo.train(quick(ppo, tmp_path / "seed-1"))
    monkeypatch.setattr("sys.argv", ["ppo.py", *quick_flags(ppo), "--num-seeds", "3", "--run-dir", str(tmp_path)])
    main(ppo.Args, ppo.train)
    for seed in (1, 2, 3):
        assert curves(tmp_path / f"seed-{seed}")["charts/SPS"][:, 0].tolist() == [32, 64, 96, 128]
        assert result(tmp_path / f"seed-{seed}")["steps"] == 128
    with pytest.raises(UserError, match="is one seed's folder"):
        ppo.train(quick(ppo, tmp_path / "seed-1", num_seeds=2))


def test_a_script_tells_the_launcher_its_memory_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CLEANRL_DESCRIBE", "1")
    with pytest.raises(SystemExit, match="0"):
        dqn.train(quick(dqn, tmp_path, num_seeds=2, buffer_size=10**6, save_model=False))
    assert 41e6 < json.loads(capsys.readouterr().out)["bytes_per_seed"] < 100e6  # A transition takes 41 bytes.
    assert not any(tmp_path.iterdir())
