"""The script for any task."""

import tempfile
from pathlib import Path

import any_spaces
import gymnasium as gym
import jax
import numpy as np
import onnxruntime
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scripts import checkpoint, curves, quick, result

from cleanrl import ppo_general
from cleanrl_utils import export, load_policy
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.simulators.python.checks import unstack_actions

LEARNING = {"num_envs": 8, "num_steps": 16, "update_epochs": 4, "learning_rate": 3e-3, "eval_greedy": True}
DRAWS = {
    "seen": any_spaces.OBSERVATIONS,
    "acted": any_spaces.ACTIONS,
    "source": st.sampled_from([None, "obs", "info", "method"]),
}


def set_task(seen, acted, source):
    any_spaces.Strict.seen, any_spaces.Strict.acted, any_spaces.Strict.source = seen, acted, source
    return gym.make("any_spaces:Strict-v0")


@settings(max_examples=25)
@given(**DRAWS)
def test_every_action_is_in_its_space_and_allowed(seen, acted, source):
    set_task(seen, acted, source)
    args = ppo_general.Args(env_id="any_spaces:Strict-v0")
    envs = ppo_general.Envs(args, [1, 2, 3])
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
    seen=gym.spaces.Tuple([*any_spaces.IMAGES, *any_spaces.BOXES, *any_spaces.DISCRETE]),
    acted=gym.spaces.Dict([("z", gym.spaces.Tuple(any_spaces.BOXES)), ("a", gym.spaces.Tuple(any_spaces.DISCRETE))]),
    source="info",
    lstm_size=4,
    num_seeds=2,
)
def test_any_spaces_train_resume_load_and_export(seen, acted, source, lstm_size, num_seeds):
    env = set_task(seen, acted, source)
    with tempfile.TemporaryDirectory() as place:
        flags = {"env_id": "any_spaces:Strict-v0", "lstm_size": lstm_size, "num_seeds": num_seeds, "hidden_sizes": (8,)}
        ppo_general.train(quick(ppo_general, place, total_timesteps=32, **flags))
        ppo_general.train(quick(ppo_general, place, total_timesteps=64, eval_episodes=1, **flags))
        folder = Path(place, "seed-2") if num_seeds == 2 else Path(place)
        assert checkpoint(folder)["step"] == 64
        export.main([str(folder), "--out", f"{place}/policy.onnx"])
        session = onnxruntime.InferenceSession(f"{place}/policy.onnx")
        policy = load_policy(folder)
    assert len(session.get_outputs()) == len(jax.tree.leaves(acted.sample())) + 4 * bool(lstm_size)
    obs, _ = env.reset(seed=0)
    for _ in range(5):
        mask = np.hstack(env.unwrapped.masks) if env.unwrapped.source in ("info", "method") else None
        obs, *_ = env.step(policy(obs, mask=mask))


def test_the_loss_sees_the_observations_and_the_memory_that_the_acting_did(tmp_path):
    set_task(any_spaces.BOXES[1], gym.spaces.Tuple([any_spaces.BOXES[0], any_spaces.DISCRETE[2]]), "info")
    ppo_general.train(quick(ppo_general, tmp_path, env_id="any_spaces:Strict-v0", learning_rate=0.0, lstm_size=4))
    assert np.abs(curves(tmp_path)["losses/old_approx_kl"][:, 1]).max() < 1e-6


def test_a_mask_may_name_the_parts_of_the_action_in_any_order():
    actions = gym.spaces.Dict(
        [("z", gym.spaces.Discrete(2)), ("x", any_spaces.BOXES[0]), ("a", gym.spaces.Discrete(3))]
    )
    masks = gym.spaces.Dict(
        a=gym.spaces.Box(1, 1, (3,), np.int8), z=gym.spaces.Box(np.int8([0, 1]), np.int8([0, 1]), dtype=np.int8)
    )
    set_task(gym.spaces.Dict(x=any_spaces.BOXES[0], action_mask=masks), actions, None)
    envs = ppo_general.Envs(ppo_general.Args(env_id="any_spaces:Strict-v0"), [1])
    assert envs.first_obs.allowed.tolist() == [[[0, 1, 0], [1, 1, 1]]]


def test_the_policys_range_is_the_boxs():
    set_task(any_spaces.BOXES[0], gym.spaces.Tuple([any_spaces.BOXES[1], any_spaces.BOXES[4]]), None)
    envs = ppo_general.Envs(ppo_general.Args(env_id="any_spaces:Strict-v0"), [1])
    joined = envs.layout.join(None, envs.scale.apply(np.outer([-1, 1], np.ones(7))))
    lowest, highest = (np.hstack(action).tolist() for action in unstack_actions(envs.action_space, joined))
    assert lowest == [5, -1, 7, -22, 3, 3, 3]
    assert highest == [35, 1, 9, -20, 3, 6, 6]


