"""Episode boundaries, through each script's real rollout on each library of environments."""

import inspect
from typing import NamedTuple

import gymnasium as gym
import jax
import numpy as np
import pytest
from images import shrink_the_network
from numpy.testing import assert_allclose, assert_array_equal
from probes import Nested
from scripts import REPLAYING_STEPS, SCRIPTS, Parts, assert_close, has_replay, is_procgen, offered, same, train
from selection import distinct, each_slow_except, slow

from cleanrl import dqn, mappo, ppo, ppo_atari, ppo_lstm, pqn
from cleanrl import ppo_atari_envpool as host
from cleanrl import ppo_atari_envpool_xla_jax as atari
from cleanrl_utils.harness.envs import Episodes, first_env_state

# A test below shows that `host` plays as the XLA script does. MAPPO's agents end one by one, as test_mappo.py shows.
ON_POLICY = [script for script in SCRIPTS if not has_replay(script) and script not in (host, mappo)]
PLAYING = r"advance\(|class Envs"  # the definitions that decide what a rollout holds


def roll_out(script, **flags):
    """The rollout and the episodes of the script's `collect`, whose arguments are found by their names.

    In any rollout, the steps that only reset must be those after an ending, and pay nothing.
    """
    args = script.Args(
        **offered(script, {"num_envs": 2, "local_num_envs": 2, "num_minibatches": 1, "hidden_sizes": (8,)}) | flags
    )
    parts = Parts(script, args, [1] if hasattr(script, "open_game") else [1, 2])  # Two players share a game.
    first = parts.initialise()
    state, start = (first, first_env_state(parts.envs)) if isinstance(first, script.TrainState) else first
    known = {"state": state, "params": state.params, "start": start, "first_step": 0, "key": state.key}
    collect = parts.jit(script.collect)
    rollout, *others = jax.device_get(collect(*map(known.get, inspect.signature(collect).parameters))[1])
    (episodes,) = (other for other in others if isinstance(other, Episodes))
    assert_array_equal(rollout.valid[1:], ~(rollout.terminated | rollout.truncated)[:-1])
    assert rollout.valid[0].all()
    assert not rollout.reward[~rollout.valid].any()
    return rollout, episodes


def play_into_buffer(script, **flags):
    """What `play_and_learn` gives its replay buffer before it learns: transitions and their validity. And episodes."""
    rows = []

    class Recorder(NamedTuple):
        def add(self, new, valid):
            jax.debug.callback(rows.append, (new, valid), ordered=True)
            return self

    parts = Parts(script, script.Args(num_envs=2, buffer_size=100, **flags))
    state, start = parts.initialise()
    episodes = jax.device_get(parts.jit(script.play_and_learn)(state._replace(buffer=Recorder()), start, 0)[2])
    jax.effects_barrier()
    return *jax.tree.map(lambda *column: np.stack(column), *rows), episodes


@pytest.fixture(autouse=True)
def small_networks(monkeypatch):
    for script in SCRIPTS:
        shrink_the_network(script, monkeypatch)


def short_episodes(script):
    """The flags under which the script's default environment ends some episodes within one iteration."""
    if is_procgen(script):  # Its time limits are fixed, but an untrained agent soon dies.
        return {"num_steps": 400}
    if hasattr(script, "AleGames"):
        return {"num_steps": 64, "env_kwargs": {"max_num_frames_per_episode": 100}}
    if hasattr(script, "open_game"):
        return {"num_steps": 16, "env_kwargs": {"max_cycles": 20}}
    return {"num_steps": 16, "env_kwargs": {"max_episode_steps": 5}}


def assert_episodes_count_their_valid_steps(episodes, valid):
    assert episodes.over[:-1].any()
    assert not valid[1:][episodes.over[:-1]].any()
    for env in range(2):
        ends = np.flatnonzero(episodes.over[:, env])
        assert episodes.lengths[ends, env].tolist() == np.diff(valid[:, env].cumsum()[ends], prepend=0).tolist()


@each_slow_except(distinct(ON_POLICY, PLAYING), quick=[ppo_lstm, pqn])
def test_a_rollout_marks_the_steps_that_only_reset(script):
    rollout, episodes = roll_out(script, **short_episodes(script))
    assert_episodes_count_their_valid_steps(episodes, rollout.valid)
    if not is_procgen(script):  # A time limit is no termination.
        assert rollout.truncated[episodes.over].all()
        assert not rollout.terminated[episodes.over].any()


@each_slow_except(distinct(REPLAYING_STEPS, PLAYING), quick=[dqn])
def test_a_replay_buffer_is_told_which_steps_only_reset(script, monkeypatch):
    monkeypatch.setattr(script, "learn", lambda args, network, state, *_: (state, {}))
    new, valid, episodes = play_into_buffer(script, **short_episodes(script))
    assert_episodes_count_their_valid_steps(episodes, valid)
    assert_array_equal(valid[1:], ~episodes.over[:-1])
    assert_array_equal(new.next_obs[:-1], new.obs[1:])  # also at an ending, since the next step only resets
    assert not new.terminated.any()


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_cartpole(backend):
    rollout, episodes = roll_out(ppo, env_backend=backend, env_kwargs={"max_episode_steps": 20}, num_steps=256)
    assert (rollout.terminated & ~rollout.truncated).any()
    assert set(episodes.lengths[rollout.truncated]) == {20}
    assert_array_equal(episodes.over, rollout.terminated | rollout.truncated)
    assert_array_equal(episodes.returns, episodes.lengths)
    # The row after an ending shows the final observation: one more tick of the same motion. Then comes a fresh start.
    t, env = np.nonzero(episodes.over[:-2])
    before, final, fresh = (rollout.obs[t + offset, env] for offset in range(3))
    assert_allclose(final[:, 2], before[:, 2] + 0.02 * before[:, 3], atol=1e-5)
    assert (np.abs(fresh) <= 0.05).all()


