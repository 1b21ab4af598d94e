"""Reading a run's event files, and those of a user's writer beside them."""

import numpy as np
import pytest
from logs import TAG, cut_events, write_events
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary import Writer

from cleanrl_utils.analysis.runs import find_folders, read_log

USERS = ".host.4242.1"  # how TensorBoard's writers end a file's name


@pytest.fixture
def resumed(add):
    """After 120 steps and seconds, and a long pause, it went on for three more."""
    folder = add(1)
    write_events(folder, [5, 6, 7], first_step=123, clock=9000.0)
    return folder


def test_all_starts_are_read_without_the_pause_between_them(resumed):
    log = read_log(resumed, TAG)
    assert np.c_[log.steps, log.seconds, log.values][-4:-1].tolist() == [[120, 120, 1], [123, 121, 5], [124, 122, 6]]


def test_reading_stops_at_a_flipped_bit(resumed):
    file = resumed / "events.out.tfevents.9000.0"
    file.write_bytes(file.read_bytes().replace(np.float32(6).tobytes(), np.float32(4).tobytes()))
    assert read_log(resumed, TAG).values[-2:].tolist() == [1, 5]


def test_of_a_users_summaries_only_the_scalars_are_read(resumed):
    summaries = [
        {"value": [{"tag": "weights", "histo": {"num": 3}}, {"tag": "frame", "image": {"height": 1}}]},
        histogram_pb(TAG, np.arange(9.0)),
        text_pb("hyperparameters", "mine"),
    ]
    write_events(resumed, [], suffix=USERS, summaries=summaries)
    writer = Writer(str(resumed))
    writer.add_scalar("tensor", 2.5, step=3)
    writer.close()
    log = read_log(resumed, "tensor")
    assert (log.values.tolist(), log.tags, log.hyperparameters.strip()) == ([2.5], {TAG, "tensor"}, "")


def test_a_users_tag_is_plotted_even_if_their_file_is_half_written(resumed, compare, results):
    write_events(resumed, [3, 4, 5], tag="mine", suffix=USERS)
    cut_events(resumed, suffix=USERS)
    compare("--tag mine")
    assert results("score") == {"ppo": [4]}


def test_a_users_later_file_does_not_hide_that_ours_is_half_written(resumed):
    cut_events(resumed, suffix="9000.0")
    write_events(resumed, [3], clock=9001.0, suffix=USERS)
    assert read_log(resumed, TAG).is_damaged


def test_a_users_file_changes_neither_the_clock_nor_the_gaps_nor_the_last_step(resumed):
    write_events(resumed, [3] * 500, tag="mine", first_step=5000, suffix=USERS)
    log = read_log(resumed, TAG)
    assert (log.seconds[-1], log.gaps, log.last_step) == (123, [(120, 123)], 125)


def test_a_users_points_are_merged_by_step_and_timed_by_our_clock(resumed):
    write_events(resumed, [8, 9], first_step=121, clock=8999.5, suffix=USERS)
    log = read_log(resumed, TAG)
    assert log.values[-6:].tolist() == [1, 8, 9, 5, 6, 7]
    assert log.seconds[120:122].tolist() == [120.5, 121.5]


def test_an_earlier_start_is_no_other_run(resumed):
    write_events(resumed / "earlier-start-1", [3])
    assert find_folders([resumed]) == [resumed]
