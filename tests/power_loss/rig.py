"""Runs a file store on the model disk, and checks what a restart makes of each power cut."""

from contextlib import suppress
from copy import copy
from typing import NamedTuple

from nats_sinks.audit.verify import verify
from nats_sinks.errors import StoreUnavailable
from nats_sinks.records.record import Notice, Record, decode_entry
from nats_sinks.store.plugins import open_store
from nats_sinks_file.segment_file import SegmentFile
from tests.audit.offline import OfflineSite, tracked
from tests.power_loss.disk import Killed, restore
from tests.retention.helpers import apply_directly, doomed, expire

MESSAGES = [*tracked(1), *doomed(2), *tracked(3, 4)]
DOOMED = {2, 3}
INDEX_FATES = ("absent", "stale", "current", "cut", "holed")


class Promised(NamedTuple):
    stored: frozenset = frozenset()
    """The sequences whose write returned."""
    erased: bool = False
    """Retention said that it was done."""
    secret: bool = False
    """A file in the state directory, such as the digest key, was said to be there."""


class Rig:
    def __init__(self, directory, **sink):
        self.root = directory / "disk"
        self.root.mkdir()
        # Each has its own parent, so that no sync covers another by luck.
        self.directory, state, key = self.root / "a/store", self.root / "b/state", self.root / "c/signing.key"
        site = OfflineSite(directory)
        site.configure(
            sink={"directory": str(self.directory), **sink},
            ledger={"state_directory": str(state), "key_file": str(key)},
        )
        expire(site)
        self.config, self._records = site.config, site.admit(MESSAGES)
        self.promised, self.may_erase = Promised(), False
        self._store = None

    # Steps. Each can be tried again after a fault, as the daemon or an operator would.

    def start(self):
        self._store = self._store or open_store(self.config)
        self._store.start()

    def stop(self):
        store, self._store = self._store, None
        if store:
            store.stop()

    def write(self, *sequences):
        if not self._store:
            self.start()
        records = [copy(self._records[each - 1]) for each in sequences]
        self._store.write_batch(records)
        self.promised = self.promised._replace(stored=self.promised.stored | {*sequences})

    def keep_secret(self):
        open_store(self.config).state.ensure_file("secret", b"secret")
        self.promised = self.promised._replace(secret=True)

    def rotate_key(self):
        open_store(self.config).state.rotate_signer()

    def apply_retention(self):
        self.may_erase = True
        assert apply_directly(self.config).ok
        self.promised = self.promised._replace(erased=True)

    def archive(self):
        with open_store(self.config) as store:
            assert store.log.archive().left == 0

    def tear(self, *sequences):
        """Leave an unfinished batch at the end of the log."""
        lines = b"\n".join(self._records[each - 1].line() for each in sequences)
        with max(self.directory.glob("*.jsonl")).open("ab") as segment:
            segment.write(lines[:-40])

    def run(self, disk, steps):
        with disk.mounted():
            for name, *arguments in steps:
                disk.promised = self.promised
                try:
                    getattr(self, name)(*arguments)
                except StoreUnavailable, OSError, Killed:
                    if disk.dead:
                        with suppress(Killed):
                            self.stop()
                        disk.dead = False
                    getattr(self, name)(*arguments)
                disk.promised = self.promised
                disk.note(f"after {name}")

    # After the power cut

    def check(self, moment, image, random):
        restore(self.root, image)
        if moment.promised.erased:
            assert not [path.name for path in self.root.rglob("*") if b"doomed" in _content(path)], "erased, but back"
        if moment.indexes and self.directory.exists():
            _leave_index(moment.indexes, random)
        with open_store(self.config) as store:
            store.start()
            held = self._held(store)
            assert moment.promised.stored <= set(held), "an acknowledged message is lost"
            if moment.promised.secret:
                assert _content(store.state.directory / "secret") == b"secret", "a key is lost"
            store.write_batch(list(map(copy, self._records)))
        with open_store(self.config) as store:
            assert sorted(held := self._held(store)) == list(range(1, len(MESSAGES) + 1))
            found = [record.stream_sequence for _, record in store.reader().find("subject", "events.test")]
            assert sorted(found) == sorted(set(held) - DOOMED)
            result = verify(store)
        assert (result.faults, result.discontinuities) == ([], [])
        assert not list(self.directory.rglob("*.partial")) + list(self.directory.glob("*.erasing"))

    def _held(self, store):
        lines = [line for log in store.storage.logs() for batch in store.storage.batches(log) for line in batch.lines]
        entries = [entry for entry in map(decode_entry, lines) if not isinstance(entry, Notice)]
        assert None not in entries, "a line is damaged"
        for entry in entries:
            if isinstance(entry, Record):
                wire = entry.delivery()
                assert (wire.subject, wire.headers, wire.body) == tuple(MESSAGES[entry.stream_sequence - 1])
            else:
                assert self.may_erase and entry.stream_sequence in DOOMED
        return [entry.stream_sequence for entry in entries]


def _content(path):
    if path.suffix == ".zst":
        with SegmentFile(path) as file:
            return file.read()
    return path.read_bytes() if path.is_file() else b""


def _leave_index(versions, random):
    fate = random.choice(INDEX_FATES)
    path, data = random.choice(versions) if fate == "stale" else versions[-1]
    at = random.randrange(0, len(data) + 1, 512)
    if fate == "cut":
        data = data[:at]
    elif fate == "holed":
        data = data[:at] + bytes(len(data[at : at + 512])) + data[at + 512 :]
    if fate != "absent":
        path.write_bytes(data)
