"""The script for any task."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from any_spaces import ACTIONS, BOXES, DISCRETE, IMAGES, OBSERVATIONS, Strict
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scripts import checkpoint, exported, refused, trace_only, train

from cleanrl import ppo_general
from cleanrl_utils import load_policy
from cleanrl_utils.harness.simulators.spaces import unstack_actions

STRICT = "any_spaces:Strict-v0"
DRAWS = {
    "seen": OBSERVATIONS,
    "acted": ACTIONS,
    "source": st.sampled_from([None, "obs", "info", "method"]),
}


def set_task(seen, acted, source):
    Strict.seen, Strict.action_space, Strict.source = seen, acted, source
    return gym.make(STRICT)


def strict_envs(seen, acted, source=None, copies=1):
    set_task(seen, acted, source)
    return ppo_general.Envs(ppo_general.Args(env_id=STRICT), list(range(copies)))


@settings(max_examples=25)
@given(**DRAWS)
def test_every_action_is_in_its_space_and_allowed(seen, acted, source):
    envs = strict_envs(seen, acted, source, copies=3)
    rng = np.random.default_rng(0)
    obs, step = envs.first_obs, jax.jit(envs.step)
    for _ in range(12):
        action = {"continuous": np.float32(3 * rng.normal(size=(3, envs.num_continuous)))}
        if obs.allowed is not None:
            action["discrete"] = np.argmax(np.where(obs.allowed, rng.random(obs.allowed.shape), -1), axis=-1)
        obs = step(None, action)[1].obs  # The task raises on a wrong action.
    assert envs.pool.steps == 36


@pytest.mark.slow
@settings(max_examples=4)
@given(**DRAWS, lstm_size=st.sampled_from([0, 4]), num_seeds=st.integers(1, 2))
@example(
    seen=spaces.Tuple([*IMAGES, *BOXES, *DISCRETE]),
    acted=spaces.Dict([("z", spaces.Tuple(BOXES)), ("a", spaces.Tuple(DISCRETE))]),
    source="info",
    lstm_size=4,
    num_seeds=2,
)
def test_any_spaces_train_resume_load_and_export(seen, acted, source, lstm_size, num_seeds):
    env = set_task(seen, acted, source)
    flags = {"env_id": STRICT, "lstm_size": lstm_size, "num_seeds": num_seeds}
    folder = train(ppo_general, total_timesteps=32, **flags).folder
    train(ppo_general, folder, total_timesteps=64, eval_episodes=1, **flags)
    folder = folder / "seed-2" if num_seeds == 2 else folder
    assert checkpoint(folder)["step"] == 64
    session, policy = exported(folder), load_policy(folder)
    assert len(session.get_outputs()) == len(jax.tree.leaves(acted.sample())) + 4 * bool(lstm_size)
    obs, _ = env.reset(seed=0)
    for _ in range(5):
        mask = env.unwrapped.mask if env.unwrapped.source in ("info", "method") else None
        obs, *_ = env.step(policy(obs, mask=mask))


def test_the_loss_sees_the_observations_and_the_memory_that_the_acting_did():
    set_task(BOXES[1], spaces.Tuple([BOXES[0], DISCRETE[2]]), "info")
    run = train(ppo_general, env_id=STRICT, learning_rate=0.0, lstm_size=4)
    assert np.abs(run.values("losses/old_approx_kl")).max() < 1e-6


def test_a_mask_may_name_the_parts_of_the_action_in_any_order():
    actions = spaces.Dict([("z", spaces.Discrete(2)), ("x", BOXES[0]), ("a", spaces.Discrete(3))])
    masks = spaces.Dict(
        a=spaces.Box(1, 1, (3,), np.int8), z=spaces.Box(np.int8([0, 1]), np.int8([0, 1]), dtype=np.int8)
    )
    envs = strict_envs(spaces.Dict(x=BOXES[0], action_mask=masks), actions)
    assert envs.first_obs.allowed.tolist() == [[[0, 1, 0], [1, 1, 1]]]


def test_the_policys_range_is_the_boxs():
    envs = strict_envs(BOXES[0], spaces.Tuple([BOXES[1], BOXES[4]]))
    joined = envs.layout.join(None, envs.scale.apply(np.outer([-1, 1], np.ones(7))))
    lowest, highest = (np.hstack(action).tolist() for action in unstack_actions(envs.action_space, joined))
    assert lowest == [5, -1, 7, -22, 3, 3, 3]
    assert highest == [35, 1, 9, -20, 3, 6, 6]


@pytest.mark.parametrize("source", ["obs", "info", "method"])
def test_a_flat_mask_is_refused_where_gymnasium_may_have_sorted_the_parts(source):
    actions = spaces.Dict({"machine": spaces.Discrete(3), "job": spaces.Discrete(3)})
    with refused(r"\['job', 'machine'\].*as a dictionary"):
        strict_envs(BOXES[0], actions, source)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_without_an_upper_bound_are_explored_near_the_lower(dtype):
    envs = strict_envs(BOXES[0], spaces.Box(0, np.inf, (1,), dtype))
    joined = envs.layout.join(None, envs.scale.apply(np.float32([[-5], [0], [2], [1e20]])))
    assert joined.ravel().tolist() == [0, 1, 3, 2**30]


@pytest.mark.parametrize("high, vectors", [(np.inf, 1), (2000, 1), (1, 0), (255, 0)])
def test_a_table_of_readings_is_a_vector_and_a_grey_image_is_not(high, vectors):
    envs = strict_envs(spaces.Box(0, high, (10, 8)), DISCRETE[0])
    assert len(envs.first_obs.vectors) == vectors
    assert len(envs.first_obs.images) == len(envs.image_scales) == 1 - vectors


def test_evaluations_scale_an_image_as_training_did(monkeypatch):
    scales, act = set(), ppo_general.act
    monkeypatch.setattr(ppo_general, "act", lambda a, envs, *more: scales.add(envs.image_scales) or act(a, envs, *more))
    flags = {"env_id": "any_spaces:Tiles-v0", "total_timesteps": 32, "eval_episodes": 1}
    run = train(ppo_general, eval_env_kwargs={"top": 30}, **flags)
    train(ppo_general, run.folder, eval_only=True, env_kwargs={"top": 30}, **flags)
    assert scales == {(3,)}


def test_a_simulation_that_blows_up_as_it_terminates_does_no_harm():
    assert train(ppo_general, env_id="any_spaces:Tiles-v0", env_kwargs={"last": 1e30}).result["steps"] == 128


def test_it_says_what_it_built(monkeypatch):
    trace_only(ppo_general, monkeypatch)
    output = train(ppo_general, env_id="any_spaces:Mixer-v0").output
    built = ["normalised vector of 1", "3 discrete features", "no memory", "choices among [3]", "from [5.] to [35.]"]
    assert all(words in output for words in built), output
