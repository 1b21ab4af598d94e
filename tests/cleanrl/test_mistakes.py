"""What a mistake gets: a line or two that name it."""

import os
import tempfile
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import pytest
import recorded
from images import shrink_the_network
from scripts import (
    OFFLINE,
    ROOT,
    SCRIPTS,
    each,
    finish,
    name,
    named,
    offered,
    parse,
    quick_flags,
    refused,
    start,
    train,
)
from selection import having

from cleanrl import bc, mappo, ppo
from cleanrl_utils.harness.errors import UserError

# Each goes to every script that has its flags.
COMMON = [
    ({"env_id": "Nothing-v0"}, "Nothing"),
    ({"env_kwargs": {"colour": 1}}, "colour"),
    ({"env_kwargs": [1]}, "--env-kwargs takes a JSON object"),
    ({"total_timesteps": 1}, "--total-timesteps must be (from 2 to|at least the batch of (32|64))"),
    ({"num_envs": 0}, "num-envs must be (from|at least) 1"),
    ({"local_num_envs": 0}, "num-envs must be (from|at least) 1"),
    ({"gamma": 1.5}, "--gamma must be from 0 to 1, not 1.5"),
    ({"seed": -1}, "--seed must be"),
    ({"capture_video": True}, "--capture-video needs --eval-episodes"),
    ({"eval_only": True, "eval_episodes": 1}, "latest.msgpack is missing"),
    ({"learning_rate": np.nan}, "--learning-rate must be (from|at least) 0"),
    ({"q_lr": np.nan}, "--q-lr must be (from|at least) 0"),
    ({"lstm_size": 16_385}, "--lstm-size must be from [01] to"),
    ({"buffer_size": 1}, "--buffer-size must be at least"),
    ({"buffer_size": 10**12}, r"the replay buffer takes [\d,.]+ GB .*: lower --buffer-size"),
]
for flag, sizes in {
    **dict.fromkeys(["update_epochs", "e_policy", "e_auxiliary", "n_atoms"], (0, 10_001)),
    **dict.fromkeys(["hidden_sizes", "critic_sizes"], ((8, 0), (65_537,))),
}.items():
    COMMON += [({flag: size}, f"--{flag.replace('_', '-')} must be (from|at least) [12]") for size in sizes]


