"""A run keeps within the RAM and the open files that it may have."""

import resource

import psutil
import pytest
import toy
from scripts import finish, refused, start
from toy_runs import train

from cleanrl_utils.harness.memory import check_buffer_fits
from cleanrl_utils.harness.system import machine


def test_the_limits_of_enclosing_cgroups_count(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("4000\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    assert machine.cgroup_limits(tmp_path, tmp_path / "membership") == [4000]


@pytest.mark.parametrize("limit", ["cgroup", "slurm", "ulimit -v"])
def test_the_memory_check_heeds_every_limit(monkeypatch, limit):
    check_buffer_fits(toy.Args(), 10**9)
    if limit == "cgroup":
        monkeypatch.setattr(machine, "cgroup_limits", lambda: [10**9])
    elif limit == "slurm":
        monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000")
    else:
        most = psutil.Process().memory_info().vms + 10**9
        monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: [most if kind == psutil.RLIMIT_AS else 2**60] * 2)
    with refused(f"{limit if 'ulimit' in limit else 'this container or job'}.*lower --buffer-size"):
        check_buffer_fits(toy.Args(), 10**9)


def test_a_soft_limit_on_files_is_raised():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 16, hard))
    assert train(env_id="wild:Coin-v0", num_seeds=12, total_timesteps=32).seed(12).is_finished


@pytest.mark.slow
def test_more_seeds_than_there_are_files_for_end_in_a_line():
    process = start(toy.__file__, "--num-seeds", 40, cwd=".", prefix=["sh", "-c", 'ulimit -n 40; exec "$@"', "sh"])
    output = finish(process, 1)
    assert ("Traceback" in output, "`ulimit -n`" in output.splitlines()[-1]) == (False, True)
