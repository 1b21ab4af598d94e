"""A credential in the launcher's command reaches the command, and no file."""

import os
import pickle

import pytest
from launches import grouping_stand_in, launch, starts
from scripts import finish

from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.launch import slurm
from cleanrl_utils.launch.jobs import Group, plan


def test_the_command_gets_its_variable_and_no_log_does(tmp_path):
    command = f"env API_TOKEN=sesame {grouping_stand_in(tmp_path)} --fail-seed 3"
    assert "sesame" not in finish(launch(tmp_path, command=command), 1)
    assert [record["variables"]["API_TOKEN"] for record in starts(tmp_path)] == ["sesame"] * 3
    logs = [path.read_text() for path in tmp_path.glob("runs/*/log.txt")]
    assert [log.startswith("$ env API_TOKEN=REDACTED ") and "sesame" not in log for log in logs] == [True] * 3


def test_slurms_task_files_leave_it_to_the_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("submitit.SlurmExecutor.affinity", lambda _: 2)
    pickles = []

    def submit_array(_, tasks):
        pickles.extend(map(pickle.dumps, tasks))
        raise UserError("no cluster")

    monkeypatch.setattr("submitit.SlurmExecutor.submit_array", submit_array)
    commands = [["env", f"API_TOKEN={value}", "true"] for value in ("sesame", "open sesame")]
    jobs = [Group.of(plan([words], ["A"], range(2), tmp_path, [{}])) for words in commands]
    with pytest.raises(UserError, match="no cluster"):
        slurm.submit(jobs, tmp_path, 1, {})
    assert not any(b"sesame" in task for task in pickles)
    assert [slurm.restore_credentials(pickle.loads(task).job).words for task in pickles] == [job.words for job in jobs]
    del os.environ[slurm.HIDDEN]
    with pytest.raises(UserError, match="did not pass on"):
        slurm.restore_credentials(pickle.loads(pickles[0]).job)
