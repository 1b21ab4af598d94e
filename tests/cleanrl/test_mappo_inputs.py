"""What the agents of mappo.py remember, when they forget, and how they read images."""

from functools import cache, partial

import games
import jax
import numpy as np
import pytest
from pytest import approx
from scripts import KEY, Parts, assert_close, exported, quick, same, stopped_and_resumed, train

from cleanrl import mappo
from cleanrl_utils import load_policy
from cleanrl_utils.harness.errors import UserError

# An episode has 7 rows, of which the last only resets. Rollouts of 3 rows end at each of them in turn.
SCRIPTS = {"back": "pe-ppe", "late": "--pppc", "respawns": "pprppe", "cut": "ppc"}
LIVES = {"back": [[0, 1], [3, 4, 5]], "late": [[2, 3, 4, 5]], "respawns": [[0, 1, 2], [3, 4, 5]], "cut": [[0, 1, 2]]}
SCRIPTED = {"env_id": "games:Scripted", "env_kwargs": SCRIPTS, "lstm_size": 4, "hidden_sizes": (8,)}


@cache
def played():
    """Three episodes, with no learning: the parts, the weights, and what each iteration made of its rollout."""
    plain = {"norm_obs": False, "norm_value": False, "central_critic": False, "gamma": 0.9, "gae_lambda": 0.0}
    sizes = {"num_envs": 2, "num_steps": 3, "num_minibatches": 1, "update_epochs": 1}
    parts = Parts(mappo, mappo.Args(learning_rate=0.0, clip_coef=1e-5, **SCRIPTED, **plain, **sizes))
    state, playing = jax.device_get(parts.initialise())
    heads = {name: net["Dense_1"] for name, net in state.params["params"].items() if name != "log_std"}
    heads["actor_0"]["kernel"] = 100 * heads["actor_0"]["kernel"]  # so that the past weighs on the policy
    heads["critic_0"]["bias"] = np.float32([5])  # so that no final value is clipped

    def iterate(args, agents, envs, state, playing):
        """The script's, which also gives its rollout and its batch."""
        seen = {}
        with pytest.MonkeyPatch.context() as patch:
            for name in ("collect", "estimate_advantages"):
                patch.setattr(mappo, name, partial(spy, seen, getattr(mappo, name)))
            state, playing, _, metrics = mappo.iterate(args, agents, envs, state, playing, 1.0)
        (_, (rollout, _)), (steps, value, advantage, _) = seen.values()
        return state, playing, (rollout, steps, value + advantage, metrics)

    def spy(seen, f, *arguments):
        return seen.setdefault(f, f(*arguments))

    compiled, iterations = parts.jit(iterate), []
    for _ in range(7):
        state, playing, found = jax.device_get(compiled(state, playing))
        iterations.append(found)
    return parts, state.params, iterations


def whole_rollout():
    """The first copy's steps."""
    return jax.tree.map(lambda *x: np.concatenate(x)[:, 0], *(rollout for rollout, *_ in played()[2]))


@cache
def alone(agent, times):
    """The values of an agent that sees these observations and no others, one by one from a blank state."""
    parts, params, _ = played()
    index, values = parts.envs.names.index(agent), []
    lstm_states = dict.fromkeys(["actor", "critic"], mappo.initial_lstm_state(parts.args, parts.envs, 2))
    for t in times:
        obs = parts.envs.first_obs._replace(features=np.full((2, 4, 1), np.float32(t)))
        _, value, lstm_states = one_step()(params, obs, lstm_states, np.zeros((2, 4), bool))
        values.append(float(value[0, index]))
    return values


@cache
def one_step():
    return jax.jit(played()[0].network.apply)


def test_training_recomputes_the_policy_and_values_of_the_rollout_and_of_the_steps_that_waited():
    iterations = played()[2]
    for _, steps, target, metrics in iterations:
        assert metrics["losses/clipfrac"] == 0  # Every probability ratio is within 1e-5 of 1.
        assert metrics["losses/value_loss"] == approx(0.5 * np.mean((target - steps.value)[steps.valid] ** 2), 1e-5)
    assert any(steps.valid[: len(SCRIPTS)].any() for _, steps, *_ in iterations)


def test_an_agent_remembers_its_present_life_across_rollouts_and_nothing_else():
    values = whole_rollout().value.reshape(3, 7, -1)
    for index, (agent, lives) in enumerate(LIVES.items()):
        for life in lives:
            assert values[:, life, index] == approx(np.tile(alone(agent, tuple(life)), (3, 1)), abs=1e-5)


def test_in_training_an_observation_reaches_the_rest_of_its_agents_life_and_no_other_step():
    (parts, params, _), rollout = played(), whole_rollout()

    @jax.jit
    def replay(features):
        forgets = ~rollout.valid | rollout.terminated | rollout.truncated
        policy, value, _ = parts.network.apply(
            params, rollout.obs._replace(features=features), rollout.lstm_states, forgets, steps=21
        )
        return policy.log_prob(rollout.action), value

    before = jax.device_get(replay(rollout.obs.features))
    for index, lives in enumerate(LIVES.values()):
        for life in lives:
            features = rollout.obs.features.copy()
            features[7 + life[1], index] = -1
            for old, new in zip(before, replay(features), strict=True):
                assert np.argwhere((old != new) & rollout.valid).tolist() == [[7 + t, index] for t in life[1:]]


