import resource

import psutil
import pytest
import toy
from toy_runs import refused

from cleanrl_utils.harness.memory import check_buffer_fits
from cleanrl_utils.harness.system import ram


def test_the_limits_of_enclosing_cgroups_count(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("4000\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    assert ram.cgroup_limits(tmp_path, tmp_path / "membership") == [4000]


@pytest.mark.parametrize("limit", ["cgroup", "slurm", "ulimit -v"])
def test_the_memory_check_heeds_every_limit(monkeypatch, limit):
    check_buffer_fits(toy.Args(), 10**9)
    if limit == "cgroup":
        monkeypatch.setattr(ram, "cgroup_limits", lambda: [10**9])
    elif limit == "slurm":
        monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000")
    else:
        monkeypatch.setattr(resource, "getrlimit", lambda _: [psutil.Process().memory_info().vms + 10**9] * 2)
        monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: resource.getrlimit(kind))
    with refused(f"(this container or job|{limit}).*lower --buffer-size"):
        check_buffer_fits(toy.Args(), 10**9)
