"""The benchmark's commands, and the way from run folders to the docs."""

import dataclasses
import importlib
import json
import shlex
import subprocess
from pathlib import Path

import envpool
import numpy as np
import pytest
from scripts import ROOT, SCRIPTS, curves, name, parse, quick

from benchmark import flag_tables, publish, record, scores
from benchmark.tasks import TASKS
from cleanrl import ppo
from cleanrl_utils import benchmark
from cleanrl_utils.harness.atari import EnvPoolGames
from cleanrl_utils.harness.errors import UserError


def test_every_command_parses_and_names_real_environments(tmp_path):
    for folder in ("cleanrl", "benchmark"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    show = 'python() { printf "%s\\t" "$@"; echo; }; . "$0"'
    tried, ids = set(), set(envpool.list_all_envs())
    for path in (ROOT / "benchmark/commands").glob("*.sh"):
        output = subprocess.check_output(["bash", "-c", show, path, "--workers", "7"], cwd=tmp_path, text=True)
        for line in (line for line in output.splitlines() if line.startswith("-m\tcleanrl_utils.benchmark\t")):
            launch = benchmark.parse_args(line.split("\t")[2:-1])
            assert launch.workers == 7
            for _, file, *flags in map(shlex.split, launch.command):
                assert (tmp_path / file).exists()
                script = importlib.import_module(f"cleanrl.{Path(file).stem.removesuffix('_no_bootstrap')}")
                args = parse(script, [*flags, "--seed", "1"])
                for env_id in launch.env_ids:
                    in_envpool = (
                        env_id.replace("NoFrameskip-v4", "-v5") if issubclass(script.Envs, EnvPoolGames) else env_id
                    )
                    if in_envpool not in ids and (script, env_id) not in tried:
                        script.Envs(dataclasses.replace(args, env_id=env_id), [1]).pool.close()
                    tried.add((script, env_id))
    assert {script for script, _ in tried} == set(SCRIPTS)
    assert sum(name(script) == "ppo_atari_envpool_xla_jax" for script, _ in tried) == 57


def test_the_speed_benchmarks_commands_parse():
    for file, *flags in (ours.command.split() for task in TASKS.values() for ours in task.ours.values()):
        assert (ROOT / "cleanrl" / file).exists()
        if "/" not in file:
            parse(importlib.import_module(f"cleanrl.{Path(file).stem}"), flags)


def test_a_run_is_recorded_once_and_variants_need_names(tmp_path):
    ppo.train(quick(ppo, tmp_path / "runs/a", total_timesteps=4096, eval_episodes=2))
    for _ in range(2):
        record.record([tmp_path / "runs"], tmp_path)
    (row,), returns = record.load("ppo", tmp_path), curves(tmp_path / "runs/a")["charts/episodic_return"][:, 1]
    evaluation = np.mean(json.loads((tmp_path / "runs/a/result.json").read_text())["eval_returns"])
    assert row[:3] == ("CartPole-v1", 4096, 1)
    assert [float(row.score), float(row.evaluation)] == pytest.approx([returns[-100:].mean(), evaluation], rel=1e-5)
    assert row.points()[1].mean() == pytest.approx(returns.mean(), rel=0.25)
    ppo.train(quick(ppo, tmp_path / "runs/b", total_timesteps=4096, gamma=0.5))
    with pytest.raises(UserError, match="two variants are named ppo"):
        record.record([tmp_path / "runs"], tmp_path)


def test_a_stopped_run_is_recorded_only_on_request(tmp_path):
    ppo.train(quick(ppo, tmp_path / "runs/a", total_timesteps=4096, eval_episodes=2))
    (tmp_path / "runs/a/result.json").unlink()
    record.record([tmp_path / "runs"], tmp_path)
    assert not record.load("ppo", tmp_path)
    record.record([tmp_path / "runs"], tmp_path, unfinished=True)
    assert [(row.steps, row.evaluation) for row in record.load("ppo", tmp_path)] == [(4096, "")]


@pytest.mark.parametrize(
    ("variant", "verdict"), [([0.96] * 10, "turn it off"), ([0.94] * 10, "helps"), ([0.5, 1.5] * 5, "inconclusive")]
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


def test_the_flag_tables_miss_no_flag(script):
    assert set(flag_tables.fields(name(script))) == {f"`--{flag.replace('_', '-')}`" for flag in vars(script.Args())}
    assert all(flag.meaning for flag in flag_tables.fields(name(script)).values())


def test_the_docs_tables_are_current():
    pages = {path.name: path.read_text() for path in (ROOT / "docs").glob("*.md")}
    assert not [name for name, page in pages.items() if publish.rebuilt(page) != page], "python -m benchmark.publish"
    assert publish.rebuilt("<!-- flags dqn -->\nstale\n<!-- end -->").count("--train-frequency") == 1
