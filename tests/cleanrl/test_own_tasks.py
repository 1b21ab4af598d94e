"""Masks, images and recurrent state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scripts import SCRIPTS, curves, each, quick, result

from cleanrl import ppo_cnn, ppo_lstm, ppo_masked
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.pictures import channels_last, picture_scales

LEARNING = {"num_envs": 8, "learning_rate": 3e-3, "update_epochs": 4, "eval_episodes": 8, "eval_greedy": True}


def test_a_masked_policy_sums_over_its_parts_and_gives_a_forbidden_choice_nothing():
    allowed = np.array([[[1, 1, 0], [1, 0, 1]]], bool)

    def policy(logits):
        return ppo_masked.Policy(jnp.where(allowed, logits, -1e8))

    logits = np.log([[[1, 3, 99], [1, 99, 1]]])
    assert np.exp(policy(logits).log_prob(np.array([[1, 2]]))).item() == pytest.approx(3 / 4 * 1 / 2)
    assert policy(logits).entropy().item() == pytest.approx(-0.25 * np.log(0.25) - 0.75 * np.log(0.75) + np.log(2))
    gradient = jax.grad(lambda x: (policy(x).entropy() + policy(x).log_prob(np.array([[1, 2]]))).sum())(logits)
    assert (np.asarray(gradient) != 0).tolist() == allowed.tolist()


@pytest.mark.parametrize(
    ("actions", "source", "best"),
    [
        ("Discrete", "zz_mask", 5),
        ("MultiDiscrete", "info", 9.75),
        ("MultiBinary", "method", 3),
        ("MultiDiscrete", "action_mask", 9.75),
        ("MultiDiscrete", "none", 12),
    ],
)
def test_no_forbidden_action_is_taken_and_the_best_allowed_is_learned(tmp_path, actions, source, best):
    flags = {"env_id": "wild:Doors-v0", "env_kwargs": {"actions": actions, "source": source}, "total_timesteps": 5120}
    ppo_masked.train(quick(ppo_masked, tmp_path, hidden_sizes=(16,), **LEARNING | flags))  # A locked door raises.
    assert result(tmp_path)["final_return"] == pytest.approx(best, abs=0.5)


def test_the_loss_applies_the_mask_that_the_acting_did(tmp_path):
    ppo_masked.train(quick(ppo_masked, tmp_path, env_id="Taxi-v4", learning_rate=0.0, num_seeds=2))
    logged = curves(tmp_path / "seed-2")
    assert np.abs(logged["losses/old_approx_kl"][:, 1]).max() < 1e-6
    assert logged["losses/entropy"][:, 1].max() < np.log(4.5)  # of 6 actions, 2 to 4 are allowed as a rule


@pytest.mark.parametrize(("at", "place"), [(0, "in the first observation"), (5, "at step 11")])
def test_a_row_with_nothing_allowed_is_named(tmp_path, at, place):
    kwargs = {"actions": "MultiDiscrete", "stuck_at": at}
    with pytest.raises(UserError, match=f"the action mask allows nothing.* {place}"):
        ppo_masked.train(quick(ppo_masked, tmp_path, env_id="wild:Doors-v0", env_kwargs=kwargs))


@pytest.mark.parametrize("layout", ["HWC", "CHW", "HW", "SHWC", "SCHW"])
@pytest.mark.parametrize(("height", "width"), [(10, 10), (12, 20), (20, 12)])
def test_channels_are_found_wherever_they_are(layout, height, width):
    sizes = {"S": 4, "H": height, "W": width, "C": 3}
    rows = np.indices([sizes[axis] for axis in layout])[layout.index("H")]
    images = np.asarray(channels_last(rows[None]))
    assert images.shape[:3] == (1, height, width)
    assert (images == np.arange(height)[:, None, None]).all()


@pytest.mark.parametrize("side", [2, 15, 19, 43])
def test_the_last_pixel_is_seen(side):
    agent, images = ppo_cnn.Agent(ppo_cnn.Categorical, 2, (), (1.0,)), np.ones((2, side, side + 1, 1), np.float32)
    images[1, -1, -1] = 9
    (_, value), _ = jax.jit(agent.init_with_output)(jax.random.key(0), ppo_cnn.Observation([images], []))
    assert abs(value[0] - value[1]) > 1e-4


def test_images_are_scaled_by_their_bounds():
    bounds = [(0, 255, np.uint8), (0, 255, np.float32), (0, 1, np.float32), (-np.inf, np.inf, np.float32)]
    space = spaces.Tuple([*(spaces.Box(low, high, (9, 9, 3), kind) for low, high, kind in bounds), spaces.Discrete(2)])
    assert picture_scales(space) == (255, 255, 1, 1)


@pytest.mark.parametrize(("env", "steps"), [("Square", 1536), ("Signed", 8192)])
@pytest.mark.slow
def test_the_bright_square_is_found(tmp_path, optimised, env, steps):
    flags = {"env_id": f"wild:{env}-v0", "total_timesteps": steps, "gamma": 0.0, "hidden_sizes": (32,)}
    ppo_cnn.train(quick(ppo_cnn, tmp_path, **LEARNING | flags | {"learning_rate": 1e-3 if env == "Square" else 3e-3}))
    assert result(tmp_path)["eval_returns"] == [20] * 8


@pytest.mark.slow
def test_a_cue_is_remembered_for_a_continuous_action(tmp_path, optimised):
    flags = {"env_id": "probes:ContinuousCue-v0", "num_steps": 14, "total_timesteps": 12_000, "lstm_size": 16}
    ppo_lstm.train(quick(ppo_lstm, tmp_path, **LEARNING | flags | {"eval_episodes": 20}))
    assert result(tmp_path)["eval_returns"] == [1] * 20


def test_both_recurrent_states_are_zeroed_between_episodes_and_only_there():
    args = ppo_lstm.Args(lstm_size=4)
    agent = ppo_lstm.Agent(ppo_lstm.Categorical, 2, (4,))
    obs, resetting, blank = np.ones((6, 1, 3)), np.arange(6)[:, None] == 2, ppo_lstm.LSTMStates.initial(args, 1)
    (policy, value, _), _ = jax.jit(agent.init_with_output)(jax.random.key(0), obs, resetting, blank)
    for outputs in (policy.logits[:, 0], value):
        assert len(set(outputs[:3].tolist())) == 3
        np.testing.assert_allclose(outputs[3:], outputs[:3], rtol=1e-5)


@each(script for script in SCRIPTS if hasattr(script.Args, "hidden_sizes"))
def test_the_widths_are_those_asked_for(script, tmp_path):
    args = quick(script, tmp_path, hidden_sizes=(5, 7, 9))
    envs = script.Envs(args, [1, 2])
    network = script.make_network(args, envs)
    state, _ = jax.eval_shape(lambda: script.initialise(args, network, envs))
    shapes = [x.shape for x in jax.tree.leaves(state)]
    assert shapes.count((5, 7)) == shapes.count((7, 9)) > 0
    assert not {256, 120} & {shape[-1] for shape in shapes if len(shape) == 2} - {256 * (script is ppo_lstm)}
