"""The command line: CleanRL's names, defaults and spellings, and what a mistake gets."""

import json
import re
import sys
import traceback

import pytest
import recorded
from images import shrink_the_network
from scripts import (
    ALL_SCRIPTS,
    ROOT,
    SCRIPTS,
    each,
    each_replay,
    edited_copy,
    finish,
    name,
    parse,
    quick,
    start,
    trace_only,
)
from selection import each_slow_except

from cleanrl import c51, dqn, dqn_atari, ppo, ppo_atari, ppo_cnn, ppo_masked, ppo_robot
from cleanrl import ppg_procgen as ppg
from cleanrl import ppo_atari_envpool_xla_jax as atari
from cleanrl import ppo_atari_lstm as lstm
from cleanrl import ppo_atari_multigpu as multigpu
from cleanrl import ppo_continuous_action as continuous
from cleanrl import ppo_pettingzoo_ma_atari as pettingzoo
from cleanrl import sac_continuous_action as sac
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.flags import TaskArgs

CLEANRL = json.loads((ROOT / "tests/data/cleanrl_flags.json").read_text())
# Shared flags that do nothing unless the script uses them, or hands them to the harness.
LEFT_TO_THE_SCRIPT = {"env_id", "env_kwargs", "env_backend", "env_wrappers", "seed", "eval_greedy"}
IMPOSSIBLE_SIZES = dict.fromkeys(["update_epochs", "e_policy", "e_auxiliary", "n_atoms"], (0, 10_001))
IMPOSSIBLE_SIZES |= dict.fromkeys(["hidden_sizes", "critic_sizes"], ((8, 0), (65_537,))) | {"lstm_size": (0, 16_385)}
UNREAD_ON_PURPOSE = {
    "v_value": "it exists to refuse every value but 1",
    "num_processes": "it goes with --coordinator, which test_devices.py runs",
    "process_id": "it goes with --coordinator, which test_devices.py runs",
    "config": "it is read with the command line, which test_flag_files.py runs",
    **dict.fromkeys(["tuned", "tuned_for", "tuned_from"], "it is read with the command line, which test_tuned.py runs"),
    "envs_per_process": "it goes with --env-backend subprocess, which test_games.py runs",
    "spread_seeds": "it goes with --num-seeds, which test_spread.py runs",
    "pin_threads": "it is read as iterations are logged, which test_speed_tricks.py runs",
    "hf_public": "it goes with --upload-model, which test_upload.py runs",
    "wandb_project_name": "it goes with --track, which the harness's tests run",
    "wandb_entity": "it goes with --track, which the harness's tests run",
    "hf_entity": "it goes with --upload-model, which the harness's tests run",
}


@each(script for script in SCRIPTS if name(script) in CLEANRL)
def test_the_defaults_are_cleanrls(script):
    expected = CLEANRL[name(script)] | {"exp_name": name(script)}
    expected["deterministic"] = expected.pop("torch_deterministic")
    for flag in ("save_model", "device_ids", "backend"):  # on by default, and not offered
        expected.pop(flag, None)
    if script is atari:  # CleanRL's script says True, and never reads it.
        expected["clip_vloss"] = False
    if name(script) == "rainbow_atari":  # nor does its Rainbow read these
        expected = {k: v for k, v in expected.items() if k not in ("start_e", "end_e", "exploration_fraction")}
    assert expected.items() <= vars(parse(script, [])).items()


def is_validation(frame):
    """Whether this frame, or one that called it, is there to check the flags."""
    callers = [caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)]
    return any(re.fullmatch(r"__post_init__|check_\w+", caller) for caller in callers)


def spy_on_flags(script, monkeypatch):
    """The set of the flags that running code reads from now on. Checking, copying or hashing them is no reading."""
    read = set()

    def get(args, flag):
        frame = sys._getframe(1)
        code = frame.f_code
        is_generated = code.co_filename == "<string>"  # a dataclass's own methods, which go over every field
        if flag in code.co_names + code.co_consts and not is_generated and not is_validation(frame):
            read.add(flag)
        return object.__getattribute__(args, flag)

    monkeypatch.setattr(script.Args, "__getattribute__", get)
    return read


