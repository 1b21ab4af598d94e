"""The plotter, on real event files with known contents."""

import csv
import json
import shutil

import imageio.v2 as imageio
import numpy as np
import pytest
from markdown_it import MarkdownIt
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from cleanrl_utils import events, plot, runs
from cleanrl_utils.cli import UserError

TAG = "charts/episodic_return"


def write_events(folder, values, tag=TAG, first_step=1, clock=1000.0, table=None):
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"events.out.tfevents.{clock}", "wb") as file:
        events = [Event(wall_time=clock, file_version="brain.Event:2")]
        if table:
            text = "|param|value|\n|-|-|\n" + "\n".join(f"|{name}|{value}|" for name, value in table.items())
            events += [Event(wall_time=clock, summary=text_pb("hyperparameters/text_summary", text))]
        for i, value in enumerate(values):
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            events += [Event(wall_time=clock + i + 1, step=first_step + i, summary=summary)]
        for event in events:
            RecordWriter(file).write(event.SerializeToString())


@pytest.fixture
def add(tmp_path):
    """Adds a run that scores 0 for 20 episodes, then `score` for 100."""

    def add(score, seed=1, env_id="A", name="ppo", script="text", finished=True, tag=TAG, **flags):
        folder = tmp_path / "runs" / str(len(list(tmp_path.glob("runs/*"))))
        write_events(folder, [0] * 20 + [score] * 100, tag)
        flags = {"env_id": env_id, "seed": seed, "gamma": 0.99} | flags
        config = {"format": 1, "flags": flags | {"exp_name": name, "run_dir": str(folder)}, "training_flags": [*flags]}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "script.py").write_text(script)
        if finished:
            (folder / "result.json").write_text("{}")
        return folder

    return add


@pytest.fixture
def compare(tmp_path):
    """Runs the plotter, and returns results.csv by (environment, experiment), and the text that results.md shows."""

    def compare(*flags):
        plot.main([str(tmp_path / "runs"), *map(str, flags), "--out", str(tmp_path / "out")])
        with open(tmp_path / "out/results.csv", newline="", encoding="utf-8") as file:
            rows = {(row["environment"], row["experiment"]): row for row in csv.DictReader(file)}
        blocks = (
            MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse((tmp_path / "out/results.md").read_text())
        )
        tokens = [token for block in blocks for token in block.children or []]
        assert {token.type for token in tokens} <= {"text", "code_inline"}
        return rows, "\n".join(token.content for token in tokens)

    return compare


def numbers(row, names):
    return [float(row[name]) for name in names.split()]


def test_scores_intervals_and_the_verdict(add, compare, tmp_path):
    for seed, score in enumerate([0, 0, 0, 100, 100]):
        add(score, seed), add(10, seed, "B"), add(200, seed, name="idea")
        best = add(20 + seed / 1e4, seed, "B", "idea")
    rows, text = compare("--baseline", "ppo")
    assert numbers(rows["A", "ppo"], "seeds score low high std") == pytest.approx([5, 40, 0, 80, 3000**0.5])
    assert numbers(rows["A", "idea"], "difference difference_low difference_high improvement") == [160, 120, 200, 1]
    # Normalised, ppo has three scores of 0 and seven of 0.5, and idea has ten of 1.
    assert numbers(rows["all", "ppo"], "score") == pytest.approx([0.45], abs=1e-4)
    assert numbers(rows["all", "idea"], "difference improvement") == pytest.approx([0.55, 1], abs=1e-4)
    assert "idea scores higher than ppo" in text
    assert text.endswith(str(best))
    assert "ppo scores lower than idea" in compare("--baseline", "idea")[1]
    for stem in ("A-steps", "A-time", "B-steps", "B-time", "profiles"):
        picture = imageio.imread(tmp_path / f"out/{stem}.png")
        assert picture.shape[:2] == (300, 500)
        assert all((picture[..., :3] == colour).all(-1).any() for colour in ([0, 0x72, 0xB2], [0xD5, 0x5E, 0]))
        assert (tmp_path / f"out/{stem}.pdf").read_bytes().startswith(b"%PDF")


