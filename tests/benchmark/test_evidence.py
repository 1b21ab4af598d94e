"""The benchmark's commands, and the way from run folders to the docs."""

import dataclasses
import re
import shlex
import shutil
import subprocess
from collections import Counter
from functools import cache

import envpool
import gymnasium as gym
import numpy as np
import pytest
from logs import add_run
from pytest import approx
from scripts import ALL_SCRIPTS, OFFLINE, ROOT, each, name, named, parse, refused, train

from benchmark import flag_tables, publish, record, scores
from benchmark.tasks import TASKS
from cleanrl import ppo
from cleanrl_utils import benchmark, cli, plot
from cleanrl_utils.harness.atari import EnvPoolGames


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """The flags of each script in each environment that the benchmark's commands launch. All must parse."""
    folder = tmp_path_factory.mktemp("commands")
    for part in ("cleanrl", "benchmark"):
        (folder / part).symlink_to(ROOT / part)
    show = 'python() { printf "%s\\t" "$@"; echo; }; . "$0"'
    found = {}
    for path in (ROOT / "benchmark/commands").glob("*.sh"):
        output = subprocess.check_output(["bash", "-c", show, path, "--workers", "7"], cwd=folder, text=True)
        for words in (line.split("\t")[:-1] for line in output.splitlines()):
            if words[:2] == ["-m", "cleanrl_utils.plot"]:
                cli.parse(plot.Args, words[2:])
            elif words[:2] == ["-m", "cleanrl_utils.benchmark"]:
                launch = cli.parse(benchmark.Args, words[2:])
                assert launch.workers == 7
                for _, file, *flags in map(shlex.split, launch.command):
                    assert (folder / file).exists()
                    script = named(file.replace("_no_bootstrap", "").replace("mingru", "lstm"))
                    own = {(script, env_id): parse(script, [*flags, "--env-id", env_id]) for env_id in launch.env_ids}
                    found = own | found
    return found


def test_the_commands_parse_and_cover_every_script_and_atari_game(launched):
    assert {script for script, _ in launched} == set(ALL_SCRIPTS)
    assert sum(name(script) == "ppo_atari_envpool_xla_jax" for script, _ in launched) == 57


@pytest.mark.slow
def test_the_commands_name_real_environments(launched):
    ids = set(envpool.list_all_envs())
    set_up = "".join(path.read_text() for path in (ROOT / "benchmark").glob("*.sh"))
    recordings = re.findall(r"--dataset-id (\S+)", set_up)
    recordings += [x.replace("$task", task) for x in recordings for task in ("Hopper", "HalfCheetah")]
    for (script, env_id), args in launched.items():
        if script in OFFLINE:
            assert env_id.removeprefix("minari/") in recordings
            continue
        if env_id.startswith("benchmark.image_sides:"):  # A copy of the script plays it in the place of Atari.
            gym.make(env_id)
            continue
        in_envpool = env_id.replace("NoFrameskip-v4", "-v5") if issubclass(script.Envs, EnvPoolGames) else env_id
        if in_envpool not in ids:
            script.Envs(dataclasses.replace(args, env_id=env_id), [1]).pool.close()


def test_the_speed_benchmarks_commands_parse():
    for file, *flags in (ours.command.split() for task in TASKS.values() for ours in task.ours.values()):
        assert (ROOT / "cleanrl" / file).exists()
        if "/" not in file:
            parse(named(file), flags)


@pytest.fixture(scope="module")
def trained():
    return train(ppo, total_timesteps=4096, eval_episodes=2)


def test_a_run_is_recorded_once(trained, tmp_path):
    shutil.copytree(trained.folder, tmp_path / "runs/a")
    for _ in range(2):
        record.record([tmp_path / "runs"], tmp_path)
    (row,), returns = record.load("ppo", tmp_path), trained.values("charts/episodic_return")
    evaluation = np.mean(trained.result["eval_returns"])
    assert row[:3] == ("CartPole-v1", 4096, 1)
    assert [float(row.score), float(row.evaluation)] == approx([trained.result["final_return"], evaluation], rel=1e-5)
    assert row.points()[1].mean() == approx(returns.mean(), rel=0.25)


def test_variants_need_names(tmp_path):
    add_run(tmp_path, 1), add_run(tmp_path, 1, gamma=0.5)
    for result in tmp_path.glob("runs/*/result.json"):
        result.write_text('{"eval_returns": []}')
    with refused("two variants are named ppo"):
        record.record([tmp_path / "runs"], tmp_path)


