"""What can be known of the GPU's branches without one."""

import jax
import pytest
from jax.interpreters import mlir
from scripts import ALL_SCRIPTS, quick, trace_only
from selection import each_slow_except

from cleanrl import c51_atari, ppo
from cleanrl_utils.harness import device, memory
from cleanrl_utils.harness.errors import UserError


@each_slow_except(ALL_SCRIPTS, quick=[ppo, c51_atari])
def test_it_lowers_for_cuda(script, default_task, tmp_path, monkeypatch):
    backend = jax.extend.backend.get_backend()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(mlir.ModuleContext, "get_backend", lambda *_, **__: backend)  # for a callback into Python
    traces = trace_only(script, monkeypatch)
    script.train(quick(script, tmp_path))
    programs = [traced.lower(lowering_platforms=("cuda",)).as_text() for traced in traces]
    assert any("stablehlo.dot_general" in program for program in programs)
    assert not any("optimization_barrier" in program or "xla_buffer_python" in program for program in programs)
    scatters = [line for program in programs for line in program.splitlines() if "stablehlo.scatter" in line]
    assert not [line for line in scatters if "unique_indices = true" not in line]  # slow in deterministic mode


def test_a_fall_back_to_the_cpu_stops_the_run_and_names_the_flag(tmp_path, monkeypatch):
    (tmp_path / "jax_cuda12_plugin-1.dist-info").mkdir()
    (tmp_path / "jax_cuda12_plugin-1.dist-info/METADATA").write_text("Name: jax-cuda12-plugin\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(device, "asked_for_cpu", lambda: False)
    with pytest.raises(UserError, match=r"jax-cuda12-plugin is installed, but .*--no-cuda"):
        device.choose_device(ppo.Args())
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    device.choose_device(ppo.Args(cuda=False))


def test_a_buffer_that_does_not_fit_the_card_names_the_variable(monkeypatch):
    class Card:
        def memory_stats(self):
            return {"bytes_limit": 10**6}

    monkeypatch.setattr(jax, "devices", lambda: [Card()])
    with pytest.raises(UserError, match=r"on the device.*XLA_CLIENT_MEM_FRACTION"):
        memory.check_buffer_fits(ppo.Args(num_seeds=2), 600_000)
