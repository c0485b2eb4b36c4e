"""What a store does for a message does not depend on the order of times, or on the width of a jump in sequence."""

from collections import Counter

import pytest

from nats_sinks.accounting.stored import Stored
from nats_sinks.common import ranges
from nats_sinks.records.record import Record
from nats_sinks.store.plugins import open_store
from nats_sinks_file import index, segments
from tests.audit.offline import tracked
from tests.evidence.helpers import WITHOUT_ORACLE, admitted, ask
from tests.identity.helpers import drain

JUMP = 10**9


@pytest.fixture
def calls(monkeypatch):
    """Counts the lines parsed, the lookups in a file store's index, and accounting's questions to any store."""
    counts = Counter()

    def count(owner, name, what):
        real = getattr(owner, name)

        def counting(*arguments, **keywords):
            counts[what] += 1
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counting)

    count(segments, "decode_entry", "lines")
    count(Record, "parse", "lines")
    count(index.Index, "blocks", "lookups")
    count(Stored, "between", "questions")
    return counts


@WITHOUT_ORACLE
def test_times_out_of_order_make_the_store_read_nothing(any_site, calls):
    records = admitted(any_site.config, tracked(60))
    for at in 4, 19:  # Within a batch, and across two.
        one, other = records[at : at + 2]
        one.jetstream_at_ns, other.jetstream_at_ns = other.jetstream_at_ns, one.jetstream_at_ns
    for record in records[30:]:  # The server's clock steps back.
        record.jetstream_at_ns -= 3600 * 10**9
    with open_store(any_site.config) as store:
        store.start()
        store.write_batch(records[:1])
        calls.clear()
        for batch in records[1:20], records[20:30], *([each] for each in records[30:]):
            assert not store.write_batch(batch)
        assert not calls
        assert [each.redelivered for each in store.write_batch(records).values()] == [True] * 60


@WITHOUT_ORACLE
def test_a_purge_costs_the_same_however_far_it_jumps(any_site, calls):
    site = any_site
    drain(site, tracked(600))
    site.api("STREAM.PURGE.EVENTS", {"seq": JUMP})
    calls.clear()
    drain(site, tracked(5, 601))
    assert calls["questions"] < 10 and calls["lookups"] < 200
    assert [each["sequences"] for each in site.notices("gap")] == [[[601, JUMP - 1]]]
    with open_store(site.config) as store:
        calls.clear()
        assert not list(store.storage.arrivals("EVENTS", 1000, JUMP - 1000))
        assert not calls["lines"]
        found = ranges.from_numbers(each.sequence for each in store.storage.arrivals("EVENTS", 1, 2 * JUMP))
        assert found == [(1, 600), (JUMP, JUMP + 4)]
    assert ask(site, "verify")["records"] == 605


def test_sparse_sequences_cost_no_more_than_reading_their_records(offline, calls):
    sequences = range(1, JUMP, JUMP // 2000)
    records = offline.admit(tracked(len(sequences)))
    for record, sequence in zip(records, sequences, strict=True):
        record.stream_sequence = sequence
    with offline.started() as store:
        store.write_batch(records)
        calls.clear()
        assert [each.sequence for each in store.storage.arrivals("EVENTS", 1, JUMP)] == list(sequences)
    assert calls["lookups"] < 100
    assert offline.verified().faults == []
