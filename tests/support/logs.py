"""Run folders with real event files of known contents."""

import json

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

TAG = "charts/episodic_return"


def write_events(folder, values, tag=TAG, first_step=1, clock=1000.0, table=None, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"events.out.tfevents.{clock}{suffix}", "wb") as file:
        events = [Event(wall_time=clock, file_version="brain.Event:2")]
        if table:
            text = "|param|value|\n|-|-|\n" + "\n".join(f"|{name}|{value}|" for name, value in table.items())
            events += [Event(wall_time=clock, summary=text_pb("hyperparameters/text_summary", text))]
        for i, value in enumerate(values):
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            events += [Event(wall_time=clock + i + 1, step=first_step + i, summary=summary)]
        for event in events:
            RecordWriter(file).write(event.SerializeToString())


def add_run(root, score, seed=1, env_id="A", name="ppo", script="text", finished=True, tag=TAG, stop=None, **flags):
    """A run in `root`/runs that scores 0 for 20 episodes, then `score` for 100, or until it stops early."""
    folder = root / "runs" / str(len(list(root.glob("runs/*"))))
    write_events(folder, ([0] * 20 + [score] * 100)[:stop], tag)
    flags = {"env_id": env_id, "seed": seed, "gamma": 0.99} | flags
    config = {"format": 1, "flags": flags | {"exp_name": name, "run_dir": str(folder)}, "training_flags": [*flags]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "script.py").write_text(script)
    if finished:
        (folder / "result.json").write_text(json.dumps({"steps": stop, "stopped_early": True} if stop else {}))
    return folder
