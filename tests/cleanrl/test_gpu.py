"""What a GPU's user is told, as far as that can be known without one. test_flags.py lowers each script for one."""

from types import SimpleNamespace

import jax
from scripts import refused

from cleanrl import ppo
from cleanrl_utils.harness import memory
from cleanrl_utils.harness.system import device


def test_a_fall_back_to_the_cpu_stops_the_run_and_names_the_flag(tmp_path, monkeypatch):
    (tmp_path / "jax_cuda12_plugin-1.dist-info").mkdir()
    (tmp_path / "jax_cuda12_plugin-1.dist-info/METADATA").write_text("Name: jax-cuda12-plugin\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with refused(r"jax-cuda12-plugin is installed, but .*--no-cuda"):
        device.choose_device(ppo.Args())
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    device.choose_device(ppo.Args(cuda=False))


def test_a_buffer_that_does_not_fit_the_card_names_the_variable(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(memory_stats=lambda: {"bytes_limit": 10**6})])
    with refused(r"on the device.*XLA_CLIENT_MEM_FRACTION"):
        memory.check_buffer_fits(ppo.Args(num_seeds=2), 600_000)
