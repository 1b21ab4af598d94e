"""Recording a trained agent as a Minari data set."""

import gymnasium as gym
import jax
import minari
import numpy as np
import pytest
from scripts import contents, edited_copy, name, quick, result, same

from cleanrl import (
    bc,
    dqn,
    mappo,
    ppo,
    ppo_atari_envpool,
    ppo_lstm,
    ppo_masked,
    ppo_procgen,
    sac_continuous_action,
    sac_her,
)
from cleanrl_utils import load_policy, record
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.policy import episodes

pytestmark = pytest.mark.usefixtures("minari_folder")


def recorded(folder, *flags, dataset_id="mine/new-v0"):
    record.main([str(folder), "--dataset-id", dataset_id, *map(str, flags)])
    return minari.load_dataset(dataset_id)


def all_actions(dataset):
    return np.concatenate([episode.actions for episode in dataset])


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cartpole")
    kept = {"eval_episodes": 1, "eval_frequency": 64, "keep_checkpoints": True, "learning_rate": 0.05}
    ppo.train(quick(ppo, folder, **kept))
    return folder


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum")
    task = {"env_id": "Pendulum-v1", "env_kwargs": {"g": 2.0, "max_episode_steps": 8}}
    sac_continuous_action.train(quick(sac_continuous_action, folder, **task))
    return folder


def test_each_transition_is_one_that_the_task_makes_and_each_episode_ends_as_it_did(cartpole):
    dataset = recorded(cartpole, "--steps", "2e2")
    env = dataset.recover_environment().unwrapped
    assert dataset.total_steps == 200
    for episode in dataset:
        assert np.abs(episode.observations[0]).max() <= 0.05  # a fresh start
        for t, action in enumerate(episode.actions):
            env.reset()
            env.state = episode.observations[t]
            obs, reward, terminated, *_ = env.step(action)
            np.testing.assert_allclose(episode.observations[t + 1], obs, atol=1e-5)
            assert (episode.rewards[t], episode.terminations[t]) == (reward, terminated)
        assert episode.truncations.tolist() == [False] * (len(episode) - 1) + [not terminated]


def test_several_checkpoints_each_play_their_share(cartpole):
    dataset = recorded(cartpole, "--steps", 101, "--checkpoint", "all", "--greedy")
    obs = np.concatenate([episode.observations[:-1] for episode in dataset])
    early, late = (load_policy(cartpole, step, greedy=True)(obs) for step in (64, 128))
    assert not same(early, late)
    assert same(all_actions(dataset), np.r_[early[:51], late[51:]])


def test_the_seed_decides_the_data(cartpole):
    first, again, other = (
        recorded(cartpole, "--steps", 40, "--seed", seed, dataset_id=f"new-v{version}")
        for version, seed in enumerate([1, 1, 2])
    )
    assert same(first[0].observations, again[0].observations)
    assert not same(first[0].observations, other[0].observations)


def test_noise_is_in_half_widths_and_the_data_has_the_action_that_was_taken(pendulum):
    dataset = recorded(pendulum, "--steps", 400, "--greedy", "--noise", 0.1, "--reference-scores", -9, -1)
    obs = np.concatenate([episode.observations[:-1] for episode in dataset])
    assert (all_actions(dataset) - load_policy(pendulum, greedy=True)(obs)).std() == pytest.approx(0.2, rel=0.15)
    episode = dataset[0]
    assert (len(episode), episode.truncations[-1], episode.terminations[-1]) == (8, True, False)
    gravity = 1.5 * 2.0 * episode.observations[:-1, 1]
    np.testing.assert_allclose(np.diff(episode.observations[:, 2]), 0.05 * (gravity + 3 * episode.actions[:, 0]), 1e-2)
    assert minari.get_normalized_score(dataset, -5) == 0.5
    assert np.abs(all_actions(recorded(pendulum, "--steps", 20, "--noise", 9, dataset_id="loud-v0"))).max() == 2


def test_with_discrete_actions_noise_is_the_probability_of_a_random_one():
    rng = np.random.default_rng(0)
    space = gym.spaces.Discrete(4, start=-1)
    taken = np.concatenate([episodes.add_noise(space, np.array([2]), 0.4, rng) for _ in range(3000)])
    assert np.bincount(taken + 1) / 3000 == pytest.approx([0.1, 0.1, 0.1, 0.7], abs=0.03)