@pytest.mark.parametrize("script, env_id", [(atari, "SpaceInvaders-v5"), slow(ppo_atari, "ALE/SpaceInvaders-v5")])
def test_on_atari_the_learner_sees_lives_and_the_logs_whole_games(script, env_id):
    rollout, episodes = roll_out(script, env_id=env_id, num_steps=1200)
    assert set(np.unique(rollout.reward)) == {0, 1}
    for env in range(2):
        game = slice(np.flatnonzero(episodes.over[:, env])[0] + 1), env
        assert rollout.terminated[game].sum() == 3  # lives
        assert episodes.lengths[game][-1] == rollout.valid[game].sum()
        assert episodes.returns[game][-1] >= 5 * rollout.reward[game].sum() > 0  # an invader is worth 5 or more


@pytest.mark.parametrize(
    "script, env_id, cap, lengths",
    [
        (atari, "Pong-v5", {"max_episode_steps": 100}, [100]),
        (ppo_atari, "PongNoFrameskip-v4", {"max_num_frames_per_episode": 400}, range(90, 99)),  # less no-ops and FIRE
    ],
)
def test_an_atari_game_cut_by_its_cap_is_an_episode_of_its_own(script, env_id, cap, lengths):
    rollout, episodes = roll_out(script, env_id=env_id, env_kwargs=cap, num_steps=303)
    assert (rollout.truncated.sum(), rollout.terminated.any()) == (6, False)
    assert set(episodes.lengths[episodes.over]) <= set(lengths)
    assert script is ppo_atari or episodes.returns[episodes.over].sum() == rollout.reward.sum() != 0


@pytest.mark.parametrize("env_id", ["BreakoutNoFrameskip-v4", "ALE/Breakout-v5"])
def test_in_gymnasium_a_step_is_4_frames_and_a_lost_life_does_not_restart_the_game(env_id):
    game = ppo_atari.make_game(env_id, {})
    game.reset(seed=1)
    ale = game.unwrapped.ale
    for lives in (4, 3, 2):
        frames, steps = ale.getEpisodeFrameNumber(), 1
        while not game.step(0)[2]:  # The ball is in play only if the reset has pressed FIRE.
            steps += 1
            assert steps < 200
        obs, info = game.reset()
        assert (ale.getEpisodeFrameNumber(), ale.lives()) == (frames + 4 * (steps + 3), lives)
        assert (obs == obs[0]).all()
        assert not info["game_over"]


def test_the_host_script_plays_and_learns_as_the_xla_script_does():
    ours, theirs = (train(script, num_steps=150, total_timesteps=600, clip_vloss=True) for script in (host, atari))
    assert_close(ours.state.params, theirs.state.params)
    assert "charts/episodic_return" in ours.curves  # so lives were lost too
    for tag in ours.curves.keys() - {"charts/SPS", "charts/SPS_update"}:
        assert_close(ours.curves[tag], theirs.curves[tag])


@pytest.mark.parametrize(
    "script, flags",
    [
        (ppo, {"env_backend": "jax"}),
        (ppo, {"env_backend": "envpool"}),
        (ppo, {"env_backend": "gymnasium"}),
        (atari, {"env_id": "SpaceInvaders-v5"}),
        (host, {"env_id": "SpaceInvaders-v5"}),
        (ppo_atari, {"env_id": "ALE/Enduro-v5"}),
    ],
)
def test_each_copy_gets_its_own_seed(script, flags):
    obs = script.Envs(script.Args(**flags), [7, 8, 9, 7]).first_obs
    assert same(obs[0], obs[3])
    assert (obs != obs[0]).any()


def test_nested_observations_flatten_as_gymnasium_flattens_them():
    rollout, _ = roll_out(ppo, env_id="probes:Nested-v0", num_steps=4)
    env = Nested()
    for t, obs in enumerate([env.reset()[0], env.step(0)[0], env.step(0)[0]]):
        assert_array_equal(rollout.obs[t, 0], gym.spaces.flatten(env.observation_space, obs))


@pytest.mark.parametrize(
    "env_id, backend",
    [
        ("FrozenLake-v1", "envpool"),
        ("FrozenLake-v1", "gymnasium"),
        ("Blackjack-v1", "envpool"),
        ("Blackjack-v1", "gymnasium"),
        ("LunarLander-v3", "envpool"),
        ("MiniGrid-Empty-5x5-v0", "envpool"),
    ],
)
def test_other_real_observations(env_id, backend):
    rollout, episodes = roll_out(ppo, env_id=env_id, env_backend=backend, num_steps=256)
    assert episodes.over.any()
    assert np.isfinite(rollout.obs).all()
    assert rollout.obs.std(axis=0).any()
    if env_id == "FrozenLake-v1":
        assert rollout.obs.shape[-1] == 16
        assert (rollout.obs.sum(axis=-1) == 1).all()
