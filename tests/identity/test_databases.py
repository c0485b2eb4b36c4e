"""What only a database can do to a store."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nats_sinks.accounting.generations import Generation
from nats_sinks.accounting.stored import Stored
from nats_sinks.errors import StoreUnavailable
from nats_sinks.store.plugins import open_store
from tests.audit.offline import tracked
from tests.evidence.helpers import admitted, ask, write
from tests.identity.helpers import drain, logs
from tests.support.site import wait_for

ONLY_GENERATION = Generation.of(
    {"stream": "EVENTS", "consumer": "custody", "created": "", "generation": "EVENTS/custody/1"}
    | {"first_sequence": 1, "stream_first": 1, "stream_first_at_ns": 0, "complete": True, "filters": []}
)


def unsign_last_batch(site):
    """Leave its rows with no commit, as a session that commits at logoff does. Returns where they begin."""
    [(first,)] = site.sql("SELECT MAX(FIRST_INDEX) FROM {T}_COMMITS WHERE NOTICE_KIND IS NULL")
    site.sql(f"DELETE FROM {{T}}_COMMITS WHERE FIRST_INDEX >= {first}")
    for saved in site.state.glob("logs/*.json"):
        saved.unlink()
    return first


def follow_advice(site, advice):
    condition = advice.partition("they are those ")[2].partition(".")[0]
    assert site.sql(f"DELETE FROM {{T}} {condition}")
    site.sql(f"DELETE FROM {{T}}_KEYS {condition}")


@pytest.mark.parametrize("sequence", [2, 3], ids=["redelivery", "same identity"])
def test_a_row_that_no_commit_covers_is_not_stored(sql_site, sequence):
    site = sql_site
    site.configure(sink={"idempotency": {"strategy": "message_id"}})
    write(site.config, tracked(2), batch=1)
    unsign_last_batch(site)
    with open_store(site.config) as store:
        store.start()
        stored = Stored(store.log.reader(), ONLY_GENERATION)
        assert stored.between(1, 9) == [(1, 1)]
        assert stored.latest().message.sequence == 1
        with pytest.raises(StoreUnavailable, match="no commit signs") as refusal:
            store.write_batch(admitted(site.config, tracked(1, 2), sequence))
        follow_advice(site, str(refusal.value))
        assert store.write_batch(admitted(site.config, tracked(1, 2), sequence)) == {}
    assert ask(site, "verify")["records"] == 2


def test_the_daemon_holds_a_message_behind_an_unsigned_row_and_goes_on_once_that_is_cleared(postgres_site):
    site = postgres_site
    drain(site, tracked(2))
    unsign_last_batch(site)
    site.api("CONSUMER.DELETE.EVENTS.custody")
    daemon = site.start()
    daemon.wait_for_log("no commit signs")
    assert site.consumer()["ack_floor"]["stream_seq"] == 0
    follow_advice(site, daemon.log)
    site.wait_until_acked()
    daemon.stop()
    assert ask(site, "verify")["records"] == 2


@pytest.mark.parametrize("publishes", [False, True], ids=["plain", "publishing checkpoints"])
def test_an_idle_daemon_stops_when_the_database_loses_its_last_batches(postgres_site, publishes):
    site = postgres_site
    site.add_stream("HEADS", ["heads"])
    site.configure(ledger={"checkpoint_subject": "heads" if publishes else None})
    drain(site, tracked(1))
    daemon = site.start()
    site.publish(tracked(1, 2))
    wait_for(lambda: site.sql("SELECT COUNT(*) FROM {T}") == [(2,)])
    site.truncate(2)
    assert daemon.wait(20) == 1
    assert "--accept" in daemon.log
    sizes = [int(each.body.split(b"\n")[1]) for each in site.stream_messages("HEADS")]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize(("sql_site", "workers"), [("postgres", 6), ("oracle", 2)], indirect=["sql_site"])
def test_workers_that_start_together_agree_on_one_identity(sql_site, workers):
    config, together = sql_site.config, threading.Barrier(workers)

    def start(_):
        with open_store(config) as store:
            together.wait(30)
            wait_for(lambda: _started(store))
            together.wait(30)
            return store.log.store_id()

    with ThreadPoolExecutor(workers) as pool:
        [agreed] = set(pool.map(start, range(workers)))
    assert [each["id"] for each in sql_site.notices("store")] == [agreed] * workers
    assert len(logs(sql_site)) == workers
    assert ask(sql_site, "verify")["ok"]


def _started(store):
    try:
        store.start()
    except StoreUnavailable:
        return False
    return True
