"""One daemon with several sources and stores."""

import asyncio
import json
import signal
import socket
import time
import urllib.request

import pytest

from nats_sinks import Runner, read_records
from nats_sinks.admission.routes import Router
from nats_sinks.config.load import config_from
from nats_sinks.errors import ConfigError
from nats_sinks.jetstream.messages import as_delivered
from nats_sinks.store.plugins import open_store
from nats_sinks.testing.custody import running_custody
from tests.admission.helpers import deliver_again, files_of
from tests.evidence.helpers import ask, run
from tests.retention.helpers import keep_artifacts
from tests.support.admit import MINIMAL
from tests.support.site import message, numbered, wait_for

SECRET_ROUTE = {"store": "secret", "classification": ["SECRET"]}


def marked(classification, count=1, start=0, **options):
    return numbered(count, start, headers={"Nats-Sinks-Classification": classification}, **options)


def with_lists(site, **lists):
    site.settings |= lists
    site.configure()


def add_secret_store(site):
    site.configure(stores={"secret": {"type": "file", "directory": str(site.directory / "secret")}})
    with_lists(site, routes=[SECRET_ROUTE])


def drain(site, messages=()):
    site.publish(messages)
    asyncio.run(asyncio.wait_for(Runner(site.config).run(drain=True), 60))


def sequences(site, store="default", stream="EVENTS"):
    return sorted(each.stream_sequence for each in read_records(site.config.for_store(store)) if each.stream == stream)


def notices(site, kind):
    with open_store(site.config) as store:
        return [notice.data for _, notice in store.reader().notices(kind)]


def test_the_first_route_decides_and_an_unclear_marking_is_guarded():
    stores = {name: {"type": "file", "directory": name} for name in ("secret", "beta")}
    routes = [SECRET_ROUTE, {"store": "beta", "subject": "t.>", "tenant": "beta"}]
    router = Router(config_from(MINIMAL | {"stores": stores, "routes": routes}))
    public = [("Nats-Sinks-Classification", "PUBLIC")]
    for store, each in [
        ("secret", marked(" secret ")[0]),
        ("secret", message()),
        ("secret", message(headers=[*public, ("Nats-Sinks-Classification", "SECRET")])),
        ("default", message(headers=public, metadata={"tenant": "beta"})),
        ("default", message(headers=public, subject="t.a", metadata={"tenant": "alpha"})),
        ("beta", message(headers=public, subject="t.a", metadata={"tenant": "beta"})),
        ("beta", message(headers=public, subject="t.a", metadata={"tenant": ["alpha", "beta"]})),
        ("beta", message(headers=public, subject="t.a", metadata='{"tenant": "alpha"')),
    ]:
        assert router.admit(as_delivered(each))[0] == store, each


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"routes": [SECRET_ROUTE]}, r"routes\[0\].store: names no store"),
        ({"routes": [{"store": "default"}]}, "set subject, classification"),
        ({"routes": [{"store": "default", "tenant": []}]}, "at least 1"),
        ({"stores": {"default": {"type": "file", "directory": "x"}}}, "stores.default: must be"),
        ({"stores": {"a": {"type": "flie"}}}, "stores.a.type: no sink"),
        ({"stores": {"a": {"type": "file", "directory": MINIMAL["sink"]["directory"] + "/a"}}}, "the same place"),
        ({"sources": [{"stream": MINIMAL["nats"]["stream"], "consumer": "other"}]}, "takes some subjects"),
        ({"sources": [{"stream": "B", "consumer": "c", "max_messages_per_second": 0}]}, "greater than 0"),
    ],
)
def test_a_config_that_would_misroute_is_refused(sections, cause):
    with pytest.raises(ConfigError, match=cause):
        open_store(config_from(MINIMAL | sections))


def test_sources_share_their_messages_out_and_nothing_secret_reaches_the_rest(site):
    site.add_stream("OTHER", ["other.>"])
    site.add_dlq()
    add_secret_store(site)
    with_lists(site, sources=[{"stream": "OTHER", "consumer": "custody"}])
    secret_and_bad = message(b"classified", {"Nats-Sinks-Classification": "SECRET"}, metadata="{")
    site.publish([*marked("SECRET", 3, subject="other.a"), *marked("PUBLIC", 2, subject="other.a")])
    drain(site, [*marked("PUBLIC", 2), secret_and_bad, *marked("PUBLIC", metadata="{")])
    assert (sequences(site), sequences(site, "secret")) == ([1, 2, 4], [3])
    assert (sequences(site, stream="OTHER"), sequences(site, "secret", "OTHER")) == ([4, 5], [1, 2, 3])
    assert len(site.stream_messages("REJECTS")) == 1
    assert not any(b"classified" in data for data in files_of(site.store, site.state).values())
    assert {each["generation"]: each["through"] for each in notices(site, "watermark")} == {
        "EVENTS/custody/1": 4,
        "OTHER/custody/1": 5,
    }
    assert notices(site, "gap") == notices(site, "healing") == []


