import random
from itertools import chain

import pytest

from nats_sinks.errors import IntegrityError
from nats_sinks.records.batch import Batch
from nats_sinks.records.record import decode_entry
from nats_sinks.store.destination import Verdict
from nats_sinks.store.plugins import open_store
from nats_sinks.store.reader import OnDamage
from nats_sinks.store.storage import Span
from tests.audit.offline import tracked
from tests.evidence.helpers import WITHOUT_ORACLE, admitted
from tests.support.site import message


def append(store, messages, start):
    records = admitted(store.config, messages, start)
    for record in records:
        record.log_index = record.stored_at_ns = 0
    return store.log.append(Batch.of(records, store.log.derive))


def test_append_returns_each_verdict_and_reference_and_the_commit(any_site):
    any_site.configure(sink={"idempotency": {"strategy": "message_id"}})
    messages = [message(b"1", id="a"), message(b"1", id="a"), message(b"2", id="a"), message(metadata="{")]
    with open_store(any_site.config) as store:
        store.start()
        first = append(store, messages, 1)
        assert {at: each.status for at, each in first.outcomes.items()} == {
            1: Verdict.DUPLICATE,
            2: Verdict.QUARANTINED,
            3: Verdict.QUARANTINED,
        }
        again = append(store, messages, 1)
        assert (again.refs, again.commit) == (first.refs, None)
        assert [again.outcomes[at].redelivered for at in range(4)] == [True] * 4
        mixed = append(store, [messages[3], message(b"new")], 4)
        assert (list(mixed.outcomes), mixed.refs[0]) == ([0], first.refs[3])
        with store.reader() as reader:
            stored = [decode_entry(reader.line(ref)).stream_sequence for ref in [*first.refs, mixed.refs[1]]]
            assert stored == [1, 2, 3, 4, 5]
            assert reader.heads == {mixed.refs[1].log: mixed.commit}
        assert first.commit.size == first.refs[3].index + 1


def _spans(chance, log, size):
    for _ in range(25):
        start = chance.randrange(size + 2)
        yield Span(log, start, start + chance.choice([0, 1, 1, 2, 64, 256, chance.randrange(size), 10**6]))


@WITHOUT_ORACLE
@pytest.mark.parametrize("seed", range(3))
def test_a_reader_gives_exactly_the_stored_lines_and_never_an_edited_one(any_site, seed):
    site, chance, count = any_site, random.Random(seed), 0
    if "directory" in site.settings["sink"]:
        site.configure(sink={"segment_bytes": chance.choice([1, 50_000, 2**26])})
    with open_store(site.config) as store:
        store.start()
        while count < 900:
            size = chance.choice([1, 1, 2, 63, 64, 65, 255, 256, 257, chance.randrange(1, 600)])
            append(store, tracked(size, count + 1), count + 1)
            count += size
    with open_store(site.config) as store, store.reader() as reader:
        [log] = reader.heads
        stored = [line for batch in store.storage.batches(log) for line in batch.lines]
        assert [getattr(decode_entry(line), "stream_sequence", 0) for line in stored[-count:]] == [*range(1, count + 1)]
        for span in _spans(chance, log, len(stored)):
            assert list(chain(*reader.read(span))) == stored[span.start : span.stop]
            assert list(chain(*reader.scan(*span))) == stored[span.start : span.stop]

    sequence = chance.randrange(1, count + 1)
    site.edit(sequence, b'{"n":%d}' % sequence, b'{"x":%d}' % sequence)
    edited = len(stored) - count + sequence - 1
    with open_store(site.config) as store:
        for span in [Span(log, edited, edited + 1), *_spans(chance, log, len(stored))]:
            for use_index in True, False:
                reader = store.reader(OnDamage.SKIP)
                lines = list(chain(*(reader.read(span) if use_index else reader.scan(*span))))
                wanted = stored[span.start : span.stop]
                assert set(lines) <= set(wanted) - {stored[edited]}
                if lines != wanted:
                    with pytest.raises(IntegrityError):
                        reader.finish()