# A command, whose flags add to those of a quick run -> what it is told.
BEFORE_TRAINING = {
    "ppo --env-id Pendulum-v1": "not Discrete ones: use ppo_continuous_action.py",
    "ppo --num-envs 1e6": "--num-envs must be from 1 to 262,144",
    "ppo --env-backend envpool --num-envs 1e5 --total-timesteps 1e7": "envpool opens at most 65,536",
    "ppo --num-steps 1e9": "--num-steps must be from 1 to 1,000,000",
    "ppo --num-steps 1e6 --num-envs 200": "--num-steps must be at most 100,000,000",
    "ppo --eval-episodes 1e10": "--eval-episodes must be from 0 to 10,000",
    "ppo --checkpoint best": "goes with --eval-only or --init-from",
    "ppo --checkpoint ../x": "takes latest, best or a step",
    "ppo --eval-out a.csv": "--eval-out needs --eval-only",
    "ppo --log-info is_success": r"the numbers in this environment's info are \[.*elapsed_step",
    "ppo --env-wrappers probes:nothing": "cannot find probes:nothing",
    "ppo --env-wrappers gymnasium.wrappers:TimeLimit": "cannot make gymnasium.wrappers:TimeLimit: .*missing 1 required",
    "ppo --env-wrappers builtins:id": "and not an environment",
    "ppo --env-id MiniGrid-Empty-5x5-v0 --env-wrappers a:b": "needs a Python environment",
    'ppo --env-id MiniGrid-DoorKey-5x5-v0 --env-kwargs {"max_steps":100}': "EnvPool cannot.*max_steps",
    'ppo --env-backend jax --env-kwargs {"sutton_barto_reward":true}': "classic control with no options",
    "ppo --env-id Pendulum-v1 --env-backend gymnasium": "not Discrete",
    "ppo --env-id probes:Count-v0 --env-backend envpool": "EnvPool has no",
    "ppo --env-id no_such_module:Env-v0": "no_such_module",
    "ppo --env-id probes:Count-v0 --capture-video --eval-episodes 1": "render_mode",
    "ppo --env-id minari/mine/data-v0": "is a data set: use bc.py",
    "ppo_lstm --lstm-size 0": "--lstm-size must be from 1",
    "ppo_trxl --env-id Pendulum-v1": "not discrete ones: use ppo_general.py",
    "ppo_trxl --env-id CartPole-v1 --reconstruction-coef 0.1": "needs a task with images",
    "ppo_trxl --trxl-num-heads 5": "--trxl-num-heads must divide --trxl-dim",
    "ppo_trxl --trxl-memory-length 1": "--trxl-memory-length must be from 2",
    "ppo_trxl --num-envs 4 --num-minibatches 32": "--num-minibatches must divide --num-steps",
    "ppo_trxl --num-envs 1 --num-minibatches 16 --norm-adv": "--norm-adv needs 2 samples",
    "ppo_trxl --init-lr nan": "--init-lr must be at least 0",
    "ppo_cnn --env-id CartPole-v1": "shows no image: use ppo.py",
    "ppo_masked --env-id Pendulum-v1": "use ppo_general.py",
    "ppo_continuous_action --env-id CartPole-v1": "not a Box of real numbers: use ppo.py",
    "ppo_continuous_action --env-id Hopper-v2": "use Hopper-v4 or Hopper-v5",
    "ppo_continuous_action --env-id dm_control/cheetah-run-v0 --env-backend gymnasium": "EnvPool alone",
    "ppo_robot --num-unrolls 3": "--num-unrolls must divide --num-steps",
    "ppo_robot --num-minibatches 4": "must divide --num-envs x --num-unrolls",
    "ppo_robot --learning-rate 1e-6": "pass --desired-kl None",
    "ppo_robot --num-minibatches 1": "two gradient steps an iteration",
    "ppo_robot --domain-randomisation": "has no domain randomisation",
    "ppo_robot --domain-randomisation --env-id robots:Secret-v0": "has no domain randomisation",
    "ppo_robot --domain-randomisation --env-id robots:secret --env-backend jax": "has no domain randomisation",
    'ppo_robot --domain-randomisation --env-id robots:scales --env-backend jax --env-kwargs {"spread":0}': (
        "gives all copies the same physics"
    ),
    "sac_continuous_action --env-id probes:Unbounded-v0": "needs finite bounds",
    "sac_continuous_action --updates-per-step 0": "--updates-per-step must be from",
    "sac_continuous_action --updates-per-step 20 --total-timesteps 2e8": "--updates-per-step must be below 2",
    "sac_continuous_action --alpha 0.1": "--no-autotune",
    "sac_her --env-id Pendulum-v1": "Pendulum-v1 has no goals: .*sac_continuous_action.py",
    'sac_her --env-id goals:Walk-v0 --env-kwargs {"fault":"raises"}': "one number for any goal: the reward broke",
    'sac_her --env-id goals:Walk-v0 --env-kwargs {"fault":"own_place"}': "no goal changes what compute_reward gives",
    'sac_her --env-id goals:Walk-v0 --env-kwargs {"fault":"own_goal"}': "no goal changes what compute_reward gives",
    "sac_her --env-id goals:Walk-v0 --buffer-size 14": "episodes of 7 steps do not fit: raise --buffer-size",
    "sac_her --env-id goals:Walk-v0 --goal-distance 0.5": "has compute_reward: drop --goal-distance",
    "dqn --batch-size 1e9": "--batch-size must be from 1 to 1,000,000",
    "dqn --env-id Pendulum-v1": "not Discrete",
    "c51 --v-min 100": "--v-min must be below --v-max",
    'dqn_atari --env-kwargs {"gray_scale":false}': "4 grey frames",
    "ppg_procgen --v-value 2": "--v-value must be 1",
    "ppg_procgen --num-minibatches 3": "must divide the batch of 32",
    "ppg_procgen --n-iteration 1e7 --total-timesteps 1e9": "take 3,932.2 GB.*lower --n-iteration",
    "ppg_procgen --distribution-mode memory": "starpilot has no memory mode",
    "ppg_procgen --start-level 5": "--start-level needs --num-levels",
    'ppg_procgen --env-kwargs {"num_levels":5}': "use --num-levels",
    'ppg_procgen --env-kwargs {"max_episode_steps":5}': "time limits are fixed",
    "ppo_atari_lstm --num-minibatches 4": "must divide --num-envs",
    "pqn_atari_envpool_lstm --num-minibatches 4": "must divide --num-envs",
    "mappo --lstm-size 4 --num-minibatches 4": "must divide --num-envs",
    "ppo_atari_multigpu --num-devices 99 --total-timesteps 1e4": "--num-devices is 99, and JAX finds",
    "ppo_atari_multigpu --num-processes 2": "--coordinator and --num-processes go together",
    "ppo_atari --env-id Pong-v5": "ALE/Pong-v5",
    'ppo_atari --env-kwargs {"frameskip":4}': "skipped twice",
    "ppo_pettingzoo_ma_atari --num-envs 3": "must be even",
    "ppo_pettingzoo_ma_atari --env-id warlords_v3": "4 players",
    "ppo_atari_envpool_xla_jax --env-id CartPole-v1": "read like Breakout-v5",
}
IN_TRAINING = {
    'ppo_masked --env-id wild:Doors-v0 --env-kwargs {"actions":"MultiDiscrete","stuck_at":0}': (
        "the action mask allows nothing.* in the first observation"
    ),
    'ppo_masked --env-id wild:Doors-v0 --env-kwargs {"actions":"MultiDiscrete","stuck_at":5}': (
        "the action mask allows nothing.* at step 11"
    ),
    'sac_her --env-id goals:Walk-v0 --env-kwargs {"fault":"threshold"}': "compute_reward does not give the reward",
    'sac_her --env-id goals:Declared-v0 --env-kwargs {"fault":"other_ending"}': "a step that did not terminate",
    'sac_her --env-id goals:Walk-v0 --env-kwargs {"fault":"late"}': "the reward broke",
    "sac_her --env-id FetchReachDense-v4": "--goal-distance 0.05 and --goal-reward 0 does not give .* at step 1$",
    "sac_her --env-id goals:EndlessWalk-v0 --buffer-size 12": "too small for an episode .* at step 11",
}
OFFLINE_MISTAKES = {
    "--env-id Pendulum-v1": "learns from a data set, and Pendulum-v1 is none",
    "--env-id minari/../data-v0": "is not the id of a Minari data set",
    "--env-id minari/mine/data": "a version at its end",
    "--total-timesteps 0": "--total-timesteps must be from 1",
    "--batch-size 0": "--batch-size must be from 1",
    "--hidden-sizes 0": "--hidden-sizes must be from 1",
    "--learning-rate nan": "--learning-rate must be at least 0",
    "--held-out-share 1": "--held-out-share must be from 0 to 0.9",
    "--capture-video --eval-episodes 1": "--capture-video needs an environment",
    '--env-kwargs {"g":1}': "--env-kwargs needs an environment",
}


