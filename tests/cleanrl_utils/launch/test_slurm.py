"""The launcher against a real Slurm."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import pytest
from launches import GATED, HILL, STAND_IN, grouping_stand_in, groups, launch, started, starts, survivors, tool
from scripts import ROOT, curves, finish, quick_flags, result, wait_for

from cleanrl import ppo
from cleanrl import ppo_atari_multigpu as multi

needs_slurm = pytest.mark.skipif(
    not os.getenv("REQUIRE_SLURM") and not (shutil.which("slurmctld") and shutil.which("ip") and os.geteuid() == 0),
    reason="needs root, and: apt-get install slurm-wlm iproute2",
)
pytestmark = [pytest.mark.slow, needs_slurm]


@pytest.fixture(scope="module")
def cluster():
    """The words that run a command on it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as state, subprocess.Popen([ROOT / ".ci/slurm", state], **pipes) as daemons:
        assert daemons.stdout.readline() == "ready\n"
        yield ["nsenter", f"--target={daemons.pid}", "--net", "env", f"SLURM_CONF={state}/slurm.conf"]


@pytest.fixture
def slurm(cluster, tmp_path):
    def call(words):
        return subprocess.check_output([*cluster, *shlex.split(words)], cwd=tmp_path, text=True)

    yield SimpleNamespace(launch=partial(launch, tmp_path, "--slurm-partition", "main", prefix=cluster), call=call)
    call("scancel --me")
    wait_for(lambda: not call("squeue --noheader"))


def finish_again(first, again, gate):
    """The output of a launch that finds the jobs of the first, which was killed."""
    first.kill()
    second = again()
    assert any("jobs, 0 of them new" in line for line in second.stdout)
    gate.touch()
    return finish(second, 1)


def test_an_array_obeys_its_flags_reports_failures_and_is_found_again(slurm, tmp_path, gate):
    flags = ["--slurm-time", 17, "--slurm-cpus-per-task", 2, "--runs-dir", "my $HOME's runs"]
    again = partial(slurm.launch, *flags, command=f"{GATED} --fail-seed 2", env_ids=["a/b $(c)"], workers=1)
    first = started(again(), tmp_path)
    queue = slurm.call("squeue --array --noheader --sort=i '--format=%K %P %l %c %r'").splitlines()
    assert queue == ["0 main 17:00 2 None", *(f"{i} main 17:00 2 JobArrayTaskLimit" for i in (1, 2))]
    assert "the last words\n[3/3] finished" in finish_again(first, again, gate)
    assert (starts(tmp_path, "env_id"), starts(tmp_path, "seed")) == (["a/b $(c)"] * 3, [1, 2, 3])


def test_groups_are_submitted_as_one_job_each_and_are_found_again(slurm, tmp_path, gate):
    command = grouping_stand_in(tmp_path, 100_000_000) + " --gate open --fail-seed 4"
    again = partial(slurm.launch, "--slurm-mem", "1M", "--num-seeds", 4, command=command, workers=1)
    assert "3 of 4 runs have finished" in finish_again(started(again(), tmp_path, 2), again, gate)
    assert groups(tmp_path) == [[1, 2], [3, 4]]


def test_ctrl_c_cancels_the_array(slurm, tmp_path):
    launcher = started(slurm.launch(command=GATED), tmp_path, 2)
    launcher.send_signal(signal.SIGINT)
    finish(launcher, 128 + signal.SIGINT)
    assert len(list(tmp_path.glob("runs/*/checkpoint"))) == 2
    assert not survivors(tmp_path)
    assert not slurm.call("squeue --noheader")


@pytest.mark.parametrize(
    ("flags", "message"),
    [("partition=nowhere", "invalid partition"), ("gpus-per-task=1", "Slurm refused"), ("mem=lots", "Invalid --mem")],
)
def test_slurms_refusal_is_passed_on(slurm, flags, message):
    output = finish(slurm.launch(f"--slurm-{flags}"), 1)
    assert message in output
    assert "Traceback" not in output


def test_a_job_that_times_out_checkpoints_and_is_requeued(slurm, tmp_path, gate):
    launcher = started(slurm.launch("--slurm-time", 2, "--num-seeds", 1, command=GATED), tmp_path)
    # Slurm looks at the time every 30 seconds. This brings the warning forward to its next look.
    slurm.call(f"scontrol update JobId={slurm.call('squeue --noheader --format=%i').strip()} TimeLimit=1")
    started(launcher, tmp_path, 2)
    gate.touch()
    finish(launcher)
    assert starts(tmp_path, "resumed") == [False, True]


def test_srun_alone_joins_the_multi_device_scripts_processes(slurm, tmp_path):
    flags = [*quick_flags(multi), "--num-devices", "2", "--no-cuda", "--run-dir", "run"]
    command = shlex.join([sys.executable, multi.__file__, *flags])
    address = "JAX_COORDINATOR_ADDRESS=127.0.0.1:9999"  # The test cluster's node has no name that resolves.
    output = slurm.call(f"env {address} JAX_NUM_CPU_DEVICES=1 srun --ntasks 2 {command}")
    assert output.count("run folder") == 1
    assert curves(tmp_path / "run")["charts/SPS"][:, 0].tolist() == [64, 128]


def test_a_preempted_script_resumes(slurm, tmp_path):
    command = shlex.join([sys.executable, ppo.__file__, *quick_flags(ppo), "--total-timesteps", "64000"])
    launcher = slurm.launch("--num-seeds", 1, command=f"{command} --checkpoint-interval 0.2", env_ids=["CartPole-v1"])
    wait_for(lambda: any(tmp_path.glob("runs/*/checkpoints/*.msgpack")), launcher)
    slurm.call("srun --partition urgent --cpus-per-task 4 true")
    finish(launcher)
    (folder,) = tmp_path.glob("runs/CartPole*")
    assert "Stopped at step" in (folder / "log.txt").read_text()
    assert result(folder)["steps"] == 64_000
    assert curves(folder)["charts/SPS"][:, 0].tolist() == list(range(32, 64_001, 32))


def test_the_tuner_cancels_the_job_of_a_poor_trial(cluster, slurm, tmp_path):
    flags = (
        "--env-ids A --search width=2,3,4,5,6,7 --workers 3 --num-seeds 1 --confirm-seeds 2 --slurm-time 5 --out out"
    )
    output = finish(tool("tuner", "--command", f"{HILL} --slow-width 7", *flags.split(), cwd=tmp_path, prefix=cluster))
    assert "trial 5 pruned" in output
    assert not slurm.call("squeue --noheader")


def test_a_credential_reaches_the_node_and_none_of_the_launchers_files(slurm, tmp_path):
    first, second = (f"env API_TOKEN={value} {STAND_IN}" for value in ("sesame", "open-sesame"))
    finish(slurm.launch("--num-seeds", 1, "--command", second, command=first))
    assert sorted(starts(tmp_path, "API_TOKEN")) == ["open-sesame", "sesame"]
    assert subprocess.getoutput("grep --recursive --files-with-matches sesame . | xargs basename -a | uniq") == "starts"
