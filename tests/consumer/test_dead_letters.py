"""A rejected message is committed, then published to the DLQ, and only then acknowledged."""

import json
from base64 import b64decode

import pytest

from tests.consumer.helpers import add_consumer, assert_holds_exactly, bad, error_line
from tests.support.site import message, numbered, shared_data, wait_for


def letters(site):
    return [json.loads(each.body) for each in site.stream_messages("REJECTS")]


def original(letter):
    return tuple(b64decode(letter[f"{part}_base64"]) for part in ("subject", "headers", "payload"))


def test_a_letter_has_the_fields_that_nats_sinks_gives(site):
    sample = json.loads((shared_data("nats-sinks-0.4.3") / "dlq-message.json").read_text())
    site.add_dlq()
    site.drain([bad(b"body", id="evt-8"), *numbered(3)])
    [sent], [letter] = site.stream_messages("REJECTS"), letters(site)
    assert all(f"\r\n{name}: ".encode() in sent.headers for name in sample["headers"])
    assert sample["body"].keys() - letter.keys() == set()
    assert letter["payload"] == sample["body"]["payload"] | {"delivered_size_bytes": 4, "original_size_bytes": 4}
    assert letter["idempotency_key"] == "stream-sequence:EVENTS:1"
    assert (letter["message_id"], letter["pending"], letter["redelivered"]) == ("evt-8", 3, False)


def test_a_publishers_jetstream_headers_travel_in_the_body(site):
    site.api("STREAM.UPDATE.EVENTS", {"name": "EVENTS", "subjects": ["events.>"], "allow_rollup_hdrs": True})
    site.add_dlq(allow_rollup_hdrs=True)
    messages = [
        bad(subject=b"events.\xff.Nats-Msg-Id:Nats-Rollup:all"),
        bad(headers={"Nats-Expected-Stream": "EVENTS"}, id="mine"),
        bad(headers={"Nats-Rollup": "sub"}, subject="events.other"),
    ]
    site.drain(messages)
    assert list(map(original, letters(site))) == messages
    assert all(each.headers.startswith(b"NATS/1.0\r\nNats-Msg-Id: dlq-") for each in site.stream_messages("REJECTS"))


@pytest.mark.parametrize(("limit", "sizes"), [(-1, range(783_000, 786_500, 250)), (4096, range(0, 4000, 200))])
def test_a_letter_that_would_not_fit_points_to_the_record(site, limit, sizes):
    site.add_dlq(max_msg_size=limit)
    messages = [bad(b"x" * size) for size in [1, *sizes, 800_000]]
    assert "Lost the connection" not in site.drain(messages).stderr
    first, *_, last = found = letters(site)
    assert len(found) == len(messages)
    assert original(first) == messages[0]
    assert last["quarantine_record"]["stream_sequence"] == len(messages)
    assert site.wire() == messages


def test_a_dlq_outage_holds_only_the_rejects(site):
    site.add_dlq()
    daemon = site.start()
    site.api("STREAM.DELETE.REJECTS")
    site.publish([bad(), *numbered(10)])
    daemon.wait_for_log("Holding rejected messages")
    site.publish(numbered(10, 10))
    wait_for(lambda: ((info := site.consumer())["num_pending"], info["num_ack_pending"]) == (0, 1))
    daemon.stop()
    assert site.consumer()["num_ack_pending"] == 1
    site.add_dlq()
    site.drain()
    assert [(letter["stream_sequence"], letter["redelivered"]) for letter in letters(site)] == [(1, True)]
    assert_holds_exactly(site, [bad(), *numbered(20)])


def test_another_streams_receipt_does_not_count(site):
    site.add_dlq()
    daemon = site.start()
    site.api("STREAM.DELETE.REJECTS")
    site.add_stream("OTHER", ["rejects.>"])
    site.publish([bad()])
    daemon.wait_for_log("Holding rejected messages")
    assert site.consumer()["num_ack_pending"] == 1
    site.api("STREAM.DELETE.OTHER")
    site.add_dlq()
    site.wait_until_acked()
    assert len(letters(site)) == 1


def test_a_lost_receipt_gives_one_letter(site, proxy):
    site.add_dlq()
    proxy.drop_reply_after(b"PUB rejects.events")
    site.drain([bad()])
    assert proxy.tripped.is_set()
    assert len(letters(site)) == len(site.records()) == 1


def test_a_dlq_that_would_loop_or_lose_letters_is_refused_at_start(site):
    site.publish([message()])
    add_consumer(site)
    site.configure(nats={"subject": None})  # Only the server then knows the filter.
    site.add_stream("UNWATCHED", ["unwatched"], retention="interest")
    for subject, cause in [("events.dlq", "own filter"), ("nowhere", "No stream keeps"), ("unwatched", "interest")]:
        site.configure(dead_letter={"subject": subject})
        assert cause in error_line(site)
    assert site.consumer()["num_pending"] == 1


def test_only_the_letters_that_a_full_dlq_took_are_acknowledged(site):
    site.add_dlq(max_msgs=30, discard="new")
    site.publish([bad(b"%d" % number) for number in range(50)])
    daemon = site.start()
    daemon.wait_for_log("Holding rejected messages")
    wait_for(lambda: site.consumer()["num_ack_pending"] == 20)
    site.api("STREAM.UPDATE.REJECTS", {"name": "REJECTS", "subjects": ["rejects.>"]})
    site.wait_until_acked()
    assert sorted(letter["stream_sequence"] for letter in letters(site)) == list(range(1, 51))
