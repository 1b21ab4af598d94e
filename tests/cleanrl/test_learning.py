"""Short real tasks, run as users run them: with none of the tests' compiler settings."""

import pytest
from scripts import ROOT, finish, result, start

pytestmark = pytest.mark.slow
SHORT_PENDULUM = "--env-id Pendulum-v1 --total-timesteps 7000 --learning-starts 1000 --batch-size 64"


@pytest.mark.parametrize(
    "command, threshold",
    [
        ("ppo.py", 400),  # A random policy scores about 22.
        ("ppo_continuous_action.py --env-id InvertedPendulum-v4 --total-timesteps 50000", 100),  # random: 6
        ("dqn.py --total-timesteps 150000", 100),
        ("c51.py --total-timesteps 100000", 100),
        (f"sac_continuous_action.py {SHORT_PENDULUM}", -500),  # random: -1,200
    ],
)
def test_it_learns(tmp_path, command, threshold):
    script, *flags = command.split()
    plain = {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "JAX_NUM_CPU_DEVICES": "1"}
    finish(start(ROOT / "cleanrl" / script, *flags, "--run-dir", tmp_path, cwd=tmp_path, **plain))
    assert sum(result(tmp_path)["eval_returns"]) / 10 > threshold
    assert "Pendulum-v1" in flags or result(tmp_path)["final_return"] > threshold  # That run has just 35 episodes.
