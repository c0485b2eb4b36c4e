import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from nats_sinks.admission.admit import Admission
from nats_sinks.common.strictjson import decode_objects, deeper_than, encode
from nats_sinks.config.load import config_from
from nats_sinks.records.batch import Batch, stamped
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.payload import MAX_JSON_LEVELS
from nats_sinks.records.record import decode_entry

CONFIG = config_from({"nats": {"stream": "S", "consumer": "c"}, "sink": {"type": "file", "directory": "x"}})
ADMISSION = Admission(CONFIG)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3)
)
SPACE = st.text(" \t\r\n", max_size=3)
NAMES = st.sampled_from(
    [
        b"Nats-Msg-Id",
        b"NATS-SINKS-LABELS",
        b"nats-sinks-mission-metadata",
        b"Nats-Sinks-Security-Labels",
        b"ce-id",
        b"Nats-Time-Stamp",
        b"traceparent",
        b"ce-time",
        b"Nats-Sinks-Priority",
    ]
)
HEADER_VALUES = st.binary(max_size=20) | VALUES.map(
    lambda value: json.dumps({"profile": value, "track_id": value}).encode()
)
BLOCKS = st.binary() | st.lists(st.tuples(NAMES, HEADER_VALUES).map(b": ".join)).map(
    lambda lines: b"\r\n".join([b"NATS/1.0", *lines, b"", b""])
)
# One layout of names, so that the reader learns it, with values that it must not then misread.
USUAL_BLOCKS = st.tuples(*[st.text(" \t\r\n\u2003:a{}", max_size=4).map(str.encode) | st.just(b" {}")] * 3).map(
    lambda values: b"NATS/1.0\r\nNats-Msg-Id:%b\r\nOther:%b\r\nnats-sinks-mission-metadata:%b\r\n\r\n" % values
)
BODIES = st.tuples(SPACE, VALUES.map(json.dumps)).map(lambda parts: "".join(parts).encode())


def stored(body, headers=b"", subject=b"s"):
    """The record's line, after checking that it gives back the wire bytes."""
    delivery = Delivery(subject, headers, body, "S", 1, 2, "c", 3, 4)
    line = encode(ADMISSION.admit(delivery))
    assert b"\n" not in line and b"\r" not in line and b"\0" not in line
    assert decode_entry(line).delivery() == delivery
    return json.loads(line)


@given(st.binary() | st.text().map(str.encode), BLOCKS, st.binary(min_size=1, max_size=9))
@example(b'{"_nats_sinks":{"payload_encoding":"base64"},"payload":"AA=="}', b"", b"s")
@example(b"\0" * 500, b"NATS/1.0\r\nNats-Sinks-Mission-Metadata: {\n}\r\n\r\n", b"\\xff\xff")
def test_any_message_comes_back_exactly(body, headers, subject):
    assert stored(body, headers, subject)["payload_size"] == len(body)


@given(VALUES, SPACE, SPACE, SPACE, st.booleans())
def test_a_json_body_is_a_json_value_however_it_is_laid_out(value, before, between, after, escaped):
    text = json.dumps(value, separators=("," + between, between + ":"), ensure_ascii=escaped)
    record = stored((before + text + after).encode())
    assert (record["payload_format"], record["payload"]) == ("json", value)


@pytest.mark.parametrize(("levels", "expected"), [(MAX_JSON_LEVELS, "json"), (MAX_JSON_LEVELS + 1, "text")])
def test_a_body_too_deep_for_other_parsers_is_wrapped(levels, expected):
    assert stored(b"[" * levels + b"]" * levels)["payload_format"] == expected


def depth(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(depth, children), default=0)


@given(VALUES, st.integers(0, 4))
def test_depth_is_counted_exactly(value, levels):
    assert deeper_than(value, levels) == (depth(value) > levels)


@given(st.lists(st.tuples(st.text('a"\\é', max_size=2), VALUES), max_size=4), st.booleans(), st.booleans())
def test_an_object_is_refused_just_when_it_repeats_a_key(pairs, escaped, nested):
    text = ", ".join(f"{json.dumps(k, ensure_ascii=escaped)}: {json.dumps(v)}" for k, v in pairs)
    raw = (f'{{"outer": [{{{text}}}]}}' if nested else f"{{{text}}}").encode()
    if len(dict(pairs)) == len(pairs):
        assert decode_objects([b"{ }", raw], levels=99) == [{}, json.loads(raw)]
    else:
        with pytest.raises(ValueError, match="repeats a key"):
            decode_objects([raw, b"{}"], levels=99)


def test_escaped_quotes_cannot_hide_a_repeated_key():
    with pytest.raises(ValueError, match="repeats a key"):
        decode_objects([rb'{"a":1,"a":2,"b":"\u0022\u0022"}'], levels=16)


@given(st.lists(st.tuples(BLOCKS | USUAL_BLOCKS, st.binary(max_size=3) | BODIES), max_size=8))
def test_a_message_gets_the_same_record_whatever_came_before_it_or_with_it(messages):
    deliveries = [Delivery(b"s", *each, "S", 1, 2, "c", 3, 4) for each in messages * 3]
    together = ADMISSION.admit_all(deliveries)
    alone = [Admission(CONFIG).admit(each) for each in deliveries[: len(messages)]] * 3
    assert [replace(each, salt=b"") for each in together] == [replace(each, salt=b"") for each in alone]


@given(
    BLOCKS, BODIES | st.just(b'{"log_index":0,"stored_at_ns":0,"a":1}'), st.integers(0, 2**40), st.integers(0, 2**63)
)
def test_stamping_an_encoded_record_gives_the_line_that_encoding_it_would(headers, body, index, at_ns):
    record = ADMISSION.admit(delivery := Delivery(b"s", headers, body, "S", 1, 2, "c", 3, 4))
    batch = Batch.of([record], lambda records, lines: [None], [delivery])
    assert encode(batch.record(0)) == encode(record)
    assert stamped(batch.lines, index, at_ns) == [encode(replace(record, log_index=index, stored_at_ns=at_ns))]
