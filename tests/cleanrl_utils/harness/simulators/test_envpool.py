import jax
import numpy as np
import pytest
import toy
from scripts import play, same


def open_envs(env_id, backend):
    return toy.Envs(toy.Args(env_id=env_id, env_backend=backend), [1, 2])


def test_it_makes_every_step_though_it_declares_no_side_effect():
    compiled, plain = (open_envs("CartPole-v1", "envpool") for _ in range(2))
    _, steps = play(compiled, compiled.handle, np.zeros((30, 2, 2)))
    step = jax.jit(plain.step)
    assert same(steps.obs, np.array([step(plain.handle, np.zeros((2, 2)))[1].obs for _ in range(30)]))


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
@pytest.mark.parametrize("env_id", ["Humanoid-v4", "HumanoidStandup-v4"])
def test_a_humanoid_feels_contact_forces_as_in_gymnasium(env_id, backend):
    envs = open_envs(env_id, backend)
    _, steps = play(envs, envs.handle, np.zeros((30, 2, 17)))
    assert steps.obs[..., -84:].any()