def test_a_message_that_comes_again_under_other_routes_stays_where_it_is(site):
    drain(site, marked("SECRET", 2))
    add_secret_store(site)
    deliver_again(site)
    drain(site, marked("SECRET", 2))
    with_lists(site, routes=[])
    deliver_again(site)
    drain(site, marked("SECRET"))
    assert (sequences(site), sequences(site, "secret")) == ([1, 2, 5], [3, 4])

    site.configure(stores=None)
    with pytest.raises(ConfigError, match="no longer has it"):
        drain(site)
    assert "no longer has it" in site.cli("test-sink", code=1).stderr


def test_a_reject_whose_route_changes_before_its_letter_is_out_still_gets_one(site):
    site.add_dlq(max_bytes=1, discard="new")
    site.publish([*marked("SECRET", metadata="{"), *marked("SECRET")])
    daemon = site.start()
    wait_for(lambda: site.consumer()["num_ack_pending"] == 1 and site.consumer()["delivered"]["stream_seq"] == 2)
    daemon.stop()
    site.api("STREAM.UPDATE.REJECTS", {"name": "REJECTS", "subjects": ["rejects.>"]})
    add_secret_store(site)
    drain(site)
    [letter] = [json.loads(each.body) for each in site.stream_messages("REJECTS")]
    assert (letter["stream_sequence"], letter["reason"]) == (1, "mission_metadata_invalid")
    assert sequences(site) == [1, 2]
    assert ask(site, "status")["counts"]["quarantined"] == 1


def test_an_outage_holds_only_that_stores_messages_also_after_a_server_restart(site):
    add_secret_store(site)
    site.configure(delivery={"batch_size": 20})
    daemon = site.start()
    (secret := site.directory / "secret").rename(away := site.directory / "away")
    daemon.wait_for_log("Holding the messages of the store secret")
    site.publish([*marked("SECRET", 200), *marked("PUBLIC", 5)])
    wait_for(lambda: len(sequences(site)) == 5)
    site.server.stop()
    site.server.start()
    site.publish(marked("PUBLIC", 5))
    wait_for(lambda: len(sequences(site)) == 10)
    away.rename(secret)
    site.wait_until_acked()
    daemon.stop()
    assert sequences(site, "secret") == list(range(1, 201))
    assert notices(site, "gap") == []


def test_a_budget_slows_one_source_alone_and_the_metrics_warn_of_its_limit(site):
    site.add_stream("NOISY", ["noisy.>"], max_msgs=2000)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    site.configure(metrics={"listen": address})
    with_lists(site, sources=[{"stream": "NOISY", "consumer": "slow", "max_messages_per_second": 20}])
    site.publish([*numbered(1900, subject="noisy.a"), *numbered(500)])
    started, daemon = time.monotonic(), site.start()
    site.wait_until_acked()

    def metric(name):
        lines = urllib.request.urlopen(f"http://{address}/metrics").read().decode().splitlines()
        return next((float(line.split()[1]) for line in lines if line.startswith(f"nats_sinks_{name}")), 0)

    wait_for(lambda: metric('source_messages_written_total{source="NOISY/slow"}'))
    assert 0.7 < metric('source_limit_ratio{source="NOISY/slow"}') <= 0.95
    assert metric('source_lag_seconds{source="NOISY/slow"}') > 0
    assert metric('source_backlog_messages{source="NOISY/slow"}') > 1000
    daemon.stop()
    slow = sequences(site, stream="NOISY")
    assert slow == list(range(1, len(slow) + 1))
    assert len(slow) <= 20 * (time.monotonic() - started) + 10


def test_sighup_applies_a_good_config_and_refuses_a_bad_one(site):
    daemon = site.start()
    good = json.dumps(site.settings)
    for text, cause in ("{", "not valid JSON"), (good.replace('"EVENTS"', '"ABSENT"'), "ABSENT"):
        site.path.write_text(text)
        daemon.send_signal(signal.SIGHUP)
        daemon.wait_for_log(cause)
    assert "the old one goes on" in daemon.log
    site.publish(marked("SECRET"))
    site.wait_until_acked()

    add_secret_store(site)
    daemon.send_signal(signal.SIGHUP)
    wait_for(lambda: daemon.log.count("Connected to") == 2)
    site.publish(marked("SECRET"))
    site.wait_until_acked()
    daemon.stop()
    assert (sequences(site), sequences(site, "secret")) == ([1], [2])


