"""A log's index: which blocks of entries may hold a value. It is a cache, and holds hashes, never values.

A block is 256 entries, and a run is 256 blocks. Each run has 64 buckets of postings, one SQLite row each.
A posting is one 32-bit word: 24 bits of the value's hash, then its block. That costs a fifth of a B-tree
row to write. Each row has a checksum, so a damaged or missing one widens a search and hides nothing.

It also keeps the Merkle root of each block, with which a reader checks a block without reading its whole batch.
"""

import sqlite3
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import compress, groupby
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import msgspec

from nats_sinks.common import ranges
from nats_sinks.ledger.tree import HASH_SIZE
from nats_sinks.records.record import Entry, Notice, Record
from nats_sinks.store.storage import Subtrees
from nats_sinks_file import block_times, catalogue
from nats_sinks_file.segments import LogFiles

BLOCK_HEIGHT = 8
BLOCK = 2**BLOCK_HEIGHT
RUN_BLOCKS = 256
RUN = BLOCK * RUN_BLOCKS
BUCKETS = 64
SEQUENCE_GROUP = 256
"""Deliveries are indexed by groups of sequences, which costs one posting a block instead of one a message."""

KEY_SEPARATOR = "\0"

REBUILD_ADVICE = "`nats-sink recover CONFIG` rebuilds it"

_MAX_STRETCHES = 48
_JUMP = 2**20
"""Sequences that are further apart than this, as after a purge, go in stretches of their own."""
_MAX_GROUPS = 2**12
"""Looking up more groups than this costs more than reading their runs."""

VERSION = 6
SCHEMA = f"""
CREATE TABLE progress (id INTEGER PRIMARY KEY, size INTEGER NOT NULL, json BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE postings (id INTEGER PRIMARY KEY, words BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE claims (identity TEXT PRIMARY KEY, entry INTEGER NOT NULL, content TEXT) WITHOUT ROWID;
CREATE TABLE removals (claims INTEGER NOT NULL);
INSERT INTO removals VALUES (0);
CREATE TRIGGER count_removals AFTER DELETE ON claims BEGIN UPDATE removals SET claims = claims + 1; END;
CREATE TABLE subtrees (stop INTEGER PRIMARY KEY, start INTEGER NOT NULL, roots BLOB NOT NULL);
{catalogue.SCHEMA}
{block_times.SCHEMA}
PRAGMA user_version = {VERSION};
"""

Buckets = list["array[int]"]


class Stretch(NamedTuple):
    """Some runs, and the range of one stream's sequences in them."""

    first_run: int
    last_run: int
    lowest: int
    highest: int

    def joined(self, later: Stretch) -> Stretch:
        lowest, highest = min(self.lowest, later.lowest), max(self.highest, later.highest)
        return Stretch(min(self.first_run, later.first_run), later.last_run, lowest, highest)

    def is_near(self, other: Stretch) -> bool:
        return other.lowest <= self.highest + _JUMP and self.lowest <= other.highest + _JUMP


class Progress(msgspec.Struct):
    """How much of the log the index covers, and which of its runs a search can leave out."""

    size: int = 0
    root: bytes = b""
    claims: int = 0
    claims_removed: int = 0
    statuses: dict[str, int] = {}
    newest_ns: int = -1
    """The latest JetStream time of any message."""
    sequences: dict[str, list[Stretch]] = {}
    """By stream. Stretches are the longer the older they are, so there are few."""
    notices: dict[str, list[ranges.Range]] = {}
    """By kind, the runs that have one."""

    def count(self, statuses: Mapping[str, int]) -> None:
        for status, change in statuses.items():
            self.statuses[status] = self.statuses.get(status, 0) + change

    def note_messages(self, block: int, streams: list[str], times: list[int], sequences: list[int]) -> None:
        self.newest_ns, run = max(self.newest_ns, max(times, default=-1)), block // RUN_BLOCKS
        distinct = set(streams)
        for stream in distinct:
            own = sequences if len(distinct) == 1 else list(compress(sequences, map(stream.__eq__, streams)))
            stretches = self.sequences.setdefault(stream, [])
            for lowest, highest in _between_jumps(own):
                new = Stretch(run, run, lowest, highest)
                if stretches and stretches[-1].last_run == run and stretches[-1].is_near(new):
                    new = stretches.pop().joined(new)
                stretches.append(new)
                if len(stretches) > _MAX_STRETCHES:
                    _join_two(stretches)

    def highest_sequence(self, stream: str) -> int:
        return max((each.highest for each in self.sequences.get(stream, ())), default=0)

    def note_entries(self, block: int, entries: Sequence[Entry]) -> None:
        messages = [entry for entry in entries if not isinstance(entry, Notice)]
        self.note_messages(
            block,
            [each.stream for each in messages],
            [each.jetstream_at_ns for each in messages],
            [each.stream_sequence for each in messages],
        )
        run = block // RUN_BLOCKS
        for kind in {entry.kind for entry in entries if isinstance(entry, Notice)}:
            self.notices[kind] = ranges.merge([*self.notices.get(kind, ()), (run, run)])

    def covers(self, block: int, entries: Sequence[Entry]) -> bool:
        """Say whether a search for any of a block's entries would look at its run."""
        needed, run = Progress(), block // RUN_BLOCKS
        needed.note_entries(block, entries)
        for stream, stretches in needed.sequences.items():
            here = (each for each in self.sequences.get(stream, ()) if each.first_run <= run <= each.last_run)
            for first, last in ranges.without(map(_span, stretches), map(_span, here)):
                messages = (each for each in entries if not isinstance(each, Notice) and each.stream == stream)
                if any(first <= each.stream_sequence <= last for each in messages):
                    return False
        return needed.newest_ns <= self.newest_ns and all(
            ranges.within([(run, run)], self.notices.get(kind, ())) for kind in needed.notices
        )