def test_a_stopped_run_is_recorded_only_on_request(trained, tmp_path):
    shutil.copytree(trained.folder, tmp_path / "runs/a")
    (tmp_path / "runs/a/result.json").unlink()
    record.record([tmp_path / "runs"], tmp_path)
    assert not record.load("ppo", tmp_path)
    record.record([tmp_path / "runs"], tmp_path, unfinished=True)
    assert [(row.steps, row.evaluation) for row in record.load("ppo", tmp_path)] == [(4096, "")]


@pytest.mark.parametrize(
    "variant, verdict", [([0.96] * 10, "turn it off"), ([0.94] * 10, "helps"), ([0.5, 1.5] * 5, "inconclusive")]
)
def test_the_rule_for_value_clipping(monkeypatch, variant, verdict):
    random = float(scores.read_table("results/random.csv")[0]["mean"])
    levels = {"ppo": [1] * 10, "ppo_unclipped": variant}

    def load(experiment):
        returns = random + 30 * np.array(levels[experiment])
        return [record.Result("CartPole-v1", 9, seed, str(x), "", "") for seed, x in enumerate(returns)]

    monkeypatch.setattr(scores, "load", load)
    assert verdict in scores.ablation("ppo", "unclipped", "CartPole-v1")
    assert "has not been run" in scores.ablation("ppo", "unclipped", "CartPole-v1", "Acrobot-v1")


NO_FLAGS = {"tuned_from", "_task", "_from_config"}


@cache
def flag_blocks():
    """The text of each of the manual's flag tables, by the scripts that it is for. The shared flags' is for none."""
    blocks = [block for path in (ROOT / "docs").glob("*.md") for block in publish.BLOCK.finditer(path.read_text())]
    return {tuple(block[2].split()): block[0] for block in blocks if block[1] == "flags"}


def rows(block):
    """The defaults and the meaning in each row of a flag table, by flag."""
    return {flag: cells.split(" | ") for flag, cells in re.findall(r"^\| `(--\S+)` \| (.*) \|$", block, re.MULTILINE)}


@each(ALL_SCRIPTS)
def test_every_flag_of_a_script_is_in_the_manual_with_its_default(script):
    blocks = flag_blocks()
    (scripts,) = [scripts for scripts in blocks if name(script) in scripts]
    manual = {flag: (cells[0], cells[-1]) for flag, cells in rows(blocks[()]).items()}
    manual |= {flag: (cells[scripts.index(name(script))], cells[-1]) for flag, cells in rows(blocks[scripts]).items()}
    for base, names in re.findall(r"^These flags are as in \[`(\w+)\.py`\]\S+ (.*)", blocks[scripts], re.MULTILINE):
        (theirs,) = [others for others in blocks if base in others]
        linked = {flag: (cells[theirs.index(base)], cells[-1]) for flag, cells in rows(blocks[theirs]).items()}
        manual |= {flag: linked[flag] for flag in re.findall(r"`(--\S+)`", names)}
    (line,) = re.findall(rf"^- `{name(script)}\.py`: (.*)", blocks[scripts], re.MULTILINE)
    changed = dict(re.findall(r"`(--\S+)` (.+?)(?:, |$)", line))
    for field in (field for field in dataclasses.fields(script.Args) if field.name not in NO_FLAGS):
        flag = f"--{field.name.replace('_', '-')}"
        default, meaning = manual[flag]
        assert changed.get(flag, default) == flag_tables.shown(field.default), flag
        assert meaning, flag


def test_a_flag_that_all_scripts_share_has_one_row_in_the_manual():
    shared = set.intersection(*({field.name for field in dataclasses.fields(script.Args)} for script in ALL_SCRIPTS))
    counts = Counter(flag for block in flag_blocks().values() for flag in rows(block))
    assert {counts[f"--{field.replace('_', '-')}"] for field in shared - NO_FLAGS} == {1}


def test_the_docs_tables_are_current():
    pages = {path.name: path.read_text() for path in (ROOT / "docs").glob("*.md")}
    assert not [name for name, page in pages.items() if publish.rebuilt(page) != page], "python -m benchmark.publish"
    assert publish.rebuilt("<!-- flags dqn -->\nstale\n<!-- end -->").count("--train-frequency") == 1


def test_no_two_figures_are_drawn_into_one_file():
    pages = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    files = Counter(re.findall(r"!\[Learning curves on .*\]\((.*)\)", pages))
    assert max(files.values()) == 1, files.most_common(1)