def test_noise_is_not_called_a_difference(add, compare):
    for seed in range(4):
        add(seed, seed), add(seed + 0.1, seed, name="idea")
    assert "does not clearly differ" in compare()[1]


def test_a_stray_experiment_leaves_the_verdict_alone(add, compare):
    for seed in range(2):
        for env_id, score in [("A", 12), ("B", 1), ("C", 1)]:
            add(10, seed, env_id), add(score, seed, env_id, "my_ppo")
    add(5, name="a stray"), add(5, env_id="D", name="another")
    assert "On A, B, C: my_ppo scores lower than ppo" in compare("--baseline", "ppo")[1]
    assert "The baseline is my_ppo" in compare()[1]


def test_the_baseline_is_not_taken_from_a_longer_name(add, compare):
    add(1, finished=False), add(1, name="my_ppo")
    with pytest.raises(UserError, match="does not single out"):
        compare("--baseline", "ppo")


def test_one_seed_says_that_there_is_no_interval(add, compare):
    add(1), add(2, name="idea")
    rows, text = compare()
    assert {row["low"] + row["std"] + row["difference_low"] for row in rows.values()} == {""}
    assert "with one seed there is no interval" in text


def test_other_settings_or_other_code_make_another_experiment(add, compare, tmp_path):
    add(1), add(2, 2, gamma=0.9), add(3, 3, script="edited"), add(1, 4, script="text  # a comment\r\n")
    (tmp_path / "mine.py").write_text("edited")
    rows, _ = compare("--baseline", tmp_path / "mine.py")
    found = {row["score"]: row for (env_id, _), row in rows.items() if env_id == "A"}
    assert {score: row["difference"] for score, row in found.items()} == {"1.0": "-2.0", "2.0": "-1.0", "3.0": ""}
    assert found["2.0"]["experiment"].startswith("ppo (gamma=0.9, script=")
    assert found["1.0"]["seeds"] == "2"
    with pytest.raises(UserError, match=r"does not single out(.|\n)*gamma=0\.9,"):
        compare("--baseline", "ppo")


def test_every_run_that_is_left_out_is_named(add, compare, tmp_path, capsys):
    add(1)
    reasons = {
        add(9, 2, finished=False): "unfinished, at step 120",
        (cut := add(9, 3)): "events.out.tfevents.1000.0 is half-written",
        add(9, 1): "it repeats the seed",
        add(9, 4, tag="other"): f"it has no {TAG} by step 120. Its tags are: other",
        add(np.nan, 5): f"{TAG} is not finite at step 21",
        (damaged := add(9, 6)): f"{damaged}/config.json is missing or damaged",
        (stillborn := tmp_path / "runs/A__ppo__7__abc"): "it has no event file",
    }
    (file,) = cut.glob("events*")
    file.write_bytes(file.read_bytes()[:-5])
    (damaged / "config.json").write_text("{")
    stillborn.mkdir(), (stillborn / "log.txt").touch()
    rows, text = compare(tmp_path / "runs/0")
    assert numbers(rows["A", "ppo"], "seeds score") == [1, 1]
    printed = capsys.readouterr().out
    for folder, reason in reasons.items():
        assert f"Left out {folder}: {reason}" in text
        assert f"Left out {folder}: {reason}" in printed
    assert text.count("Left out") == len(reasons)
    assert numbers(compare("--unfinished")[0]["A", "ppo"], "seeds score") == [2, 5]


def test_cleanrls_folders(compare, tmp_path):
    for seed, rate, steps in [(1, 0.1, 120), (2, 0.1, 119), (3, 0.1, 60), (1, 0.2, 120)]:
        table = {"exp_name": "ppo", "seed": seed, "env_id": "ALE/Pong-v5", "total_timesteps": 120, "track": seed == 1}
        write_events(
            tmp_path / f"runs/ALE/Pong-v5__ppo__{seed}__{rate * 10:.0f}", [seed] * steps, table=table | {"lr": rate}
        )
    for seed, steps in [(1, 120), (2, 50)]:
        write_events(tmp_path / f"runs/B__dqn__{seed}__1700000000", [7] * steps)
    rows, text = compare()
    expected = {("ALE/Pong-v5", "ppo (lr=0.1)"): "1.5", ("ALE/Pong-v5", "ppo (lr=0.2)"): "1.0", ("B", "dqn"): "7.0"}
    expected |= {("all", "ppo (lr=0.1)"): "0.5", ("all", "ppo (lr=0.2)"): "0.0"}
    assert {key: row["score"] for key, row in rows.items()} == expected
    assert text.count("unfinished") == 2
    assert "dqn has no environment in common with ppo (lr=0.1)" in text
    assert not (tmp_path / "out/profiles.png").exists()