@pytest.mark.parametrize("agent, last, paid", [("cut", 2, 3 + 0.9 * 4 + 0.81 * 5 + 0.729 * 6), ("late", 5, 6)])
def test_a_time_limit_bootstraps_with_the_memory_of_the_life_that_it_ended(agent, last, paid):
    index = list(SCRIPTS).index(agent)
    targets = [target[..., index][(steps.valid & steps.truncated)[..., index]] for _, steps, target, _ in played()[2]]
    final_value = alone(agent, (*LIVES[agent][0], last + 1))[-1]
    assert np.concatenate(targets) == approx([paid + 0.9 * final_value] * 6, abs=1e-4)
    assert abs(final_value - alone(agent, (last + 1,))[0]) > 1e-2


@pytest.mark.slow
def test_a_loaded_policy_and_its_onnx_file_remember_as_training_does():
    run = train(mappo, num_steps=7, total_timesteps=14, **SCRIPTED)
    parts = Parts(mappo, run.args)
    _, (rollout, _) = jax.device_get(parts.jit(mappo.collect)(run.state, parts.initialise()[1], KEY))
    remembered = rollout.lstm_states["actor"].hidden[:, 0]  # before each step

    policy, game = load_policy(run.folder), games.Scripted(**SCRIPTS)
    for _ in range(2):
        policy.reset()
        obs, _ = game.reset()
        while game.agents:
            obs, *_ = game.step(policy({agent: obs[agent] for agent in game.agents}))
            assert_close(policy.memory.hidden[0], remembered[game.t])
            if game.t == 3:
                policy.reset({"respawns": True})

    for mistake in ({"respawn": True}, "respawns", ["respawns"]):
        with pytest.raises(UserError, match="reset"):
            policy.reset(mistake)

    session = exported(run.folder)
    assert [x.name for x in session.get_inputs()][len(SCRIPTS) :] == ["memory.cell", "memory.hidden"]
    inputs = {f"obs.{agent}": np.float32([[1]]) for agent in SCRIPTS}
    inputs |= {f"memory.{name}": x[1, :1] for name, x in rollout.lstm_states["actor"]._asdict().items()}
    (hidden,) = session.run(["next_memory.hidden"], inputs)
    assert_close(hidden[0, rollout.valid[1, 0]], remembered[2, rollout.valid[1, 0]])


@pytest.mark.slow
def test_a_jax_game_resumes_with_what_its_agents_remember(tmp_path):
    flags = {"env_id": "jax_games:AB", "env_backend": "jax", "lstm_size": 4}  # Step 64 is in the middle of an episode.
    resumed = stopped_and_resumed(mappo, quick(mappo, tmp_path, **flags), 64)
    assert same(resumed.state, train(mappo, **flags).state)


def test_images_are_kept_apart_padded_and_hidden_from_an_agent_that_is_away():
    envs = mappo.Envs(mappo.Args(env_id="games:Pictures"), [1])
    obs = envs.first_obs
    assert (envs.names, envs.image_scales, envs.state_scales) == (["small", "large", "blind", "away"], (255,), (1,))
    (images,), (state_image,) = obs.images, obs.state_images
    assert (images.shape, images.dtype, state_image.shape) == ((1, 4, 6, 6, 3), np.uint8, (1, 3, 3, 2))
    assert np.count_nonzero(images[0], axis=(1, 2, 3)).tolist() == [4 * 2, 6 * 3 * 3, 0, 0]
    assert (obs.features.shape, obs.state.shape) == ((1, 4, 2), (1, 0))
    assert np.count_nonzero(obs.features[0], axis=1).tolist() == [0, 2, 1, 0]


def test_images_of_other_ranges_are_refused(monkeypatch):
    monkeypatch.setattr(games.Pictures, "SPACES", (*games.Pictures.SPACES[:3], ("away", games.Pictures.state_space)))
    with pytest.raises(UserError, match="other ranges"):
        mappo.Envs(mappo.Args(env_id="games:Pictures"), [1])


@pytest.mark.slow
def test_agents_follow_cues_in_their_images_and_the_critic_reads_the_states():
    flags = {"num_envs": 4, "update_epochs": 2, "total_timesteps": 64 * 100, "learning_rate": 3e-3, "clip_vloss": False}
    run = train(mappo, env_id="games:Pictures", eval_episodes=20, eval_greedy=True, **flags)
    assert run.result["eval_agent_returns"].items() >= {"small": 1, "large": 1}.items()
    assert run.recent("losses/explained_variance", 5) > 0.95  # Only the state shows what `blind` is paid.
    assert len(exported(run.folder).get_outputs()) == 4


@pytest.mark.slow
def test_agents_that_see_nothing_but_an_image_are_exported():
    task = {"env_id": "games:pair", "env_kwargs": {"probe": "wild:Square-v0", "kwargs": {"side": 6}}}
    run = train(mappo, total_timesteps=32, **task)
    assert [x.name for x in exported(run.folder).get_inputs()] == ["obs.red_0", "obs.red_1"]
