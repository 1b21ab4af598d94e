"""Short real tasks. A random policy scores about 22 on CartPole and -500 on Acrobot."""

import pytest
from scripts import result

from cleanrl import ppo


@pytest.mark.parametrize(
    ("env_id", "backend", "steps", "threshold"),
    [
        ("CartPole-v1", "envpool", 500_000, 400),
        ("CartPole-v1", "gymnasium", 100_000, 150),
        ("Acrobot-v1", "envpool", 200_000, -130),
    ],
)
def test_ppo_learns(tmp_path, env_id, backend, steps, threshold):
    ppo.train(ppo.Args(env_id=env_id, env_backend=backend, total_timesteps=steps, run_dir=str(tmp_path)))
    assert result(tmp_path)["final_return"] > threshold
    assert sum(result(tmp_path)["eval_returns"]) / 10 > threshold