def run_command(command, folder):
    stem, *words = command.split()
    script = named(stem)
    script.train(parse(script, [*quick_flags(script), *words, "--run-dir", folder]))


@contextmanager
def refusal(message):
    """Gives a run folder. Expects this message, in two lines at most, and that nothing was written."""
    with tempfile.TemporaryDirectory() as place:
        with refused(message) as error:
            yield f"{place}/run"
        assert len(str(error.value).splitlines()) <= 2
        assert not os.listdir(place)


@pytest.mark.parametrize(
    "script, flags, message",
    [(script, flags, message) for script in SCRIPTS for flags, message in COMMON if offered(script, flags)],
)
def test_a_common_mistake_is_named(script, flags, message, monkeypatch):
    shrink_the_network(script, monkeypatch)
    with refusal(message) as folder:
        train(script, folder, **flags)


@each(script for script in having("norm_adv") if script not in having("LSTMState", "trxl_dim") or script is mappo)
@pytest.mark.parametrize("count, message", [(3, "must divide the batch of 32"), (32, "--norm-adv needs 2 samples")])
def test_minibatches_must_fit(script, count, message):
    with refusal(message) as folder:
        train(script, folder, num_minibatches=count)


@pytest.mark.parametrize("command", BEFORE_TRAINING)
def test_an_unsuitable_environment_or_setting_is_named(command):
    with refusal(BEFORE_TRAINING[command]) as folder:
        run_command(command, folder)


@pytest.mark.slow
@pytest.mark.parametrize("command", IN_TRAINING)
def test_what_would_make_the_method_wrong_stops_the_run(command, tmp_path):
    with pytest.raises(RuntimeError if "late" in command else UserError, match=IN_TRAINING[command]):
        run_command(command, tmp_path)


@each(OFFLINE)
@pytest.mark.parametrize("flags", OFFLINE_MISTAKES)
def test_an_offline_mistake_is_named(script, flags, minari_folder):
    with refusal(OFFLINE_MISTAKES[flags]) as folder:
        run_command(f"{name(script)} --env-id {recorded.write([recorded.episode()] * 2)} {flags}", folder)


@each(OFFLINE)
def test_actions_that_do_not_suit_an_offline_script_are_named(script, minari_folder):
    actions, message = gym.spaces.Discrete(2), "has discrete actions: use bc.py"
    if script is bc:
        actions, message = gym.spaces.MultiBinary(1), "take Discrete or a Box of real numbers"
    env_id = recorded.write([recorded.episode(actions=np.zeros((3, *actions.shape), int))], action_space=actions)
    with refusal(message) as folder:
        train(script, folder, env_id=env_id)


def test_a_missing_system_library_comes_with_its_fix(tmp_path):
    (tmp_path / "envpool.py").write_text("raise ImportError('libEGL.so.1: cannot open shared object file')")
    process = start(ppo.__file__, "--env-backend", "envpool", cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{ROOT}")
    output = finish(process, status=1)
    assert "libEGL.so.1" in output
    assert "apt-get install libegl1" in output
    assert "Traceback" not in output