def unread_flags(script, folder, monkeypatch):
    """The flags that it is the script's job to use, and that tracing its training and its `act` does not read."""
    defaults = vars(script.Args())
    own = set(defaults) - set(TaskArgs.__dataclass_fields__)
    unread = (own | LEFT_TO_THE_SCRIPT) & set(defaults) - set(UNREAD_ON_PURPOSE)
    read = spy_on_flags(script, monkeypatch)
    trace_only(script, monkeypatch)
    shrink_the_network(script, monkeypatch)
    script.train(quick(script, folder / "defaults", eval_episodes=1))
    if unread - read:  # Some take effect only with a switch the other way, such as --alpha with --no-autotune.
        flipped = {flag: not defaults[flag] for flag in own if isinstance(defaults[flag], bool)}
        script.train(quick(script, folder / "flipped", eval_episodes=1, **flipped))
    if "rescale_actions" in unread - read:  # in a script whose default task has discrete actions
        task = {"env_id": "probes:ContinuousAB-v0", "env_wrappers": ("images:as_image",)}
        script.train(quick(script, folder / "continuous", **task))
    if name(script) == "bc":  # whose default data set has continuous actions
        task = {"env_id": recorded.of_probe("probes:Count"), "eval_episodes": 1}
        script.train(quick(script, folder / "discrete", **task))
    return unread - read


@each_slow_except(ALL_SCRIPTS, quick=[ppo, sac, dqn_atari])
def test_every_flag_of_the_script_is_read(script, default_task, tmp_path, monkeypatch):
    always_greedy = name(script).startswith(("ddpg", "td3", "iql", "rebrac"))  # Their evaluations never sample.
    assert unread_flags(script, tmp_path, monkeypatch) == ({"eval_greedy"} if always_greedy else set())


def test_a_flag_that_is_only_checked_and_mentioned_counts_as_unread(tmp_path, monkeypatch):
    edits = {
        "    vf_coef: float": "    dead: float = 0.5\n    vf_coef: float",
        "check_batch(self)\n": "check_batch(self)\n        require(self.dead > 0, 'must be positive')\n",
        "def masked_mean(": "def never_called(args):\n    return args.dead\n\n\ndef masked_mean(",
    }
    assert unread_flags(edited_copy(ppo, tmp_path, edits), tmp_path, monkeypatch) == {"dead"}


def test_every_flag_that_all_scripts_share_is_read(tmp_path, monkeypatch):
    read = spy_on_flags(ppo, monkeypatch)
    flags = {"hidden_sizes": (8,), "eval_episodes": 1, "total_timesteps": 32}
    monkeypatch.chdir(tmp_path)
    ppo.train(quick(ppo, tmp_path, run_dir=None, **flags))
    (result_file,) = tmp_path.rglob("result.json")
    ppo.train(quick(ppo, result_file.parent, eval_only=True, **flags))
    assert set(TaskArgs.__dataclass_fields__) - read - set(UNREAD_ON_PURPOSE) == set()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--env_id Acrobot-v1", {"env_id": "Acrobot-v1"}),
        ("--cuda False", {"cuda": False}),
        ("--cuda=false --track True", {"cuda": False, "track": True}),
        ("--no-cuda --capture_video", {"cuda": False, "capture_video": True}),
        ("--anneal_lr False --seed 2", {"anneal_lr": False, "seed": 2}),
        ("--total-timesteps 1_000_000", {"total_timesteps": 10**6}),
        ("--total-timesteps 1e6", {"total_timesteps": 10**6}),
        ("--total_timesteps=2.5e6", {"total_timesteps": 2_500_000}),
        ("--torch-deterministic False", {"deterministic": False}),
        ("--no-torch-deterministic", {"deterministic": False}),
        ("--exp-name 1e6 --wandb-entity False", {"exp_name": "1e6", "wandb_entity": "False"}),
        ("--exp-name=a=b --target-kl 0.01", {"exp_name": "a=b", "target_kl": 0.01}),
        ("--gamma 3/4 --target-kl=1/64 --exp-name 1/2", {"gamma": 0.75, "target_kl": 1 / 64, "exp_name": "1/2"}),
        ('--env-kwargs {"a":[1]}', {"env_kwargs": {"a": [1]}}),
    ],
)
def test_spellings(line, expected):
    assert parse(ppo, line.split()) == ppo.Args(**expected)


@pytest.mark.parametrize(
    "line", ["--total-timesteps 1.5e0", "--no-such-flag", "--env-kwargs {a:1}", "--cuda maybe", "--gamma 1/0"]
)
def test_the_parser_refuses(line):
    with pytest.raises(SystemExit, match="2"):
        parse(ppo, line.split())


