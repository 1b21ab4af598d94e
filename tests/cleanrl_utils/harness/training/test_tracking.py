"""What `--track` sends, as the files of an offline run hold it."""

import itertools
import os
import subprocess
from unittest import mock

import numpy as np
from scripts import curves, edited_copy, finish, quick, quick_flags, start

from cleanrl import ppo
from cleanrl_utils.harness.training import tracking


def test_tracking_sends_no_credential_or_local_path(tmp_path):
    script = edited_copy(ppo, tmp_path, {"    num_envs: int": '    sim_token: str = "sesame"\n    num_envs: int'})
    git = "git init -q && git remote add origin https://sesame@git.invalid/idea && git add idea.py"
    subprocess.run(f"{git} && git -c user.name=a -c user.email=a@git.invalid commit -qm a", shell=True, cwd=tmp_path)
    flags = ["--track", "--sim-token", "open-sesame", "--run-dir", tmp_path / "run"]
    flags += "--eval-episodes 1 --eval-max-steps 4 --capture-video".split()  # so that it prints the video's path
    output = finish(start(script.__file__, *quick_flags(ppo), *flags, cwd=tmp_path, WANDB_SAVE_CODE="true"))
    assert "flags.sim_token; script.py, line" in output
    (tracked,) = tmp_path.glob("wandb/offline-run-*")
    sent = {path.name: path.read_bytes() for path in [*tracked.glob("*.wandb"), *tracked.glob("files/**/*.*")]}
    assert b'sim_token: str = "REDACTED"' in sent["script.py"]
    private = [b"sesame", os.fsencode(tmp_path)]
    assert not [(file, word) for file, content in sent.items() for word in private if word in content]


def test_curves_are_sent_twice_a_second_with_episodes_as_means(tmp_path, monkeypatch):
    run = mock.Mock()
    monkeypatch.setattr("wandb.init", lambda **_: run)
    clock = itertools.count(1, 0.1)  # Each look at it takes a tenth of a second.
    monkeypatch.setattr(tracking, "time", mock.Mock(monotonic=lambda: next(clock)))
    flags = {"num_envs": 16, "total_timesteps": 256 * 20, "eval_episodes": 1, "eval_frequency": 2560}
    ppo.train(quick(ppo, tmp_path, track=True, **flags))
    rows = [call.args[0] for call in run.log.call_args_list]
    logged = curves(tmp_path)

    def sent(tag):
        return np.array([[row["global_step"], row[tag]] for row in rows if tag in row])

    assert 3 < len(sent("losses/loss")) < 8
    assert set(map(tuple, sent("losses/loss"))) < set(map(tuple, logged["losses/loss"]))
    np.testing.assert_allclose(sent("eval/episodic_return"), logged["eval/episodic_return"])
    steps, returns = logged["charts/episodic_return"].T
    ends, means = sent("charts/episodic_return").T
    assert (len(steps) > 10 * len(ends), ends[-1]) == (True, steps[-1])
    groups = np.searchsorted(ends, steps)
    np.testing.assert_allclose(means, [returns[groups == i].mean() for i in range(len(ends))])
