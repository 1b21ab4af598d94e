"""The names of a launch's run folders."""

from pathlib import Path

import pytest

from cleanrl_utils.launch import jobs

FILES = {
    "idea.py": "import nets  # a comment\n",
    "nets.py": "x = 1",
    "task.py": "y = 2",
    "idea.sh": "./train\r\n",
    "flags.yaml": "rate: 1e-3\nseed: 7\nenv_wrappers: [task:wrap]",
}


def folder_name(command, env_id="A", **point):
    (run,) = jobs.plan([command.split()], [env_id], range(1, 2), Path("runs"), [point])
    return run.folder.name


@pytest.mark.parametrize(
    ("command", "file", "first_line"),
    [
        ("python idea.py", "idea.py", "x = 1 + \\"),
        ("python3 idea", "idea", "x = 1 + \\"),
        ("python -m idea", "idea.py", "x = 1 + \\"),
        ("python -m idea", "idea/__main__.py", "x = 1 + \\"),
        ("env PYTHONPATH=src python -m mine.idea", "src/mine/idea.py", "x = 1 + \\"),
        # Read as Python, these would hold nothing but a docstring.
        ("env A=1 ./idea", "idea", "#!/bin/sh"),
        ("idea --fast", "bin/idea", "#!/bin/sh"),
        ("sh idea.sh", "idea.sh", ""),
    ],
)
def test_a_scripts_text_is_found_however_it_is_started(tmp_path, monkeypatch, command, file, first_line):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    script = Path(file)
    script.parent.mkdir(parents=True, exist_ok=True)
    script.touch(0o755)
    script.write_text(f"{first_line}\n'./one'")
    before = folder_name(command)
    assert before.startswith("A__idea__1__")
    script.write_text(f"{first_line}\n'./two'")
    assert folder_name(command) != before


@pytest.mark.parametrize(
    ("command", "env_id", "point", "name"),
    [
        ("train --fast", "ALE/Pong-v5", {}, "ALE_Pong-v5__train__1__e734418263"),
        (
            "python idea.py",
            "task:Paid-v0",
            {"rate": "1e-3", "size": "2"},
            "task_Paid-v0__idea__rate=1e-3,size=2__1__b3850ab389",
        ),
        ("python -m idea --config flags.yaml --fast", "A", {}, "A__idea__1__e8a884e739"),
        ("sh idea.sh", "A", {}, "A__idea__1__87d4ab5390"),
    ],
)
def test_folders_are_named_as_release_0_3_0_named_them(command, env_id, point, name):
    for file, text in FILES.items():
        Path(file).write_bytes(text.encode())
    assert folder_name(command, env_id, **point) == name


def test_an_outdated_folder_is_followed_by_a_numbered_one_which_outlasts_it(monkeypatch):
    first = folder_name("train")
    Path("runs", first).mkdir(parents=True)
    monkeypatch.setattr(jobs, "is_outdated", lambda folder: folder.name == first and folder.exists())
    assert folder_name("train") == f"{first}1"
    Path("runs", first).rename(f"runs/{first}1")
    assert folder_name("train") == f"{first}1"
