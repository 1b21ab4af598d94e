"""Reading a run's event files, and those of a user's writer beside them."""

import numpy as np
from logs import TAG, write_events
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from cleanrl_utils.analysis.logs import read_log
from cleanrl_utils.harness.storage import events

USERS = ".host.4242.0"  # how TensorBoard's writers end a file's name


def test_time_leaves_out_the_pause_before_a_resume(add):
    folder = add(1)
    write_events(folder, [1, 1], first_step=121, clock=9000.0)
    assert read_log(folder, TAG).seconds[-4:].tolist() == [119, 120, 121, 122]


def test_scalars_written_as_tensors_are_read(tmp_path):
    with open(tmp_path / "events.out.tfevents.1", "wb") as file:
        RecordWriter(file).write(Event(step=3, summary=scalar_pb(TAG, 2.5)).SerializeToString())
    assert read_log(tmp_path, TAG).values.tolist() == [2.5]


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


def test_a_users_tag_is_plotted_even_if_their_file_is_half_written(add, compare):
    folder = add(1)
    write_events(folder, [3, 4, 5], tag="mine", clock=1001.0, suffix=USERS)
    (file,) = folder.glob(f"*{USERS}")
    file.write_bytes(file.read_bytes()[:-5])
    assert compare("--tag", "mine")[0]["A", "ppo"]["score"] == "4.0"


def test_a_users_histograms_images_and_text_are_passed_over(add, compare):
    folder = add(1)
    summaries = [
        {"value": [{"tag": "weights", "histo": {"num": 3, "bucket_limit": [0, 1], "bucket": [1, 2]}}]},
        {"value": [{"tag": "frame", "image": {"height": 1, "width": 1, "encoded_image_string": b"\x89PNG"}}]},
        histogram_pb(TAG, np.arange(9.0)),
        text_pb("hyperparameters", "mine"),
    ]
    with open(folder / f"events.out.tfevents.1001{USERS}", "wb") as file:
        for summary in summaries:
            RecordWriter(file).write(Event(wall_time=1001, step=500, summary=summary).SerializeToString())
    rows, text = compare()
    assert rows["A", "ppo"]["score"] == "1.0"
    assert "Notes" not in text


def test_the_subfolder_of_a_users_writer_is_no_run(add, compare):
    write_events(add(1) / "mine/losses_actor", [3], suffix=USERS)
    assert "Left out" not in compare()[1]


def test_a_users_later_file_does_not_hide_that_ours_is_half_written(add):
    folder = add(1)
    (file,) = folder.glob("events*")
    file.write_bytes(file.read_bytes()[:-5])
    write_events(folder, [3], tag="mine", clock=1001.0, suffix=USERS)
    assert f"{file.name} is half-written" in read_log(folder, TAG).damage


def test_a_users_file_changes_neither_the_clock_nor_the_gaps_nor_the_last_step(add):
    folder = add(1)
    write_events(folder, [1, 1], first_step=121, clock=9000.0)
    write_events(folder, [3] * 50, tag="mine", first_step=5000, clock=1001.0, suffix=USERS)
    log = read_log(folder, TAG)
    assert (log.seconds[-1], log.gaps, log.last_step) == (122, (), 122)


def test_a_users_points_are_merged_by_step_and_timed_by_our_clock(add):
    folder = add(1)
    write_events(folder, [1, 1, 1], first_step=123, clock=9000.0)
    write_events(folder, [7, 8], first_step=121, clock=8999.5, suffix=USERS)
    log = read_log(folder, TAG)
    assert log.values[-6:].tolist() == [1, 7, 8, 1, 1, 1]
    assert log.seconds[120:122].tolist() == [120.5, 121.5]


def test_every_file_of_one_of_cleanrls_folders_is_its_own(tmp_path):
    write_events(tmp_path, [5, 6], suffix=USERS)
    assert read_log(tmp_path, TAG).last_step == 2
