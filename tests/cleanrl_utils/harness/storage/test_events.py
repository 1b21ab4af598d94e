from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from cleanrl_utils.harness.storage.events import EventWriter


@given(st.lists(st.tuples(st.integers(0, 2**40), st.floats(width=32, allow_nan=False)), max_size=5))
def test_tensorboard_reads_what_the_event_file_was_given(tmp_path_factory, points):
    folder = tmp_path_factory.mktemp("events")
    events = EventWriter(folder)
    with events.file:
        events.write_scalars(("a", "é"), [step for step, _ in points], [[x, -x] for _, x in points])
    loaded = LegacyEventFileLoader(str(next(folder.iterdir()))).Load()
    found = [(event.step, value.tag, value.simple_value) for event in loaded for value in event.summary.value]
    assert found == [row for step, x in points for row in [(step, "a", x), (step, "é", -x)]]
