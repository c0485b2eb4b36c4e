"""Each target takes any bytes, and raises only if the product is wrong. `SEEDS` has sound input for each."""

import json
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from nats_sinks.admission.admit import Admission
from nats_sinks.audit.bundle import Bundle, Growth, Inclusion, check_bundle, parse_bundle
from nats_sinks.common.strictjson import encode
from nats_sinks.common.times import format_time, parse_age, parse_duration, parse_time
from nats_sinks.config.load import config_from
from nats_sinks.jetstream.framing import Framer
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.ledger.note import Checkpoint, Signer, Verifier, verify_note
from nats_sinks.ledger.proofs import Proof
from nats_sinks.ledger.tree import Tree, leaf_hashes
from nats_sinks.records.batch import stamped
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import Notice, Record, Ref, Tombstone, decode_entry
from nats_sinks_file.folder import Folder, segment_at
from nats_sinks_file.recovery import read_tail
from nats_sinks_file.segments import COMMIT_PREFIX, LogFiles
from tests.fuzz import given, kept
from tests.support.admit import MINIMAL

LOG = "0001-0123456789ab"
SIGNER = Signer("fuzz", bytes(32))
TRUSTED = [SIGNER.verifier]
LINES = [encode(Notice(index, "gap", 1, {"count": index})) for index in range(2)]
LEAVES = leaf_hashes(LINES)
COMMITS = [Commit.sign(LOG, Tree().extended(LEAVES[:size]), LEAVES[size - 1 : size], SIGNER) for size in (1, 2)]
NOTES = [commit.checkpoint for commit in COMMITS]
PROOF = Proof(0, [LEAVES[1]], NOTES[1]).text()
BUNDLE = Bundle([Inclusion(LINES[0].decode(), PROOF)], [Growth(*NOTES, [LEAVES[1]])])
PARTS = b"\n--\n"


def _frames(pieces):
    framer, found = Framer("S", "C"), ([], [], [], [])
    try:
        for piece in pieces:
            for kind, more in zip(found, framer.feed(piece, 1), strict=True):
                kind += more
    except ValueError:
        return None
    return found


def framing(data):
    """How the socket splits the bytes changes nothing, and a delivery has only bytes that were sent."""
    if re.search(rb"(MSG |\$JS\.ACK\.)[^ ]*\r\n", data):
        return  # No subject has a line end, and looking for one would cost 0.2 microseconds a message.
    whole = _frames([data])
    for step in 1, 13:
        assert _frames(data[at : at + step] for at in range(0, len(data), step)) == whole
    for delivery in whole[0] if whole else ():
        assert delivery.headers + delivery.body in data


@cache
def _admission():
    return Admission(config_from(MINIMAL | {"sink": MINIMAL["sink"] | {"idempotency": {"strategy": "fingerprint"}}}))


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def _round_trip(subject, headers, body):
    delivery = Delivery(subject, headers, body, "S", 1, 1, "C", 1, 1)
    record = _admission().admit(delivery)
    (line,) = stamped([record.line()], 5, 7)
    record.log_index, record.stored_at_ns = 5, 7
    assert line == record.line()
    assert not re.search(b"[\0\r\n]", line)
    assert json.loads(line.decode(), parse_constant=_refuse, parse_int=str)["status"] in ("stored", "quarantined")
    read = decode_entry(line)
    assert read.delivery() == delivery
    assert read.envelope().lineage == record.lineage


def admission(data):
    """Any subject, headers and body get a verdict, and come back exactly from one line that another parser reads."""
    _round_trip(*[*data.split(PARTS, 2), b"", b""][:3])


def bodies(data):
    _round_trip(b"a", b"", data)


def events(data):
    """CloudEvents in either mode and trace context fill fields or set flags, and the message stays exact."""
    headers, _, body = data.partition(PARTS)
    _round_trip(b"a", b"NATS/1.0\r\n%b\r\n\r\n" % headers, body)


def records(data):
    """A line is damaged or an entry, and an entry survives being written again."""
    if (entry := decode_entry(data)) is not None:
        assert encode(decode_entry(encode(entry))) == encode(entry)


def commits(data):
    """A commit line has one spelling, and verifies only with a size and a tree that were signed."""
    if commit := decode_commit(data):
        assert encode(commit) == data
        try:
            commit.verify(LOG, TRUSTED)
        except ValueError:
            return
        assert commit.tree() in [each.tree() for each in COMMITS]


@cache
def _scratch():
    return tempfile.TemporaryDirectory()


def segments(data):
    """Reading forwards drops no byte, reading backwards agrees with it, and recovery cuts only after a commit."""
    segment = segment_at(Path(_scratch().name), LOG, 0)
    segment.path.write_bytes(data)
    files = LogFiles(Folder(segment.path.parent), LOG)
    batches = list(files.batches())
    lines = [line for batch in batches for line in [*batch.lines, batch.commit] if line is not None]
    assert b"\n".join(lines) + b"\n" * data.endswith(b"\n") == data
    # A commit on the first line would sign nothing.
    sound = [decode_commit(batch.commit or b"") for batch in batches[data.startswith(COMMIT_PREFIX) :]]
    assert files.commit_before() == next(filter(None, reversed(sound)), None)
    assert all(line in data for line in files.lines(1, 3))
    tail = read_tail(segment, 0)
    assert 0 <= tail.batch_start <= tail.end <= tail.size == len(data)
    assert tail.head is None or data[: tail.end].endswith(b"\n" + encode(tail.head) + b"\n")


