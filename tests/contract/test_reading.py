"""The audit commands give the same answers on every store."""

import pytest

from nats_sinks.audit.verify import verify
from nats_sinks.store.plugins import open_store
from tests.support.site import message, numbered


def found(site, field, value):
    with open_store(site.config) as store:
        return [record.stream_sequence for _, record in store.reader().find(field, value)]


def test_a_lookup_matches_the_whole_value_and_no_other(any_site):
    long = "x" * 3000
    values = ["T-1", "t-1", "T-10", "T-%", "' OR '1'='1", "a\0b", "a\ufffdb", "ab", long + "a", long + "b", "ø" * 400]
    any_site.drain([message(id=value, metadata={"track_id": value}) for value in values])
    for field in "track_id", "message_id":
        assert [found(any_site, field, value) for value in values] == [[n + 1] for n in range(len(values))]
    assert found(any_site, "mission_id", "T-1") == []
    assert len(found(any_site, "subject", "events.test")) == len(values)


def test_an_id_is_found_wherever_the_metadata_has_it(any_site):
    both = {"mission_id": "other", "correlation": {"mission_id": "7"}}
    shapes = [{"mission_id": "7"}, {"mission_id": 7}, {"correlation": {"mission_id": "7"}}, both, {"note": "7"}]
    any_site.drain([message(metadata=shape) for shape in shapes])
    assert found(any_site, "mission_id", "7") == [1, 2, 3, 4]
    assert found(any_site, "mission_id", "other") == [4]


def test_lineage_pages_cover_every_log_oldest_first(any_site):
    tracked = {"metadata": {"track_id": "T-1"}}
    any_site.drain([*numbered(4, **tracked), message(metadata={"track_id": "T-2"})])
    (any_site.state / "signing.key").unlink()  # The way to a second log that every store has.
    any_site.cli("recover", "--accept")
    any_site.drain(numbered(3, **tracked))
    query = ["query-lineage", "--field", "track_id", "--value", "T-1", "--limit", 3]
    pages = [any_site.json(*query)]
    while pages[-1]["has_more"] and len(pages) < 5:
        pages.append(any_site.json(*query, "--after", pages[-1]["next"]))
    assert [[each["stream_sequence"] for each in page["records"]] for page in pages] == [[1, 2, 3], [4, 6, 7], [8]]
    assert len({each["record"].partition(":")[0] for each in pages[1]["records"]}) == 2
    assert [each["stream_sequence"] for each in any_site.records()] == list(range(1, 9))


def test_a_query_shows_a_body_only_when_asked_and_a_dry_run_shows_no_value(any_site):
    any_site.drain([message(b'{"fuel":1.10}', metadata={"track_id": "T-9001"})])
    query = ["query-lineage", "--field", "track_id", "--value", "T-9001", "--format", "json"]
    assert "fuel" not in any_site.cli(*query).stdout
    assert '{"fuel":1.10}' in any_site.cli(*query, "--include-payload").stdout.replace(" ", "").replace("\n", "")
    plan = any_site.cli(*query, "--dry-run")
    assert "T-9001" not in plan.stdout + plan.stderr


def test_reading_a_store_that_was_never_written_fails_and_makes_nothing(any_site):
    any_site.cli("test-sink")
    for command in "export", "verify":
        any_site.cli(command, code=1)
    assert not any_site.exists()


@pytest.mark.parametrize("harm", ["edit", "delete", "insert", "truncate"])
def test_verify_catches_tampering(any_site, harm):
    any_site.configure(delivery={"batch_size": 3})
    any_site.drain(numbered(10))
    with open_store(any_site.config) as store:
        assert verify(store).ok
    arguments = {"edit": (5, b'{"n":4}', b'{"n":7}'), "delete": (5,), "insert": (5, 99), "truncate": (5,)}[harm]
    getattr(any_site, harm)(*arguments)
    assert any_site.json("verify", code=1)["faults"]
