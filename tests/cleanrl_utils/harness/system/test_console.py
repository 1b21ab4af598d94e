"""A reader that leaves, as `head` does, gets no traceback, and a line of progress is true."""

import os
import sys
import threading
from contextlib import redirect_stdout

import pytest
import toy

from cleanrl_utils import benchmark, cli
from cleanrl_utils.harness.command import main
from cleanrl_utils.harness.system import console

COMMANDS = {
    "a script's help": ("--help", lambda: main(toy.Args, print)),
    "a script's own print": ("", lambda: main(toy.Args, print)),
    "a tool's help": ("--help", lambda: cli.run(benchmark.main)),
    "a tool's list": ("--env-ids A --command train", lambda: cli.run(benchmark.main)),
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("buffer", [1, 10**6])
def test_output_that_no_one_reads_ends_in_silence(monkeypatch, command, buffer):
    flags, run = COMMANDS[command]
    reader, writer = os.pipe()
    os.close(reader)
    monkeypatch.setattr(sys, "argv", ["python", *flags.split()])
    monkeypatch.setattr(console, "READER_GONE", threading.Event())
    monkeypatch.setattr(toy.Args, "script", toy.Args.script)
    with open(writer, "w", buffer) as output, redirect_stdout(output), pytest.raises(SystemExit) as ending:
        sys.exit(run() or 0)
    assert ending.value.code == (141 if buffer == 1 else 0)


def test_another_broken_pipe_is_not_hushed(capfd):
    with pytest.raises(BrokenPipeError), console.while_read():
        raise BrokenPipeError


def test_after_a_resume_the_time_left_goes_by_the_speed_since_then(capsys):
    progress = console.Progress(step=9000, total=10_000)
    progress.began -= 10.25
    progress.is_due(9500)
    progress.show("return 3.0")
    assert " 9500/10000 [00:10<00:10, " in capsys.readouterr().out