def test_what_either_of_two_sources_may_have_lost_counts_once(site):
    site.configure(nats={"subject": "events.a"})
    with_lists(site, sources=[{"stream": "EVENTS", "consumer": "other", "subject": "events.b"}])
    drain(site, numbered(1, subject="events.a") + numbered(1, subject="events.b"))
    site.publish(numbered(3, subject="events.a") + numbered(4, subject="events.b"))
    site.api("STREAM.PURGE.EVENTS")
    for _ in "before the daemon has entered it", "and after":
        assert ask(site, "coverage", code=1)["possibly_missing"] == 7
        assert ask(site, "status", code=1)["losses"]["possibly_missing"] == 7
        drain(site)
    run(site, "accept-loss", "--authority", "Duty officer", "--reason", "Purge")
    assert ask(site, "coverage")["accepted"] == 7


def test_the_fixture_keeps_named_stores_private_and_reads_them_as_one(tmp_path):
    real = {"type": "postgres", "dsn": "postgresql://127.0.0.1:1/never"}
    with running_custody(tmp_path, {"stores": {"secret": real}, "routes": [SECRET_ROUTE]}) as custody:
        for marking in "SECRET", "PUBLIC":
            custody.publish("mission.a", headers={"Nats-Sinks-Classification": marking})
        assert sorted(each.classification for each in custody.records()) == ["PUBLIC", "SECRET"]
        assert [each.classification for each in read_records(custody.config.for_store("secret"))] == ["SECRET"]
        assert custody.verify().ok


@pytest.mark.parametrize("down", ["secret", "store"])
def test_a_restart_during_one_stores_outage_holds_only_its_messages(site, down):
    add_secret_store(site)
    site.configure(nats={"subject": "events.test"})
    drain(site, [*marked("SECRET"), *marked("PUBLIC")])
    away = (site.directory / down).rename(site.directory / "away")
    working, first = ("default", 2) if down == "secret" else ("secret", 1)
    daemon = site.start()
    site.publish([*marked("SECRET"), *marked("PUBLIC")])
    wait_for(lambda: sequences(site, working) == [first, first + 2])
    daemon.stop()
    daemon = site.start()
    site.publish([*marked("SECRET"), *marked("PUBLIC"), message(subject="events.other")])
    wait_for(lambda: len(sequences(site, working)) == 3)
    away.rename(site.directory / down)
    site.publish([*marked("SECRET"), *marked("PUBLIC")])
    site.wait_until_acked()
    wait_for(lambda: notices(site, "watermark")[-1]["through"] > 2)
    daemon.stop()
    assert (sequences(site, "secret"), sequences(site)) == ([1, 3, 5, 8], [2, 4, 6, 9])
    assert (notices(site, "watermark")[-1]["through"], notices(site, "gap")) == (9, [])


def test_there_is_no_head_start_unless_all_is_as_at_a_clean_stop(site):
    async def take():
        runner = Runner(site.config)
        async with (source := runner._sources[0]).connection:
            await source.bind(drain=False)
            await runner._tasks.cancel()
            return await runner._head_start.take()

    add_secret_store(site)
    drain(site, marked("SECRET", 2))
    (path,) = site.state.glob("stops/*")
    note = json.loads(path.read_text())
    assert asyncio.run(take()) == 0
    assert asyncio.run(take()) is None
    (stood,) = note["sources"]
    for change in (
        {"delivered": 3},
        {"stream_last": [3, 1]},
        {"stream_last": [1, 1]},
        {"created": "2020-01-01T00:00:00Z"},
    ):
        path.write_text(json.dumps(note | {"sources": [stood | change]}))
        assert asyncio.run(take()) is None, change
    path.write_text(json.dumps(note))
    with_lists(site, routes=[])
    assert asyncio.run(take()) is None


def test_a_mistyped_place_makes_no_store_and_a_new_name_leaves_no_artifacts_behind(site):
    site.add_stream("OBJ_bulk", ["$O.bulk.C.>", "$O.bulk.M.>"])
    keep_artifacts(site)
    add_secret_store(site)
    drain(site, marked("SECRET"))
    secret = site.settings["stores"]["secret"]
    site.configure(stores={"secret": secret | {"directory": "secert"}})
    with pytest.raises(ConfigError, match="correct its place"):
        drain(site)
    assert not (site.directory / "secert").exists()

    with_lists(site, stores={"vault": secret}, routes=[SECRET_ROUTE | {"store": "vault"}])
    assert "had the name `secret`" in run(site, "test-sink", code=1).output
    with pytest.raises(ConfigError, match="had the name `secret`"):
        drain(site)
    (site.directory / "artifacts/stores/secret").rename(site.directory / "artifacts/stores/vault")
    drain(site, marked("SECRET"))
    assert sequences(site, "vault") == [1, 2]
    site.configure(followers={"siem": {"type": "http", "url": "http://127.0.0.1:1/", "token_env": "SIEM_TOKEN"}})
    assert "followers.siem.token_env: " in run(site, "validate", code=2).output
