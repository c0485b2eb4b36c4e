"""A consumer's messages go to one store, unless the operator accepts another."""

import shutil

import pytest

from nats_sinks.errors import IntegrityError
from tests.audit.offline import tracked
from tests.consumer.helpers import add_consumer
from tests.evidence.helpers import WITHOUT_ORACLE, ask, run, write
from tests.identity.helpers import drain, pointed_at, store_id


def assert_stops(site):
    with pytest.raises(IntegrityError, match=r"copy.*recover CONFIG --accept"):
        drain(site)


def sequences(site):
    return sorted(each["stream_sequence"] for each in ask(site, "query-lineage", "--subject", "events.>")["records"])


@WITHOUT_ORACLE
def test_an_empty_store_stops_the_daemon_until_it_is_accepted(any_site):
    site = any_site
    drain(site, tracked(3))
    assert store_id(site) in site.consumer()["config"]["description"]
    with pointed_at(site, "empty"):
        site.publish(tracked(1, 4))
        assert_stops(site)
        assert "--accept" in run(site, "test-sink", code=1).output
        run(site, "recover", code=1)
        assert not site.exists()
        run(site, "recover", "--accept")
        drain(site)
        assert sequences(site) == [1, 2, 3, 4], "what the stream still holds is healed"
        assert len(ask(site, "verify")["discontinuities"]) == 1
    assert ask(site, "verify")["records"] == 3


def test_losing_both_the_store_and_the_state_directory_stops_the_daemon(site):
    drain(site, tracked(3))
    shutil.rmtree(site.store)
    shutil.rmtree(site.state)
    assert_stops(site)


def test_another_store_stops_the_daemon_each_time_that_they_change_places(site):
    drain(site, tracked(1))
    with pointed_at(site, "other"):
        write(site.config, tracked(1, 50), start=50)
    for sequence, name in enumerate(["other", "store", "other", "store"], 2):
        with pointed_at(site, name):
            assert_stops(site)
            run(site, "recover", "--accept")
            drain(site, tracked(1, sequence))
    assert sequences(site) == [1, 2, 3, 4, 5]


def test_a_consumer_that_cannot_be_changed_is_accepted_once(site):
    drain(site, tracked(1))
    site.configure(consumer_management={"mode": "bind_only"})
    with pointed_at(site, "other"):
        run(site, "recover", "--accept")
        drain(site, tracked(1, 2))
        drain(site, tracked(1, 3))
        assert sequences(site) == [1, 2, 3]


def test_a_consumer_that_was_never_changed_is_known_by_the_state_directory(site):
    add_consumer(site)
    site.configure(consumer_management={"mode": "bind_only"})
    drain(site, tracked(1))
    for sequence, name in enumerate(["other", "store"], 2):
        with pointed_at(site, name):
            assert_stops(site)
            run(site, "recover", "--accept")
            drain(site, tracked(1, sequence))
    assert "description" not in site.consumer()["config"]
    (saved,) = site.state.glob("consumers/*.json")
    content = saved.read_bytes()
    saved.write_bytes(content[:20])
    assert "is damaged" in run(site, "test-sink", code=1).output
    saved.write_bytes(content)
    site.api("CONSUMER.DELETE.EVENTS.custody")
    add_consumer(site)
    with pointed_at(site, "new"):
        drain(site)
        assert sequences(site) == [1, 2, 3]


def test_accepting_needs_the_server_and_says_so(site):
    drain(site, tracked(1))
    site.server.stop()
    with pointed_at(site, "empty"):
        assert "Cannot ask the server" in run(site, "recover", "--accept", code=1).stderr


def test_another_programs_consumer_goes_on_where_it_stopped(site):
    drain(site, tracked(3))
    config = site.consumer()["config"] | {"description": "The old archiver"}
    site.api("CONSUMER.DURABLE.CREATE.EVENTS.custody", {"stream_name": "EVENTS", "config": config})
    with pointed_at(site, "new"):
        drain(site, tracked(1, 4))
        assert sequences(site) == [4]
        assert site.consumer()["config"]["description"] == f"The old archiver [nats-custody store {store_id(site)}]"