def test_it_never_replaces_a_data_set_and_leaves_none_if_it_is_stopped(cartpole, minari_folder, monkeypatch):
    recorded(cartpole, "--steps", 5)
    before = contents(minari_folder)
    with pytest.raises(UserError, match="exists already"):
        recorded(cartpole, "--steps", 9)
    monkeypatch.setattr(record, "check_is_new", lambda _: None)  # as when another process was faster
    with pytest.raises(UserError, match="another process"):
        recorded(cartpole, "--steps", 9)

    def interrupted(*given):
        yield next(episodes.play(*given))
        raise KeyboardInterrupt

    monkeypatch.setattr(record, "play", interrupted)
    with pytest.raises(KeyboardInterrupt):
        recorded(cartpole, dataset_id="mine/stopped-v0")
    assert contents(minari_folder) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", 0], "--steps must be from 1"),
        (["--steps", 1, "--checkpoint", "all"], "one for each checkpoint"),
        (["--checkpoint", 64, 65], "65"),
        (["--noise", 2], "is a probability"),
        (["--reference-scores", 5, 5], "a lower return, and then a higher"),
        (["--dataset-id", "../up-v0"], "is not the id of a Minari data set"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(cartpole, minari_folder, flags, message):
    with pytest.raises(UserError, match=message):
        recorded(cartpole, *flags)
    assert not contents(minari_folder)


def test_a_task_that_the_script_has_changed_is_not_named_as_the_environment(cartpole, tmp_path):
    wrapper = "lambda env: __import__('gymnasium').wrappers.TransformReward(env, lambda reward: 2 * reward)"
    script = edited_copy(
        ppo, tmp_path, {"open_simulator(args, seeds)": f"open_simulator(args, seeds, {wrapper}, True)"}
    )
    script.train(quick(script, tmp_path / "run"))
    dataset = recorded(tmp_path / "run", "--steps", 3)
    assert dataset[0].rewards.tolist() == [2, 2, 2]
    assert not {"env_spec", "cleanrl_task"} & set(dataset.storage.metadata)
    assert {"env_spec", "cleanrl_task"} <= set(recorded(cartpole, "--steps", 3, dataset_id="plain-v0").storage.metadata)


def test_a_game_of_several_agents_is_refused(tmp_path):
    mappo.train(quick(mappo, tmp_path, env_id="games:pair", env_kwargs={"probe": "probes:Count-v0", "kwargs": {}}))
    with pytest.raises(UserError, match="several agents"):
        recorded(tmp_path)


def test_a_recurrent_agent_begins_each_episode_anew(tmp_path):
    task = {"env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 4}, "learning_rate": 0.05}
    ppo_lstm.train(quick(ppo_lstm, tmp_path, **task))
    policy = load_policy(tmp_path, greedy=True)
    for episode in recorded(tmp_path, "--steps", 12, "--greedy"):
        policy.reset()
        np.testing.assert_allclose(episode.actions, [policy(obs) for obs in episode.observations[:-1]], atol=1e-6)


SMALL_FRAMES = {"env_kwargs": {"img_height": 36, "img_width": 36}}
OTHER_KINDS = [  # a script, its flags, and whether the data set has an environment
    (dqn, {"env_id": "probes:Nested-v0", "env_wrappers": ("gymnasium.wrappers:RecordEpisodeStatistics",)}, True),
    (ppo, {"env_id": "gymnax/CartPole-v1"}, True),
    (sac_her, {"env_id": "goals:Walk-v0"}, True),
    (ppo_masked, {"env_id": "Taxi-v4"}, False),
    (ppo_atari_envpool, SMALL_FRAMES, False),
    (ppo_procgen, {"num_steps": 2, "total_timesteps": 4}, False),
]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "flags", "has_env"), OTHER_KINDS, ids=[name(kind[0]) for kind in OTHER_KINDS])
def test_other_kinds_of_run_are_recorded_and_cloned(script, flags, has_env, tmp_path):
    script.train(quick(script, tmp_path / "teacher", **flags))
    dataset = recorded(tmp_path / "teacher", "--steps", 12)
    assert dataset.observation_space.contains(jax.tree.map(lambda x: x[1], dataset[0].observations))
    bc.train(quick(bc, tmp_path / "clone", env_id="minari/mine/new-v0", eval_episodes=1, eval_max_steps=9))
    assert len(result(tmp_path / "clone")["eval_returns"]) == has_env
    if has_env:  # and so on
        again = recorded(tmp_path / "clone", "--steps", 3, dataset_id="mine/again-v0")
        assert again.storage.metadata["cleanrl_task"] == dataset.storage.metadata["cleanrl_task"]
