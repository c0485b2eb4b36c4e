"""Stored and excluded messages go back into NATS as they came."""

import asyncio
import json
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.audit.republish.headers import HeaderFilter
from nats_sinks.config.load import config_from
from nats_sinks.jetstream.publisher import Message
from tests.admission.helpers import CLASSIFICATION, key
from tests.audit.offline import tracked
from tests.evidence.helpers import ask, run, write
from tests.handover.helpers import actions
from tests.support.admit import MINIMAL
from tests.support.site import message

EVERYTHING = "--subject", ">"


@pytest.fixture
def site(site):
    site.add_stream("REPLAY", ["replay.>"], allow_rollup_hdrs=True)
    return site


def moved(messages):
    return [each._replace(subject=b"replay." + each.subject) for each in messages]


def test_the_bytes_are_exact_but_for_what_steers_the_server(site):
    site.configure(encryption=key(1))
    exact = [
        *tracked(3),
        message(b"\xff\x00", b"NATS/1.0\r\nx:\xff \r\nx:  2\r\n\r\n"),
        message(b' {\n"a":1}', metadata="{"),
    ]
    steering = [
        message(b"", {"Nats-Rollup": "all", "Mine": "1", "Nats-Expected-Stream": "EVENTS", "Nats-TTL": "1s"}),
        message(b"", {"X-Note": "Nats-Rollup: all", "Nats-Trace-Dest": "events.trace"}),
        message(b"", b"NATS/1.0 404 No Messages\r\nMine: 2\r\n\r\n"),
    ]
    write(site.config, [*exact, *steering])
    assert ask(site, "republish", *EVERYTHING, "--to", "replay", "--dry-run")["selected"] == 8
    assert not site.stream_messages("REPLAY") and not actions(site)
    started = time.monotonic()
    result = ask(site, "republish", *EVERYTHING, "--to", "replay", "--rate", 20, "--reason", "Case 12")
    assert time.monotonic() - started > 7 / 20
    cleaned = [message(b"", {"Mine": "1"}), message(b""), message(b"", {"Mine": "2"})]
    assert site.stream_messages("REPLAY") == moved([*exact, *cleaned])
    assert (result["published"], result["decrypted"], result["dropped_headers"]["Nats-Rollup"]) == (8, 8, 1)
    [entered] = actions(site)
    assert entered.items() >= {"command": "republish", "count": 8, "to": "replay", "reason": "Case 12"}.items()

    again = "--where", "message_id=m-1", "--to", "replay"
    assert "Dropped by the stream" in run(site, "republish", *again, code=1).stdout
    assert "Published 1 of 1" in run(site, "republish", *again, "--without-ids").stdout
    assert len(site.stream_messages("REPLAY")) == 9 and "m-1" not in json.dumps(actions(site))
    site.configure(encryption=None)
    assert "k1" in run(site, "republish", *again, code=2).stderr


def test_it_never_loops_unasked_and_sends_nothing_unless_all_can_go(site):
    write(site.config, [*tracked(2), message(b"x" * 2**20, {"a": "b"}, "events.large")])
    small = "--subject", "events.test"
    assert "--allow-loop" in run(site, "republish", *small, "--to", "events.again", code=2).stderr
    assert "max_payload" in run(site, "republish", *EVERYTHING, "--to", "replay", code=1).stderr
    assert "No message matches" in run(site, "republish", "--subject", "none", "--to", "replay", code=1).stdout
    for prefix in "replay.>", "replay.", "a b", "$JS.API.STREAM.PURGE", "_INBOX", "":
        assert "--to" in run(site, "republish", *small, "--to", prefix, code=2).stderr
    for arguments in ["--rate", "0", *small], ["--rate", "nan", *small], [], ["--from-dlq"]:
        run(site, "republish", "--to", "replay", *arguments, code=2)
    assert not (site.stream_messages("REPLAY") or site.stream_messages("EVENTS") or actions(site))

    site.add_stream("MORE", ["more.>"])
    site.settings["sources"] = [{"stream": "MORE", "consumer": "more"}]
    site.configure(nats={"subject": None})
    assert "MORE/more" in run(site, "republish", *small, "--to", "more", code=2).stderr
    run(site, "republish", *small, "--to", "replay")
    run(site, "republish", *small, "--to", "events.again", "--allow-loop")
    assert len(site.stream_messages("REPLAY")) == len(site.stream_messages("EVENTS")) == 2


def test_without_a_stream_it_needs_a_subscriber(site):
    write(site.config, tracked(3))
    assert "nobody listens" in run(site, "republish", *EVERYTHING, "--to", "live", code=1).stderr

    async def listen(link):
        subscription = await link.client.subscribe("live.>")
        await link.flush()
        done = await asyncio.to_thread(run, site, "republish", *EVERYTHING, "--to", "live")
        return done.stdout, [(await subscription.next_msg(10)).data for _ in range(3)]

    said, bodies = site.connected(listen)
    assert "nothing confirms" in said and bodies == [each.body for each in tracked(3)]


def test_excluded_messages_come_from_the_dlq_joined_decrypted_and_once(site):
    site.add_dlq(max_msg_size=8192)
    site.configure(encryption=key(1), pre_sink_policy={"rules": [{"allowed_classifications": ["OPEN"]}]})
    bodies = [b'{"n":1}', random.Random(1).randbytes(20_000), b'{"n":2}']
    excluded = [message(body, {CLASSIFICATION: "SECRET"}, metadata={"track_id": f"T-{len(body)}"}) for body in bodies]
    site.drain([*excluded, message(headers={CLASSIFICATION: "OPEN"}, metadata="{")])
    letters = site.stream_messages("REJECTS")
    site.publish([*(Message(each.subject, b"", each.body) for each in letters), message(b"x", (), "rejects.events")])
    result = ask(site, "republish", "--from-dlq", "--to", "replay")
    assert sorted(site.stream_messages("REPLAY")) == sorted(moved(excluded))
    assert result["other_letters"] == 1 and actions(site)[0].items() >= {"from_dlq": True, "count": 3}.items()
    for where, count in ("track_id=T-7", 2), ("body.n=2", 1), ("classification=SECRET", 3):
        assert (
            ask(site, "republish", "--from-dlq", "--where", where, "--to", "replay", "--dry-run")["selected"] == count
        )
    assert "--from-dlq has those" in run(site, "republish", "--since", "1h", "--to", "replay", code=1).stdout

    site.api("STREAM.PURGE.REJECTS")
    site.publish([Message(each.subject, b"", each.body) for each in letters if b'"number":2,' not in each.body])
    result = ask(site, "republish", "--from-dlq", "--to", "replay", code=1)
    assert (result["published"], result["incomplete"]) == (2, 1)


HARMLESS = [b"a: b", b"\xff:", b"Nats-Msg-Id: 1", b"Nats-Sinks-Labels: x", b"Nats-Time-Stamp: 1", b"no colon"]
STEERING = [b"Nats-Rollup: all", b" nats-batch-id :1", b"x: \nNats-Expected-Stream: S", b"Nats-Schedule: @at 1"]


@given(st.lists(st.sampled_from(HARMLESS + STEERING), min_size=1))
def test_just_the_harmless_header_lines_stay(lines):
    block, dropped = HeaderFilter(config_from(MINIMAL), keep_ids=True).apply(
        b"\r\n".join([b"NATS/1.0", *lines, b"", b""])
    )
    kept = [line for line in lines if line in HARMLESS]
    assert block == (b"\r\n".join([b"NATS/1.0", *kept, b"", b""]) if kept else b"")
    assert len(dropped) == len(lines) - len(kept)
