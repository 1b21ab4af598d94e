"""The tools' command lines."""

import dataclasses
import re
import shlex

import pytest
from scripts import ROOT, finish, start
from tyro.conf import Positional

from cleanrl_utils import benchmark, cli, plot, tuner
from cleanrl_utils.harness.system.errors import UserError

REQUIRED = {
    benchmark: "--env-ids A --command true",
    plot: ". --out out",
    tuner: "--env-ids A --command true --search x=1,2 --out out",
}


@pytest.mark.parametrize(
    ("tool", "flags", "name", "expected"),
    [
        (benchmark, "--env_ids B C --workers 1 --env-ids=D", "env_ids", ("A", "B", "C", "D")),
        (benchmark, "'--command=a --b_c' --command d", "command", ("true", "a --b_c", "d")),
        (benchmark, "--sweep a=-1,2 --sweep b=3", "sweep", ("a=-1,2", "b=3")),
        (benchmark, "--num-seeds 1e3", "num_seeds", 1000),
        (benchmark, "--slurm_time=1e2", "slurm_options", {"time": 100}),
        (benchmark, "--auto-tag False", "auto_tag", False),
        (benchmark, "--auto_tag=false", "auto_tag", False),
        (tuner, "--search y=log:1:2", "search", ("x=1,2", "y=log:1:2")),
        (tuner, "--prune False", "prune", False),
        (plot, "--label a '- no clip' --label b c", "label", (("a", "- no clip"), ("b", "c"))),
        (plot, "--title A -1 --title B 'b c'", "title", (("A", "-1"), ("B", "b c"))),
        (plot, "--formats --dpi 50", "formats", ()),
        (plot, "--normalize none", "normalise", "none"),
        (plot, "--y-label None", "y_label", "None"),
        (plot, "--x-label=-t", "x_label", "-t"),
    ],
)
def test_spellings(tool, flags, name, expected):
    assert getattr(cli.parse(tool.Args, shlex.split(f"{REQUIRED[tool]} {flags}")), name) == expected


@pytest.mark.parametrize(
    ("tool", "flags"),
    [
        (benchmark, "--num-seeds 0"),
        (benchmark, "--workers -1"),
        (benchmark, "--seeds-per-process 0"),
        (benchmark, "--slurm-time 1"),
        (tuner, "--workers 0"),
        (tuner, "--confirm-seeds 1"),
        (tuner, "--start-seed -1"),
        (tuner, "--last 0"),
        (plot, "--last 0"),
        (plot, "--smooth nan"),
        (plot, "--grid-size 3 99"),
    ],
)
def test_a_value_out_of_range_is_refused_by_its_flag(tool, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=f"^{flags.split()[0]} must be (from|at least) "):
        tool.main(f"{REQUIRED[tool]} {flags}".split())


@pytest.mark.parametrize(
    ("tool", "line", "message"),
    [
        (benchmark, "--env-ids --command true", "--env-ids takes at least one"),
        (benchmark, "--env-ids A --command", "--command takes at least one"),
        (tuner, "--env-ids A --command true --out out --search", "--search takes at least one"),
        (plot, "--out out", "at least one folder"),
        (plot, "nowhere --out out", "nowhere is not a folder"),
    ],
)
def test_nothing_to_work_on_is_refused(tool, line, message):
    with pytest.raises(UserError, match=message):
        tool.main(line.split())


@pytest.mark.parametrize("tool", REQUIRED)
def test_the_help_names_the_command(tool, capsys):
    with pytest.raises(SystemExit):
        tool.main(["--help"])
    assert f"usage: python -m {tool.__name__} " in capsys.readouterr().out


@dataclasses.dataclass
class ReplayArgs:
    run_dir: Positional[str]
    episodes: int = 10


def test_unknown_words_are_passed_on_in_their_order():
    line = """run --eval_seed 3 --episodes 1e2 --log-info a b '--env_kwargs={"a_b": 1}' --eval-greedy"""
    others = ["--eval-seed", "3", "--log-info", "a", "b", '--env-kwargs={"a_b": 1}', "--eval-greedy"]
    assert cli.parse_known(ReplayArgs, shlex.split(line)) == (ReplayArgs("run", 100), others)


@pytest.mark.parametrize("tool", REQUIRED)
def test_the_manuals_commands_parse(tool):
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]).replace("\\\n", "")
    lines = re.findall(rf"^python -m {tool.__name__} (.*)", text, re.MULTILINE)
    assert [cli.parse(tool.Args, shlex.split(line, comments=True)) for line in lines]


def test_the_tools_start_without_jax(tmp_path):
    program = "import sys; from cleanrl_utils import benchmark, plot, tuner; sys.exit('jax' in sys.modules)"
    finish(start("-c", program, cwd=tmp_path))