def assert_refused(script, folder, flags, message):
    with pytest.raises(UserError, match=message) as error:
        script.train(quick(script, folder / "run", **flags))
    assert len(str(error.value).splitlines()) <= 2
    assert not any(folder.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env_id": "Nothing-v0"}, "Nothing"),
        ({"env_kwargs": {"colour": 1}}, "colour"),
        ({"env_kwargs": [1]}, "--env-kwargs takes a JSON object"),
        ({"total_timesteps": 1}, "--total-timesteps must be (from 2 to|at least the batch of (32|64))"),
        ({"num_envs": 0}, "num-envs must be (from|at least) 1"),
        ({"gamma": 1.5}, "--gamma must be from 0 to 1, not 1.5"),
        ({"seed": -1}, "--seed must be"),
        ({"capture_video": True}, "--eval-episodes 0"),
        ({"eval_only": True, "eval_episodes": 1}, "latest.msgpack is missing"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(script, tmp_path, flags, message):
    assert_refused(script, tmp_path, flags, message)


def test_a_learning_rate_must_be_a_number(script, tmp_path):
    assert_refused(
        script,
        tmp_path,
        {"q_lr" if hasattr(script.Args, "q_lr") else "learning_rate": float("nan")},
        "must be (from|at least) 0",
    )


@pytest.mark.parametrize(
    ("script", "flag", "value"),
    [
        pytest.param(script, flag, value, id=f"{name(script)}-{flag}-{value}")
        for script in SCRIPTS
        for flag, values in IMPOSSIBLE_SIZES.items()
        for value in values
        if hasattr(script.Args, flag) and value != getattr(script.Args, flag)  # An LSTM of 0 may mean none.
    ],
)
def test_an_impossible_size_is_named(script, tmp_path, flag, value):
    least = "[12]" if getattr(script.Args, flag) != 0 else "0"
    assert_refused(script, tmp_path, {flag: value}, f"--{flag.replace('_', '-')} must be (from|at least) {least}")


@each(script for script in SCRIPTS if hasattr(script.Args, "norm_adv") and not hasattr(script, "LSTMState"))
@pytest.mark.parametrize(("count", "message"), [(3, "must divide the batch of 32"), (32, "--norm-adv needs 2 samples")])
def test_minibatches_must_fit(script, tmp_path, count, message):
    assert_refused(script, tmp_path, {"num_minibatches": count}, message)


@each_replay
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"buffer_size": 1}, "--buffer-size must be at least"),
        ({"buffer_size": 10**12}, r"the replay buffer takes [\d,.]+ GB .*: lower --buffer-size"),
    ],
)
def test_the_replay_buffer_must_fit(script, tmp_path, monkeypatch, flags, message):
    shrink_the_network(script, monkeypatch)
    assert_refused(script, tmp_path, flags, message)


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (ppo, {"env_id": "Pendulum-v1"}, "not Discrete ones: use ppo_continuous_action.py"),
        (ppo, {"num_envs": 10**6}, "--num-envs must be from 1 to 262,144"),
        (ppo, {"num_envs": 10**5, "total_timesteps": 10**7}, "envpool opens at most 65,536"),
        (ppo, {"num_steps": 10**9}, "--num-steps must be from 1 to 1,000,000"),
        (ppo, {"num_steps": 10**6, "num_envs": 200}, "--num-steps must be at most 100,000,000"),
        (ppo, {"eval_episodes": 10**10}, "--eval-episodes must be from 0 to 10,000"),
        (dqn, {"batch_size": 10**9}, "--batch-size must be from 1 to 1,000,000"),
        (ppo, {"checkpoint": "best"}, "goes with --eval-only or --init-from"),
        (ppo, {"checkpoint": "../x"}, "takes latest, best or a step"),
        (ppo, {"eval_out": "a.csv"}, "need --eval-only"),
        (ppo, {"log_info": ("is_success",)}, r"the numbers in this environment's info are \[.*elapsed_step"),
        (ppo, {"env_wrappers": ("probes:nothing",)}, "cannot find probes:nothing"),
        (ppo, {"env_wrappers": ("gymnasium.wrappers:TimeLimit",)}, "must take an environment and no more"),
        (ppo, {"env_wrappers": ("builtins:id",)}, "and not an environment"),
        (ppo, {"env_wrappers": ("a:b",), "env_id": "MiniGrid-Empty-5x5-v0"}, "needs a Python environment"),
        (ppo, {"env_id": "MiniGrid-DoorKey-5x5-v0", "env_kwargs": {"max_steps": 100}}, "EnvPool cannot.*max_steps"),
        (ppo_cnn, {"env_id": "CartPole-v1"}, "shows no image: use ppo.py"),
        (ppo_masked, {"env_id": "Pendulum-v1"}, "use ppo_general.py"),
        (ppo, {"env_id": "Pendulum-v1", "env_backend": "gymnasium"}, "not Discrete"),
        (ppo, {"env_id": "probes:Count-v0", "env_backend": "envpool"}, "EnvPool has no"),
        (ppo, {"env_id": "no_such_module:Env-v0"}, "no_such_module"),
        (ppo, {"env_id": "probes:Count-v0", "capture_video": True, "eval_episodes": 1}, "render_mode"),
        (continuous, {"env_id": "CartPole-v1"}, "not a Box of real numbers: use ppo.py"),
        (continuous, {"env_id": "Hopper-v2"}, "use Hopper-v4 or Hopper-v5"),
        (continuous, {"env_id": "dm_control/cheetah-run-v0", "env_backend": "gymnasium"}, "EnvPool alone"),
        (sac, {"env_id": "probes:Unbounded-v0"}, "needs finite bounds"),
        (sac, {"updates_per_step": 0}, "--updates-per-step must be from"),
        (sac, {"updates_per_step": 20, "total_timesteps": 2 * 10**8}, "--updates-per-step must be below 2"),
        (ppo_robot, {"num_unrolls": 3}, "--num-unrolls must divide --num-steps"),
        (ppo_robot, {"num_minibatches": 4}, "must divide --num-envs x --num-unrolls"),
        (ppo_robot, {"learning_rate": 1e-6}, "pass --desired-kl None"),
        (ppo_robot, {"num_minibatches": 1}, "two gradient steps an iteration"),
        (sac, {"alpha": 0.1}, "--no-autotune"),
        (dqn, {"env_id": "Pendulum-v1"}, "not Discrete"),
        (c51, {"v_min": 100.0}, "--v-min must be below --v-max"),
        (dqn_atari, {"env_kwargs": {"gray_scale": False}}, "4 grey frames"),
        (ppg, {"v_value": 2}, "--v-value must be 1"),
        (ppg, {"num_minibatches": 3}, "must divide the batch of 32"),
        (ppg, {"n_iteration": 10**7, "total_timesteps": 10**9}, "take 3,932.2 GB.*lower --n-iteration"),
        (ppg, {"distribution_mode": "memory"}, "starpilot has no memory mode"),
        (ppg, {"start_level": 5}, "--start-level needs --num-levels"),
        (ppg, {"env_kwargs": {"num_levels": 5}}, "use --num-levels"),
        (ppg, {"env_kwargs": {"max_episode_steps": 5}}, "time limits are fixed"),
        (lstm, {"num_minibatches": 4}, "must divide --num-envs"),
        (multigpu, {"num_devices": 99, "total_timesteps": 10**4}, "--num-devices is 99, and JAX finds"),
        (multigpu, {"num_processes": 2}, "--coordinator and --num-processes go together"),
        (ppo_atari, {"env_id": "Pong-v5"}, "ALE/Pong-v5"),
        (ppo_atari, {"env_kwargs": {"frameskip": 4}}, "skipped twice"),
        (pettingzoo, {"num_envs": 3}, "must be even"),
        (pettingzoo, {"env_id": "warlords_v3"}, "4 players"),
        (atari, {"env_id": "CartPole-v1"}, "read like Breakout-v5"),
    ],
)
def test_an_unsuitable_environment_or_setting_is_named(script, tmp_path, flags, message):
    assert_refused(script, tmp_path, flags, message)


def test_a_missing_system_library_comes_with_its_fix(tmp_path):
    (tmp_path / "envpool.py").write_text("raise ImportError('libEGL.so.1: cannot open shared object file')")
    output = finish(start(ppo.__file__, cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{ROOT}"), status=1)
    assert "libEGL.so.1" in output
    assert "apt-get install libegl1" in output
    assert "Traceback" not in output