def notes(data):
    """Only ValueError, keys have one spelling, and only what was signed verifies."""
    text = data.decode(errors="replace")
    with suppress(ValueError):
        assert text.startswith(Checkpoint.parse(text).text())
    with suppress(ValueError):
        assert str(Verifier.parse(text)) == text.strip()
    with suppress(ValueError):
        assert Signer.parse(text).secret_text() == text.strip()
    try:
        verify_note(text, TRUSTED)
    except ValueError:
        return
    assert Checkpoint.parse(text) in map(Checkpoint.parse, NOTES)


def proofs(data):
    """A proof has one spelling, and a bundle that passes claims only what was signed."""
    text = data.decode(errors="replace")
    with suppress(ValueError):
        assert Proof.parse(text).text() == text
    try:
        check_bundle(bundle := parse_bundle(text), TRUSTED)
    except ValueError:
        return
    assert all(item.entry.encode() in LINES for item in bundle.entries)


def times(data):
    """Only ValueError, and a time fits 64 bits and survives being shown."""
    text = data.decode(errors="replace")
    with suppress(ValueError):
        assert parse_age(text) >= 0
        assert parse_duration(text) == parse_age(text)
    try:
        nanoseconds = parse_time(text)
    except ValueError:
        return
    assert -(2**63) <= nanoseconds < 2**63
    shown = format_time(nanoseconds, "microseconds")
    if "1678" <= shown < "2262":  # A zone can carry a time over either end.
        assert parse_time(shown) == nanoseconds // 1000 * 1000


def _profile_examples():
    for path in sorted(Path(__file__).parents[2].glob("profiles/*/*.json")):
        example = json.loads(path.read_text())["x-custody"]["example"]
        metadata = b"NATS/1.0\r\nNats-Sinks-Mission-Metadata: %b\r\n\r\n" % encode(example["metadata"])
        yield PARTS.join([b"events.a", metadata, encode(example.get("body", {}))])


_HEADERS = (
    b"NATS/1.0\r\nNats-Msg-Id: a\r\nNats-Sinks-Labels: a;b\r\nNats-Time-Stamp: 2024-01-02T03:04:05.123456789Z\r\n"
    b'Nats-Sinks-Mission-Metadata: {"track_id":1,"correlation":{"track_id":"\\u00e5"},"a":[1.10,1e9]}\r\n'
    b'Nats-Sinks-Security-Labels: {"owner":"a","releasability":["b"]}\r\nce-id: %41\r\nce-source: b\r\n'
    b"traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01\r\n\r\n"
)
_TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
_EVENT = encode({"id": "a", "source": "/b", "time": "2027-01-27T00:53:20Z", "causationid": 7, "traceparent": _TRACE})
_EVENT_HEADERS = (
    'ce-id: "a\\"%C3%A5"\r\nce-source: %2Fb\r\nce-time: 2027-01-27T00%3A53%3A20Z\r\nce-correlationid: c\r\n'
    f"ce-traceparent: {_TRACE}\r\ntraceparent: 01{_TRACE[2:]}-more\r\nNats-Sequence: 1\r\nNats-Time-Stamp: 1801011200"
).encode()
_RECORD: Record = msgspec.structs.replace(
    _admission().admit(Delivery(b"a.\xff", _HEADERS, b' {"a":\n1}', "S", 1, 1, "C", 1, 1)), salt=bytes(16)
)

SEEDS = {
    framing: [
        b"MSG a p0 $JS.ACK.S.C.1.2.3.4.0 2\r\n{}\r\nPING\r\nMSG a 1 b 1\r\nx\r\n",
        b"HMSG a p1 $JS.ACK.hub.H.S.C.1.2.3.4.0.x 12 14\r\nNATS/1.0\r\n\r\n{}\r\n",
        b"HMSG _INBOX.x p0  16 16\r\nNATS/1.0 404\r\n\r\n\r\n",
    ],
    admission: [PARTS.join([b"events.a", _HEADERS, b"{}"]), *_profile_examples()],
    bodies: [b' {"a":\t[1.10,\r\n"\\ud83d\\ude00",null,-1e308]}\n', b"text \xc3\xa5", b"\xff\0", b"[" * 99 + b"]" * 99],
    records: [_RECORD.line(), LINES[0], encode(Tombstone(1, "erased", "S", 1, 1, False, LEAVES[0], Ref(LOG, 2)))],
    commits: list(map(encode, COMMITS)),
    segments: [b"\n".join([LINES[0], encode(COMMITS[0]), LINES[1], encode(COMMITS[1]), end]) for end in (b"", b"{")],
    notes: [text.encode() for text in (*NOTES, str(SIGNER.verifier), SIGNER.secret_text())],
    proofs: [PROOF.encode(), encode(BUNDLE)],
    times: [
        *(b"2024-01-02T03:04:05.123456789+01:30", b"2261-12-31 23:59z", b"1678W011T00,5", b"1801011200.5"),
        *(b"Wed, 27 Jan 2027 00:53:20 GMT", b"2027-01-27 00:53:20 +0000 UTC", b"1.5h", b"90 days", b"15m"),
    ],
    events: [
        _EVENT_HEADERS + PARTS + b"{}",
        b"Content-Type: application/cloudevents+json; charset=utf-8" + PARTS + _EVENT,
    ],
    **kept.seeds(),
    **given.seeds(),
}
TARGETS = {target.__name__: target for target in SEEDS}


def seeds_of(target):
    """Those that take time to make are a function."""
    return list(seeds() if callable(seeds := SEEDS[target]) else seeds)
