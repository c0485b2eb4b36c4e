import time

from prometheus_client import generate_latest

from nats_sinks.common.times import format_time
from nats_sinks.config.model import MetricsConfig
from nats_sinks.daemon.health import Health
from nats_sinks.daemon.metrics import Metrics
from nats_sinks.store.contract import Outcome
from tests.operations.helpers import get, run, samples, scrape
from tests.support.site import message, numbered, wait_for


def after_acks(address, count):
    wait_for(lambda: scrape(address)["messages_acked_total"] == count)
    return scrape(address)


def test_metrics_count_what_became_of_each_message_and_show_nothing_of_it(site, address):
    site.add_dlq()
    site.configure(sink={"idempotency": {"strategy": "fingerprint"}}, consumer_management={"ack_wait_seconds": 60})
    site.start()
    at_start, started = scrape(address), time.time()
    assert at_start["outcomes_total:quarantined"] == at_start["gap_messages_total:true"] == 0
    varied = [message(b'"private"', subject=f"events.private{n}", metadata={"private": n}) for n in range(20)]
    site.publish([*varied, varied[0], message(metadata="{private"), message(metadata="[private")])
    found = after_acks(address, 23)
    [reason] = {row["reason"] for row in site.records("--format", "wire") if row["status"] == "quarantined"}
    expected = {
        "messages_fetched_total": 23,
        "messages_written_total": 23,
        "messages_dlq_total": 2,
        "outcomes_total:stored": 20,
        "outcomes_total:duplicate": 1,
        "outcomes_total:quarantined": 2,
        f"quarantined_total:{reason}": 2,
        "ack_latency_seconds_count": 23,
        "nats_connected": 1,
    }
    assert {name: found[name] for name in expected} == expected
    assert found.keys() - at_start.keys() == {f"quarantined_total:{reason}"}
    assert started <= found["last_commit_timestamp_seconds"] <= time.time()
    assert found["commit_seconds_sum"] > 0
    text = get(address, "/metrics")[1]
    assert "private" not in text
    assert not [word for word in ("event_age", "stale", "skew") if word in text], "freshness is off by default"


def test_freshness_tells_old_events_from_those_of_a_clock_that_is_ahead(site, address):
    site.configure(metrics={"event_freshness_enabled": True, "event_stale_after_seconds": 600})
    times = [format_time(time.time_ns() + seconds * 10**9) for seconds in (-2000, 2000)]
    site.publish([message(), *(message(headers={"Nats-Time-Stamp": at}) for at in [*times, "1970-01-01T00:00:00Z"])])
    site.start()
    found = after_acks(address, 4)
    for name in "event_age_at_receive", "event_age_at_store":
        assert [found[f"{name}_seconds_bucket:{bound}"] for bound in ("900.0", "3600.0", "+Inf")] == [2, 3, 4]
    assert found["events_stale_total"] == 2
    assert found["source_clock_skew_seconds_count"] == 1
    assert 1800 < found["source_clock_skew_seconds_sum"] <= 2000
    run("promtool", "check", "metrics", input=get(address, "/metrics")[1])


def test_messages_that_left_the_stream_unread_are_counted(site, address):
    site.drain(numbered(1))
    site.publish(numbered(5))
    site.api("STREAM.PURGE.EVENTS")
    site.start()
    assert wait_for(lambda: scrape(address)["gap_messages_total:true"]) == 5


def test_a_sink_that_invents_reasons_cannot_add_series_without_end():
    metrics = Metrics(MetricsConfig(), Health())
    metrics.committed([None] * 500, {n: Outcome("quarantined", f"reason{n}") for n in range(500)}, 0.1)
    found = samples(generate_latest(metrics.registry).decode())
    reasons = [count for name, count in found.items() if name.startswith("quarantined_total")]
    assert (len(reasons), sum(reasons)) == (51, 500)


def test_a_redelivery_is_not_counted_as_written_or_quarantined_again():
    metrics = Metrics(MetricsConfig(), Health())
    metrics.committed([None] * 3, {1: Outcome("quarantined", "bad", redelivered=True)}, 0.1)
    found = samples(generate_latest(metrics.registry).decode())
    names = "messages_written_total", "outcomes_total:redelivered", "outcomes_total:quarantined"
    assert [found[name] for name in names] == [2, 1, 0]


def test_the_environment_turns_metrics_on_and_a_taken_port_is_explained(site, address, monkeypatch):
    site.configure(metrics=None)
    monkeypatch.setenv("NATS_SINKS_METRICS_LISTEN", address)
    site.start()
    assert [get(address, path)[0] for path in ("/metrics?x=1", "/other")] == [200, 404]
    assert f"Cannot listen on {address}" in site.cli("run", code=1).stderr
