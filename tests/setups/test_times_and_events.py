"""Times as people spell them, CloudEvents from a real SDK, and retries."""

import json
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime

import pytest
from cloudevents.core.bindings import http
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from hypothesis import given, settings
from hypothesis import strategies as st

from nats_sinks import read_envelope, read_records
from nats_sinks.common.times import parse_time
from tests.admission.helpers import files_of, key
from tests.evidence.helpers import WITHOUT_ORACLE, as_outsider, ask, run, write
from tests.identity.helpers import drain
from tests.retention.helpers import apply, expire, hold, surviving
from tests.support.site import message

AT = datetime(2027, 1, 27, 0, 53, 20, tzinfo=UTC)
AT_NS = 1_801_011_200 * 10**9
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = f"00-{TRACE}-00f067aa0ba902b7-01"


def spellings(at):
    """Yield texts, each with whether it must be read. One that need not be may be refused, but never misread."""
    utc, seconds = at.astimezone(UTC), int(at.timestamp())
    for layout in "%Y-%m-%dT%H:%M:%S%z", "%Y%m%dT%H%M%S%z", "%Y-%m-%d %H:%M:%S.000 %z XYZ", "%G-W%V-%uT%H:%M:%S%z":
        yield at.strftime(layout), True
    for layout in "%Y-%m-%dt%H:%M:%S,0z", "%Y/%m/%d %H:%M:%S", " %Y-%m-%d %H:%M:%S UTC":
        yield utc.strftime(layout), True
    yield from [
        (f"{at.isoformat()}[Europe/Oslo]", True),
        (format_datetime(at), True),
        (format_datetime(utc, True), True),
    ]
    for zeros in "", ".0", "000", "000000", "000000000":
        yield f"{seconds}{zeros}", 10**9 <= seconds < 1_970_000_000
    layouts = (
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %H:%M:%S",
        "%y-%m-%d %H:%M:%S",
        "%Y-%m-%d %I:%M:%S %p",
        "%Y-%m-%d %H:%M:%S CET",
    )
    for layout in *layouts, "%Y-%m-%d %H.%M.%S", "%a, %d %b %y %H:%M:%S %z", "%d %b %Y %H:%M:%S EST", "%c":
        yield at.strftime(layout), False
    for layout in "%Y%m%d%H%M%S", "%Y%m%d%H%M%S00", "%Y%m%d%H%M%S000", "%Y-%jT%H:%M:%S", "%y%m%d%H%M%S":
        yield utc.strftime(layout), False
    yield from [(str((seconds + 62_135_596_800) * 10**7), False), (str((seconds + 11_644_473_600) * 10**7), False)]


@settings(max_examples=400)
@given(st.integers(10**9, 4 * 10**9), st.integers(-48, 56))
def test_no_spelling_is_read_as_another_instant(seconds, quarter_hours):
    for text, must_be_read in spellings(
        datetime.fromtimestamp(seconds, timezone(timedelta(minutes=15 * quarter_hours)))
    ):
        try:
            assert parse_time(text) == seconds * 10**9, text
        except ValueError:
            assert not must_be_read, text


@pytest.mark.parametrize("text", ["2027012700", "2027-01-27T10:30.5", "2027-01-27+01:00", "86400", "٢٠٢٧-01-27", "-1"])
def test_what_could_be_two_instants_is_flagged(text):
    envelope = read_envelope("a", b"", {"Nats-Time-Stamp": text})
    assert (envelope.created_at_ns, envelope.flags) == (None, ("created_at_malformed",))


def cloud_event(mode, subject="events.order", id='order "7" ø', **data):
    attributes = {"id": id, "source": "/shop", "type": "placed", "specversion": "1.0", "time": AT}
    attributes |= {"traceparent": TRACEPARENT, "correlationid": "basket-9", "datacontenttype": "application/json"}
    sent = getattr(http, f"to_{mode}")(CloudEvent(attributes, data), JSONFormat())
    return message(sent.body, sent.headers, subject)


def found(site, *conditions, code=0):
    where = [word for each in conditions for word in ("--where", each)]
    by_index = ask(site, "query-lineage", *where, code=code)["records"]
    assert ask(site, "query-lineage", *where, "--scan", code=code)["records"] == by_index
    return [each["stream_sequence"] for each in by_index]


@pytest.mark.parametrize("mode", ["binary", "structured"])
def test_a_cloud_event_that_a_stream_republished_has_its_id_time_lineage_and_duplicates(site, mode):
    site.add_stream("FRONT", ["front.>"], republish={"src": "front.>", "dest": "events.>"})
    site.configure(sink={"idempotency": {"strategy": "message_id"}})
    site.publish([*[cloud_event(mode, "front.order")] * 2, cloud_event(mode, "front.order", other=1)])
    drain(site, [message(headers={"Nats-Time-Stamp": "1801011200000", "ce-id": '"a \\"b\\"%20c"'})])
    records = list(read_records(site.config))
    assert [each.reason or each.status for each in records] == ["stored", "duplicate", "collision", "stored"]
    assert [each.created_at_ns for each in records] == [AT_NS] * 4
    assert records[-1].message_id == 'a "b" c'
    ids = 'message_id=order "7" ø', 'event_id=order "7" ø', "correlation_id=basket-9", f"trace_id={TRACE}"
    assert [found(site, each) for each in ids] == [[1, 2, 3]] * 4
    window = "--since", "1801011200000", "--until", "Wed, 27 Jan 2027 00:53:21 GMT"
    assert ask(site, "query-lineage", *window)["record_count"] == 4


def test_what_comes_from_an_encrypted_event_stays_hidden_and_is_still_found_and_held(site):
    site.configure(encryption=key(1), sink={"idempotency": {"strategy": "message_id"}})
    events = [cloud_event("structured", "events.old.a", id=name) for name in ("hidden-1", "hidden-1", "hidden-2")]
    write(site.config, events)
    assert [each.status for each in read_records(site.config)] == ["stored", "duplicate", "stored"]
    assert (found(site, "message_id=hidden-1"), found(site, "event_id=hidden-2")) == ([1, 2], [3])
    assert found(site, f"trace_id={TRACE}") == [1, 2, 3]
    hold(site, "--where", "message_id=HIDDEN-2")
    stored = b"".join(files_of(site.store, site.state).values()).lower()
    for secret in "hidden-", "basket-9", TRACE, "/shop", "2027-01-27", str(AT_NS):
        assert secret.encode() not in stored
    expire(site)
    apply(site)
    assert surviving(site) == [3]
    with as_outsider(site):
        assert found(site, "message_id=hidden-2") == [3]
        site.configure(encryption=None)
        assert "partial" in run(site, "query-lineage", "--where", "message_id=hidden-2", code=1).output


@WITHOUT_ORACLE
@pytest.mark.parametrize("encrypted", [False, True])
def test_a_retry_in_another_order_or_spacing_is_a_duplicate(any_site, encrypted):
    any_site.configure(sink={"idempotency": {"strategy": "message_id"}}, encryption=key(1) if encrypted else None)
    metadata = {"a": 0.1, "b": {"c": [1, 2], "d": None}}
    same, other = (
        '{ "b": {"d":null,"c":[1,2]}, "a":0.1 }',
        json.dumps(metadata).replace("0.1", "0.10000000000000000001"),
    )
    retries = [message(id="x", metadata=each) for each in (metadata, same, same, other)]
    write(any_site.config, [*retries, message(b"[]", id="x", metadata=same)], batch=2)
    statuses = [each.reason or each.status for each in read_records(any_site.config)]
    assert statuses == ["stored", "duplicate", "duplicate", "collision", "collision"]
