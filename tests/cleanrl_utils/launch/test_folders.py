"""The names of a launch's run folders."""

from pathlib import Path

import pytest

from cleanrl_utils.launch import jobs


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("python idea.py", "idea.py"),
        ("python3 idea", "idea"),
        ("python -m idea", "idea.py"),
        ("python -m idea", "idea/__main__.py"),
        ("env PYTHONPATH=src python -m mine.idea", "src/mine/idea.py"),
        ("env A=1 ./idea", "idea"),
        ("idea --fast", "bin/idea"),
    ],
)
def test_a_scripts_text_is_found_however_it_is_started(tmp_path, monkeypatch, command, file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).touch(0o755)
    names = []
    for text in ("one", "two"):
        Path(file).write_text(text if "python" in command else f"#!/bin/sh\n{text}")
        names.append(jobs.plan([command.split()], ["A"], range(1), Path("runs"), [{}])[0].folder.name)
    assert names[0] != names[1]
    assert names[0].startswith("A__idea__0__")


def test_folder_names_stay_as_released():
    (job,) = jobs.plan([["train", "--fast"]], ["ALE/Pong-v5"], range(3, 4), Path("runs"), [{}])
    assert str(job.folder) == "runs/ALE_Pong-v5__train__3__e734418263"


def test_a_swept_scripts_folder_is_named_as_release_0_2_0_named_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("idea.py").write_text("x = 1  # a comment\n")
    (job,) = jobs.plan(
        [["python", "idea.py", "--fast"]], ["ALE/Pong-v5"], range(1, 2), Path("runs"), [{"rate": "1e-3"}]
    )
    assert job.folder.name == "ALE_Pong-v5__idea__rate=1e-3__1__51986e7e31"


def folder_of(command):
    (job,) = jobs.plan([command.split()], ["A"], range(1, 2), Path("runs"), [{}])
    return job.folder


@pytest.mark.parametrize(("file", "first_line"), [("idea.sh", ""), ("idea", "#!/bin/sh")])
def test_a_shell_script_is_known_by_its_text_even_if_it_parses_as_python(tmp_path, monkeypatch, file, first_line):
    monkeypatch.chdir(tmp_path)
    Path(file).write_text(f"{first_line}\n'./train_one'")
    before = folder_of(f"sh {file}")
    Path(file).write_text(f"{first_line}\n'./train_two'")
    assert folder_of(f"sh {file}") != before


@pytest.mark.parametrize(
    ("text", "finished", "found"),
    [
        ("x = 1 # teh\n", False, True),
        ("x = 1 # the\n", True, True),
        ("x = 1 # the\n", False, False),
        ("x = 2", True, False),
    ],
)
def test_folders_that_the_first_release_named_are_found(tmp_path, monkeypatch, text, finished, found):
    monkeypatch.chdir(tmp_path)
    released = Path("runs/A__idea__1__09eb80e34b")
    released.mkdir(parents=True)
    (released / "script.py").write_text("x = 1 # teh\n")
    if finished:
        (released / "result.json").write_text("{}")
    Path("idea.py").write_text(text)
    assert (folder_of("python idea.py") == released) == found
