"""However the socket splits the bytes, the frames are the same."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.jetstream.framing import Framer, Status
from nats_sinks.records.envelope import Delivery

LOOKALIKES = [b"\r\n", b"PING\r\n", b"MSG a p0 $JS.ACK.S.C.1.1.1.1.0 0\r\n\r\n", b"NATS/1.0 404\r\n\r\n"]
contents = st.lists(st.binary(max_size=20) | st.sampled_from(LOOKALIKES), max_size=3).map(b"".join)
subjects = st.binary(min_size=1, max_size=12).map(lambda raw: raw.translate(None, b" \t\r\n") or b"a")
lanes = st.sampled_from([b"p0", b"p1"])


def wire(words, headers, body):
    sizes = b"%d %d" % (len(headers), len(headers + body)) if headers else b"%d" % len(body)
    return b"%b %b %b\r\n%b%b\r\n" % (b"HMSG" if headers else b"MSG", b" ".join(words), sizes, headers, body)


@st.composite
def deliveries(draw):
    subject, lane, body = draw(subjects), draw(lanes), draw(contents)
    headers = draw(st.just(b"") | contents.map(lambda rest: b"NATS/1.0" + rest))
    sequence, consumer_sequence, at = (draw(st.integers(1, 2**63 - 1)) for _ in range(3))
    before, after = draw(st.sampled_from([(b"", b""), (b"hub.HASH.", b""), (b"_.HASH.", b".more")]))
    reply = b"$JS.ACK.%bS.C.1.%d.%d.%d.0%b" % (before, sequence, consumer_sequence, at, after)
    delivery = Delivery(subject, headers, body, "S", sequence, at, "C", consumer_sequence, 7, reply)
    return wire([subject, lane, reply], headers, body), ([delivery], [lane], [], [])


@st.composite
def statuses(draw):
    code, text = draw(st.sampled_from([(100, "Idle Heartbeat"), (404, ""), (409, "Consumer Deleted")]))
    headers = f"NATS/1.0 {code} {text}".strip().encode() + b"\r\nNats-Pending-Messages: 3\r\n\r\n"
    # The server leaves two spaces where there is no reply subject.
    words = [b"_INBOX.x", draw(lanes), *draw(st.sampled_from([[], [b""]]))]
    return wire(words, headers, b""), ([], [], [Status(b"_INBOX.x", code, text)], [])


@st.composite
def others(draw):
    reply = draw(st.sampled_from([[], [b"_INBOX.y"], [b"$JS.ACK.S.C.1.1.1.1.0"]]))
    answer = wire([draw(subjects), b"12", *reply], draw(contents), draw(contents))
    frame = draw(st.sampled_from([answer, b"PING\r\n", b'INFO {"a":1} \r\n', b"-ERR 'Stale Connection'\r\n"]))
    return frame, ([], [], [], [frame])


frame_lists = st.lists(deliveries() | statuses() | others(), min_size=1, max_size=6)


def joined(results):
    return [[item for part in parts for item in part] for parts in zip(*results, strict=True)]


@given(frame_lists, st.data())
def test_any_split_gives_the_same_frames(frames, data):
    stream, framer = b"".join(raw for raw, _ in frames), Framer("S", "C")
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=8))), len(stream)]
    assert joined(framer.feed(stream[a:b], 7) for a, b in pairwise(cuts)) == joined(parts for _, parts in frames)


@given(frame_lists)
def test_a_frame_comes_out_with_its_last_byte(frames):
    framer = Framer("S", "C")
    for raw, expected in frames:
        assert not any(any(framer.feed(bytes([byte]), 7)) for byte in raw[:-1])
        assert framer.feed(raw[-1:], 7) == expected


@given(deliveries(), deliveries(), st.data())
def test_a_reset_forgets_half_a_frame(torn, whole, data):
    framer = Framer("S", "C")
    framer.feed(torn[0][: data.draw(st.integers(1, len(torn[0]) - 1))], 7)
    framer.reset()
    assert framer.feed(whole[0], 7) == whole[1]


@pytest.mark.parametrize("data", [b"x" * 2**21, b"MSG a p0 $JS.ACK.short 0\r\n\r\n"], ids=["endless", "reply"])
def test_bytes_that_no_server_sends_are_refused(data):
    with pytest.raises(ValueError):
        Framer("S", "C").feed(data, 7)
