"""Each request gets its own first answer, and every other frame goes on to nats-py."""

from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.jetstream.answers import Answers
from tests.consumer.test_framing import contents, others, wire

replies = st.sampled_from([[], [b""], [b"_INBOX.7"]])
answers = st.tuples(st.integers(0, 7), replies, st.sampled_from([b"", b"NATS/1.0 503\r\n\r\n"]), contents)


@given(st.lists(answers | others().map(lambda other: other[0]), max_size=12))
def test_answers_are_told_from_other_frames_and_from_late_ones(frames):
    collector = Answers()
    collector.forget(collector.expect(3))
    expected, first, raw = collector.expect(3), {}, []
    for frame in frames:
        if isinstance(frame, tuple):
            number, reply, headers, body = frame
            if number in expected.numbers:
                first.setdefault(number, body)
            raw.append(wire([b"_INBOX.x.%d" % number, b"a0", *reply], headers, body))
        else:
            raw.append(frame)
    assert collector.take(raw) == [frame for frame in frames if isinstance(frame, bytes)]
    assert expected.bodies == first
    assert expected.complete.is_set() == (len(first) == 3)
