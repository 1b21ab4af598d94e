"""Taking an agent away: as a function, and as an ONNX file."""

import gymnasium as gym
import jax
import numpy as np
import onnxruntime
import pytest
from scripts import checkpoint, contents, edited_copy, offered, quick, result

import cleanrl_utils
from cleanrl import (
    dqn,
    ppo,
    ppo_cnn,
    ppo_continuous_action,
    ppo_lstm,
    ppo_masked,
    sac_continuous_action,
    sac_her,
    simbav2_continuous_action,
)
from cleanrl_utils import export, load_policy
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.training.seeds import env_seeds
from cleanrl_utils.policy import onnx

CASES = {
    "normaliser": (ppo_continuous_action, "Pendulum-v1", {"g": 9.0}),
    "bounds": (sac_continuous_action, "probes:Skew-v0", {}),
    "memory": (ppo_lstm, "Pendulum-v1", {"g": 9.0}),
    "mask": (ppo_masked, "wild:Doors-v0", {"actions": "MultiDiscrete"}),
    "images": (ppo_cnn, "wild:Square-v0", {"side": 18, "layout": "CHW"}),
    "nested": (dqn, "probes:Nested-v0", {}),
    "goals": (sac_her, "goals:Walk-v0", {}),
    "repeat": (simbav2_continuous_action, "Pendulum-v1", {"g": 9.0}),
}


@pytest.fixture(scope="module", params=CASES.values(), ids=CASES)
def trained(request, tmp_path_factory):
    (script, env_id, kwargs), folder = request.param, tmp_path_factory.mktemp("trained")
    flags = {"eval_greedy": True, "eval_episodes": 2, "eval_max_steps": 9, "total_timesteps": 32}
    flags |= offered(script, {"hidden_sizes": (8,), "action_repeat": 2})
    script.train(quick(script, folder, env_id=env_id, env_kwargs=kwargs, **flags))
    return folder, gym.make(env_id, **kwargs)


def act(policy, obs, info):
    return policy(obs, mask=info.get("action_mask"))


def test_a_plain_loop_scores_what_the_evaluation_did_and_opens_nothing(trained, monkeypatch):
    folder, env = trained
    before = contents(folder)
    monkeypatch.setattr(gym, "make", None)
    policy = load_policy(folder, greedy=True)
    returns = []
    for seed in env_seeds(1, "eval", 32, 2):
        obs, info = env.reset(seed=seed)
        policy.reset()
        returns.append(0.0)
        for _ in range(9):
            obs, reward, terminated, truncated, info = env.step(act(policy, obs, info))
            returns[-1] += reward
            if terminated or truncated:
                break
    assert returns == pytest.approx(result(folder)["eval_returns"], rel=1e-5)
    assert contents(folder) == before
    if "action_mask" in info:  # The final observation's allows nothing.
        with pytest.raises(UserError, match="allows nothing"):
            policy(obs, mask=list(info["action_mask"]))


def test_the_onnx_file_acts_as_the_function_does(trained, tmp_path):
    folder, env = trained
    export.main([str(folder), "--out", str(tmp_path / "policy.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    obs, info = env.reset(seed=0)
    given = {"obs": obs, "obs.observation": obs, "obs.action_mask": np.hstack(info.get("action_mask", [0]))}
    if isinstance(obs, dict):
        given |= dict(zip(onnx.names_of("obs", obs), jax.tree.leaves(obs), strict=True))
    given |= {"memory.action": np.zeros(1), "memory.steps_left": 0}
    kinds = {end.name: end.type[len("tensor(") : -1].replace("float", "float32") for end in session.get_inputs()}
    feed = {name: np.array([given.get(name, np.zeros(64))], kind) for name, kind in kinds.items()}
    (action,) = session.run(["action"], feed)
    np.testing.assert_allclose(action[0], act(load_policy(folder, greedy=True), obs, info), rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def offset(tmp_path_factory):
    """An edited copy's run, whose actions start at -1."""
    folder = tmp_path_factory.mktemp("offset")
    idea = edited_copy(ppo, folder, {"nn.tanh": "jnp.cos"})
    idea.train(quick(idea, folder / "run", env_id="probes:Offset-v0", hidden_sizes=(8,), total_timesteps=32))
    return folder / "run", idea


def test_a_batch_gets_an_action_each_by_the_runs_own_code(offset):
    folder, idea = offset
    obs = 9 * np.random.default_rng(0).normal(size=(99, 2))
    policy, _ = idea.Agent(3, hidden_sizes=(8,)).apply(checkpoint(folder)["state"]["params"], obs)
    assert load_policy(folder, greedy=True)(obs).tolist() == (policy.logits.argmax(axis=1) - 1).tolist()
    sampled = load_policy(folder, seed=3)
    assert {sampled(obs[0]) for _ in range(50)} == {-1, 0, 1}


@pytest.mark.parametrize(
    ("obs", "mask", "message"),
    [
        (np.zeros(3), None, r"has shape \(3,\), and the agent takes \(2,\)"),
        ((np.zeros(2), {}), None, "no array of numbers"),
        ([np.nan, 0], None, "not finite"),
        (np.zeros(2), [1, 1, 1], "takes no `mask`"),
    ],
)
def test_a_wrong_observation_is_named(offset, obs, mask, message):
    with pytest.raises(UserError, match=message):
        load_policy(offset[0])(obs, mask)


def test_a_file_that_acts_otherwise_is_not_written(offset, tmp_path, monkeypatch):
    right = onnx.for_any_batch
    monkeypatch.setattr(
        onnx, "for_any_batch", lambda agent: right(agent._replace(state=jax.tree.map(np.negative, agent.state)))
    )
    with pytest.raises(UserError, match=r"differs from JAX's on \d+ of 101"):
        export.main([str(offset[0]), "--out", str(tmp_path / "policy.onnx")])
    assert not any(tmp_path.iterdir())


def test_one_row_of_a_batchs_recurrent_state_can_be_reset(tmp_path):
    flags = {"hidden_sizes": (8,), "total_timesteps": 32, "env_kwargs": {"g": 9.0}}
    ppo_lstm.train(quick(ppo_lstm, tmp_path, env_id="Pendulum-v1", **flags))
    policy, obs = cleanrl_utils.load_policy(tmp_path, greedy=True), np.ones((2, 3))
    first = policy(obs)
    policy.reset([True, False])
    assert (policy(obs) == first).ravel().tolist() == [True, False]
    with pytest.raises(UserError, match="the recurrent state is of 2 environments, not 1"):
        policy(obs[0])


def test_a_policy_that_needs_wrappers_names_them(tmp_path, capsys):
    wrappers = ("wild:doubled", "gymnasium.wrappers:FlattenObservation")
    ppo.train(quick(ppo, tmp_path / "run", env_id="FrozenLake-v1", env_wrappers=wrappers, total_timesteps=32))
    capsys.readouterr()
    policy = load_policy(tmp_path / "run")
    assert policy.env_wrappers == wrappers
    assert ", ".join(wrappers) in capsys.readouterr().out
    with pytest.raises(UserError, match=r"has shape \(\).*FlattenObservation"):
        policy(0)
    export.main([str(tmp_path / "run"), "--out", str(tmp_path / "policy.onnx")])
    details = onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_modelmeta()
    assert details.custom_metadata_map["env_wrappers"].split() == list(wrappers)