def _span(stretch: Stretch) -> ranges.Range:
    return stretch.lowest, stretch.highest


def _between_jumps(sequences: list[int]) -> list[ranges.Range]:
    lowest, highest = min(sequences), max(sequences)
    if highest - lowest <= _JUMP:
        return [(lowest, highest)]
    return [(first, last - _JUMP) for first, last in ranges.merge((each, each + _JUMP) for each in sequences)]


def _join_two(stretches: list[Stretch]) -> None:
    """Join the neighbours that are shortest for their age."""

    def length_for_age(at: int) -> float:
        first, last = stretches[at].first_run, stretches[at + 1].last_run
        return (last - first + 1) / (stretches[-1].last_run - last + 1)

    at = min(range(len(stretches) - 1), key=length_for_age)
    stretches[at : at + 2] = [stretches[at].joined(stretches[at + 1])]


def index_path(directory: Path, log: str) -> Path:
    return directory / f"{log}.index.sqlite"


def notice_key(kind: str) -> str:
    return f"notice {kind}"


def delivery_key(stream: str, group: int) -> str:
    return f"delivery {stream} {group}"


def checksum(row: int, data: bytes, size: int) -> int:
    """Covers the row's place and how much of its run it indexes, so that a stale row fails too."""
    return crc32(data, crc32(b"%d %d" % (row, min(size, (row // BUCKETS + 1) * RUN))))


def _hash(key: str) -> int:
    """Keys travel joined, so one that holds the separator is posted in parts. The first will do for finding it."""
    return crc32(key.partition(KEY_SEPARATOR)[0].encode())


def lookup_keys(record: Record) -> str:
    """Return every value that the record can be found by, in one string."""
    keys = [record.subject, record.message_id or "", *record.lineage.values()]
    if record.links or record.reason or record.replay_of:
        keys += [value for values in (record.links or {}).values() for value in values]
        keys += [value for _, value in record.marks()]
    return KEY_SEPARATOR.join(keys)


def _keys_of(entry: Entry) -> str:
    if type(entry) is Record:
        return lookup_keys(entry)
    return notice_key(entry.kind) if type(entry) is Notice else ""


def claims_of(entries: Iterable[Entry]) -> list[tuple[str, int, str | None]]:
    """Only stored records hold an identity."""
    holders = [entry for entry in entries if type(entry) is Record and entry.identities and entry.status == "stored"]
    return [(identity, entry.log_index, entry.content) for entry in holders for identity in entry.identities]


def by_block(entries: Iterable[Entry]) -> Iterator[tuple[int, list[Entry]]]:
    return ((block, list(group)) for block, group in groupby(entries, lambda entry: entry.log_index // BLOCK))


def empty_buckets() -> Buckets:
    return [array("I") for _ in range(BUCKETS)]


def post_entries(buckets: Buckets, block: int, entries: Iterable[Entry]) -> None:
    entries = list(entries)
    # A tombstone must add no posting that its record lacked: an index from before the erasure would fail `verify`.
    keys = list(filter(None, map(_keys_of, entries)))
    post(
        buckets, block, keys, [(each.stream, each.stream_sequence) for each in entries if not isinstance(each, Notice)]
    )


def post(buckets: Buckets, block: int, keys: list[str], messages: Iterable[tuple[str, int]]) -> None:
    """Add a block's keys, and its messages by stream and sequence. The reader checks a key's field on the record."""
    groups = {(stream, sequence // SEQUENCE_GROUP) for stream, sequence in messages}
    joined = KEY_SEPARATOR.join([*keys, *(delivery_key(*group) for group in groups)]).encode()
    place = block % RUN_BLOCKS
    for digest in map(crc32, set(joined.split(KEY_SEPARATOR.encode()))):
        buckets[digest & 63].append(digest & 0xFFFFFF00 | place)


@contextmanager
def garbled_text() -> Iterator[None]:
    """SQLite's errors quote a damaged schema, and Python then fails to decode the error."""
    try:
        yield
    except UnicodeDecodeError:
        raise sqlite3.DatabaseError("its schema is damaged") from None


def postings_of(files: LogFiles, blocks: Iterable[int]) -> Buckets:
    """From the segments as they are now."""
    buckets = empty_buckets()
    for block in blocks:
        post_entries(buckets, block, files.entries(block * BLOCK, (block + 1) * BLOCK))
    return buckets


class Index:
    """Reads an index. Any method may raise sqlite3.Error."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection
        self.catalogue = catalogue.Catalogue(connection)
        self.times = block_times.BlockTimes(connection)

    @staticmethod
    @contextmanager
    def open(path: Path) -> Iterator[Index]:
        connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, isolation_level=None)
        with closing(connection), garbled_text():
            yield Index(connection)

    def close(self) -> None:
        self._db.close()

    @garbled_text()
    def progress(self) -> Progress:
        row = self._db.execute("SELECT CAST(json AS BLOB), checksum FROM progress").fetchone()
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version != VERSION or row is None or crc32(row[0] or b"") != row[1]:
            raise sqlite3.DatabaseError("it has another version, or its progress row is damaged")
        return msgspec.json.decode(row[0], type=Progress)

    @garbled_text()
    def words(self, run: int, bucket: int) -> bytes | None:
        """None if the row is missing or damaged."""
        row = run * BUCKETS + bucket
        # One statement, so that the row and the progress are of the same commit.
        query = "SELECT CAST(words AS BLOB), postings.checksum, size FROM postings, progress WHERE postings.id = ?"
        words, expected, size = self._db.execute(query, (row,)).fetchone() or (None, 0, 0)
        return words if words is not None and type(size) is int and checksum(row, words, size) == expected else None

    def blocks(self, key: str, start: int, stop: int) -> Iterator[int]:
        """In order, the blocks that may hold `key`, over the entries from `start` up to `stop`."""
        digest = _hash(key)
        for run in range(start // RUN, -(-stop // RUN) if start < stop else 0):
            words = self.words(run, digest % BUCKETS)
            places = range(RUN_BLOCKS) if words is None else _places(words, digest)
            blocks = (run * RUN_BLOCKS + place for place in places)
            yield from (block for block in blocks if start < (block + 1) * BLOCK and block * BLOCK < stop)

    def notice_blocks(self, progress: Progress, kind: str, start: int, stop: int) -> Iterator[int]:
        """Do as `blocks`, but read only the runs that have a notice of this kind."""
        for first, last in progress.notices.get(kind, ()):
            yield from self.blocks(notice_key(kind), max(start, first * RUN), min(stop, (last + 1) * RUN))

    def delivery_blocks(self, progress: Progress, stream: str, first: int, last: int) -> Iterator[int]:
        """Yield the blocks that may hold any of these sequences. It reads only the runs whose range has any."""
        for each in progress.sequences.get(stream, ()):
            if (lowest := max(first, each.lowest)) > (highest := min(last, each.highest)):
                continue
            start, stop = each.first_run * RUN, min(progress.size, (each.last_run + 1) * RUN)
            groups = range(lowest // SEQUENCE_GROUP, highest // SEQUENCE_GROUP + 1)
            if len(groups) > _MAX_GROUPS:
                yield from range(start // BLOCK, -(-stop // BLOCK))
            else:
                for group in groups:
                    yield from self.blocks(delivery_key(stream, group), start, stop)

    @garbled_text()
    def subtrees(self, index: int) -> Subtrees | None:
        query = "SELECT start, stop, CAST(roots AS BLOB) FROM subtrees WHERE stop > ? ORDER BY stop LIMIT 1"
        match self._db.execute(query, (index,)).fetchone():
            case (int(start), int(stop), bytes(roots)) if 0 <= start <= index:
                return Subtrees(start, stop, [roots[at : at + HASH_SIZE] for at in range(0, len(roots), HASH_SIZE)])
        return None

    @garbled_text()
    def claims(self, identities: Sequence[str]) -> list[tuple[str, int, str | None]]:
        query = "SELECT identity, entry, content FROM json_each(?) CROSS JOIN claims ON identity = value"
        return self._db.execute(query, (msgspec.json.encode(identities).decode(),)).fetchall()


def _places(words: bytes, digest: int) -> list[int]:
    """Words are little-endian, so a match of the hash's three bytes follows the block's byte."""
    wanted, places, at = (digest >> 8).to_bytes(3, "little"), set(), 0
    while (at := words.find(wanted, at + 1)) > 0:
        if at % 4 == 1:
            places.add(words[at - 1])
    return sorted(places)
