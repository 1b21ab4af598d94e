import os

import hypothesis
import jax
import jax.numpy as jnp
import pytest
from scripts import SCRIPTS, is_atari, is_continuous, name, quick

from cleanrl import ppo

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
os.environ.pop("CLEANRL_RUN_DIR", None)
# A GPU reads this once, before a test can reach the script that would set it.
os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true"
if jax.__version_info__ < (0, 11):  # Compiling takes most of the tests' time, and the older code generator halves it.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU would miss the worked numbers

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=SCRIPTS, ids=name)
def script(request):
    return request.param


def as_game(env_id, seeds, kwargs):
    """A stand-in for `open_envpool` that shows a probe as the smallest frames that the Nature CNN takes."""
    pool, obs, handle, probe_step = ppo.open_gymnasium(kwargs["probe"], seeds, kwargs["kwargs"])

    def frames(obs):
        """Four copies of a picture whose left and right halves show the two features."""
        return jnp.broadcast_to(255 * obs.repeat(18, axis=1)[:, None, None], (len(obs), 4, 36, 36)).astype(jnp.uint8)

    def step(handle, action):
        handle, (obs, reward, terminated, truncated, _) = probe_step(handle, action)
        return handle, (frames(obs), reward, terminated, truncated, {"reward": reward, "terminated": terminated})

    return pool, frames(obs), handle, step


@pytest.fixture
def probe(script, tmp_path, monkeypatch):
    """Makes the `Args` of a quick run of `script` on a probe, in `tmp_path`."""

    def make(name, kwargs=None, **flags):
        env_id, kwargs = f"probes:{'Continuous' * is_continuous(script)}{name}-v0", kwargs or {}
        if is_atari(script):
            monkeypatch.setattr(script, "open_envpool", as_game)
            return quick(script, tmp_path, env_id="Pong-v5", env_kwargs={"probe": env_id, "kwargs": kwargs}, **flags)
        return quick(script, tmp_path, env_id=env_id, env_kwargs=kwargs, **flags)

    return make