def test_human_normalised_scores(add, compare):
    add(14.6, env_id="Pong-v5"), add(30.5, env_id="BreakoutNoFrameskip-v4"), add(7127.7, env_id="ALE/Alien-v5")
    assert numbers(compare("--normalise", "human")[0]["all", "ppo"], "score") == pytest.approx([1])
    add(1, env_id="CartPole-v1")
    with pytest.raises(UserError, match="CartPole-v1 is none of them"):
        compare("--normalise", "human")


def test_any_tag_and_any_window(add, compare):
    add(6, tag="losses/entropy")
    assert compare("--tag", "losses/entropy")[0]["A", "ppo"]["score"] == "6.0"
    rows, text = compare("--tag", "losses/entropy", "--last", 200, "--normalise", "none")
    assert (rows["A", "ppo"]["score"], rows["all", "ppo"]["score"]) == ("5.0", "5.0")
    assert "just 120 values" in text


def test_names_stay_text(add, compare, tmp_path):
    names = ["=1+1", "_a|b_ *c* `d` ~~e~~", r"$\nonsense{$", "<b>[x](y)</b> &amp;", '"a", b']
    for name in names:
        add(1, name=name, env_id="../a b"), add(1, name=name, env_id="../a/b")
    rows, text = compare()
    assert {name for _, name in rows} == {"'=1+1", *names[1:]}
    assert set(names) <= set(text.splitlines())
    assert len(list(tmp_path.glob("out/*-steps.png"))) == 2


def test_time_leaves_out_the_pause_before_a_resume(add):
    folder = add(1)
    write_events(folder, [1, 1], first_step=121, clock=9000.0)
    assert runs.read(folder, TAG).log.seconds[-4:].tolist() == [119, 120, 121, 122]


def test_scalars_written_as_tensors_are_read(tmp_path):
    with open(tmp_path / "events.out.tfevents.1", "wb") as file:
        RecordWriter(file).write(Event(step=3, summary=scalar_pb(TAG, 2.5)).SerializeToString())
    assert runs.read_log(tmp_path, TAG).values.tolist() == [2.5]


def test_every_tag_is_read_over_all_starts(tmp_path):
    write_events(tmp_path, [5, 6]), write_events(tmp_path, [7], first_step=3, clock=2000.0)
    write_events(tmp_path, [8], tag="other", clock=3000.0)
    found = {tag: np.array(scalars).tolist() for tag, scalars in events.read_scalars(tmp_path).items()}
    assert found == {TAG: [[1, 2, 3], [1001, 1002, 2001], [5, 6, 7]], "other": [[1], [3001], [8]]}


def test_reading_stops_at_a_flipped_bit(tmp_path):
    write_events(tmp_path, [5, 6, 7])
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes().replace(np.float32(6).tobytes(), np.float32(4).tobytes()))
    assert events.read_scalars(tmp_path)[TAG].values.tolist() == [5]


def test_both_formats_plot_together(add, compare):
    add(1)
    newer = add(3, 2)
    config = json.loads((newer / "config.json").read_text())
    config["flags"]["num_seeds"] = 10
    (newer / "config.json").write_text(json.dumps(config | {"format": 2}))
    assert numbers(compare()[0]["A", "ppo"], "seeds score") == [2, 2]


def test_nothing_to_plot_is_an_error_and_writes_nothing(add, compare, tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        compare()
    shutil.rmtree(add(1))
    with pytest.raises(UserError, match="found no run"):
        compare()
    assert not (tmp_path / "out").exists()