@pytest.mark.parametrize("source", ["obs", "info", "method"])
def test_a_flat_mask_is_refused_where_gymnasium_may_have_sorted_the_parts(source):
    actions = gym.spaces.Dict({"machine": gym.spaces.Discrete(3), "job": gym.spaces.Discrete(3)})
    set_task(any_spaces.BOXES[0], actions, source)
    with pytest.raises(UserError, match=r"\['job', 'machine'\].*as a dictionary"):
        ppo_general.Envs(ppo_general.Args(env_id="any_spaces:Strict-v0"), [1])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_without_an_upper_bound_are_explored_near_the_lower(dtype):
    set_task(any_spaces.BOXES[0], gym.spaces.Box(0, np.inf, (1,), dtype), None)
    envs = ppo_general.Envs(ppo_general.Args(env_id="any_spaces:Strict-v0"), [1])
    joined = envs.layout.join(None, envs.scale.apply(np.float32([[-5], [0], [2], [1e20]])))
    assert joined.ravel().tolist() == [0, 1, 3, 2**30]


@pytest.mark.parametrize(("high", "vectors"), [(np.inf, 1), (2000, 1), (1, 0), (255, 0)])
def test_a_table_of_readings_is_a_vector_and_a_grey_image_is_not(high, vectors):
    set_task(gym.spaces.Box(0, high, (10, 8)), any_spaces.DISCRETE[0], None)
    envs = ppo_general.Envs(ppo_general.Args(env_id="any_spaces:Strict-v0"), [1])
    assert len(envs.first_obs.vectors) == vectors
    assert len(envs.first_obs.images) == len(envs.image_scales) == 1 - vectors


def test_evaluations_scale_an_image_as_training_did(tmp_path, monkeypatch):
    scales = set()
    make_network, act = ppo_general.make_network, ppo_general.act
    monkeypatch.setattr(ppo_general, "make_network", lambda a, e: scales.add(e.image_scales) or make_network(a, e))
    flags = {"env_id": "any_spaces:Tiles-v0", "total_timesteps": 32, "eval_episodes": 1, "hidden_sizes": (8,)}
    ppo_general.train(quick(ppo_general, tmp_path, eval_env_kwargs={"top": 30}, **flags))
    assert scales == {(3,)}
    monkeypatch.setattr(ppo_general, "act", lambda a, e, *more: scales.add(e.image_scales) or act(a, e, *more))
    monkeypatch.setattr(ppo_general, "make_network", make_network)
    ppo_general.train(quick(ppo_general, tmp_path, eval_only=True, env_kwargs={"top": 30}, **flags))
    assert scales == {(3,)}


def test_a_simulation_that_blows_up_as_it_terminates_does_no_harm(tmp_path):
    flags = {"env_id": "any_spaces:Tiles-v0", "env_kwargs": {"last": 1e30}, "hidden_sizes": (8,)}
    ppo_general.train(quick(ppo_general, tmp_path, **flags))
    assert result(tmp_path)["steps"] == 128


def test_it_says_what_it_built(tmp_path, capsys):
    ppo_general.train(quick(ppo_general, tmp_path, env_id="any_spaces:Mixer-v0", total_timesteps=32))
    printed = capsys.readouterr().out
    for words in (
        "normalised vector of 1",
        "3 discrete features",
        "no memory",
        "choices among [3]",
        "from [5.] to [35.]",
    ):
        assert words in printed


@pytest.mark.slow
@pytest.mark.parametrize(("lstm_size", "best"), [(16, 1), (0, 0.5)])
def test_it_solves_what_needs_an_image_a_mask_and_memory(tmp_path, optimised, lstm_size, best):
    flags = {"env_id": "any_spaces:Vault-v0", "lstm_size": lstm_size, "total_timesteps": 8192, "eval_episodes": 40}
    ppo_general.train(quick(ppo_general, tmp_path, **LEARNING | flags))
    assert np.mean(result(tmp_path)["eval_returns"]) == pytest.approx(best, abs=0 if lstm_size else 0.25)


@pytest.mark.slow
def test_it_solves_mixed_actions_from_a_pressure_near_1000(tmp_path, optimised):
    flags = {"env_id": "any_spaces:Mixer-v0", "total_timesteps": 30_000, "eval_episodes": 20}
    ppo_general.train(quick(ppo_general, tmp_path, **LEARNING | flags))
    assert min(result(tmp_path)["eval_returns"]) > 0.85
