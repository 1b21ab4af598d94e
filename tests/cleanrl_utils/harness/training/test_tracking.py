"""What `--track` sends, as the files of an offline run hold it."""

import os
import subprocess

from scripts import edited_copy, finish, quick_flags, start

from cleanrl import ppo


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
