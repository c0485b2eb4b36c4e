"""A site without a server: messages go through Admission and the Store contract, so batches are exact."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

from nats_sinks.admission.admit import Admission
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.search import Search
from nats_sinks.audit.selection import Selection
from nats_sinks.audit.verify import verify
from nats_sinks.records.envelope import Delivery
from nats_sinks.store.plugins import open_store
from nats_sinks.store.reader import OnDamage
from tests.support.site import Site, message

EPOCH_NS = 1_700_000_000 * 10**9
"""2023-11-14T22:13:20Z. Message n reaches JetStream n seconds later."""
OPENING = 2
"""A new log begins with this many notices: its store, and its indexing rules. A file has them in one batch."""


def tracked(count, start=1):
    """Message n has the id m-n, and is on the track T-(n mod 3)."""
    numbers = range(start, start + count)
    return [message(b'{"n":%d}' % n, id=f"m-{n}", metadata={"track_id": f"T-{n % 3}"}) for n in numbers]


class OfflineSite(Site):
    def __init__(self, directory):
        super().__init__(SimpleNamespace(url="nats://127.0.0.1:1"), directory)
        self.sent = 0

    def open(self):
        return open_store(self.config)

    @contextmanager
    def started(self):
        with self.open() as store:
            store.start()
            yield store

    def admit(self, messages, start=None):
        """Records for the next stream sequences, or redeliveries from the sequence `start` on."""
        if start is None:
            start, self.sent = self.sent + 1, self.sent + len(messages)
        admit = Admission(self.config).admit
        return [
            admit(Delivery(*each, "EVENTS", n, EPOCH_NS + n * 10**9, "custody", n, EPOCH_NS + n * 10**9 + 1))
            for n, each in enumerate(messages, start)
        ]

    def write(self, *batches):
        with self.started() as store:
            for batch in batches:
                store.write_batch(self.admit(batch))

    def fill(self, *sizes):
        with self.started() as store:
            for size in sizes:
                store.write_batch(self.admit(tracked(size, self.sent + 1)))

    def verified(self):
        with self.open() as store:
            return verify(store)

    def found(self, field="subject", value="events.test"):
        with self.open() as store:
            return [record.stream_sequence for _, record in store.reader().find(field, value)]

    def notices(self, kind):
        with self.open() as store:
            return [notice.data for _, notice in store.reader().notices(kind)]

    def assert_holds_each_once(self, count):
        result = self.verified()
        assert (result.faults, result.records) == ([], count)
        assert sorted(self.found()) == list(range(1, count + 1))


def snapshot(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def all_rows(store):
    """What `export` writes."""
    with store.reader(OnDamage.SALVAGE) as reader:
        yield from Search(reader, ReaderKeys(store.config)).in_log_order(Selection())
