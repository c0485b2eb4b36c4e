"""Compares the stores, the bucket, the DLQ and the followers with what was published, and with the routes, rules and
holds of the time. It imports nothing of the product.

An erased record is judged by the line that an `http` follower got before it went.
"""

import io
import json
from array import array
from base64 import b64decode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple
from zlib import crc32

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from campaign.checker import Evidence, Findings, check
from campaign.full.marked import (
    BULK_STORE,
    BULK_SUBJECT,
    MARKED_STORES,
    ROUTE_SETS,
    Marked,
    MarkedMessages,
    is_bulk,
    marked,
)
from campaign.messages import MARK
from campaign.stored import RECORD, Record, Segments, Tables, decode_record, erased_by, unzstd

FAILURES = "lost", "doubled", "altered", "misjudged", "misrouted", "wrongly_erased", "not_erased", "not_followed"
_NEVER = 2**63

_Delivery = tuple[str, int]
"""A stream and a sequence."""


@dataclass
class Period:
    """When a daemon may have had a set of routes."""

    route_set: int
    start_ns: int
    end_ns: int = _NEVER


@dataclass
class Hold:
    """It was surely in force from when `hold add` said so until `hold release` was started."""

    track: str
    id: str = ""
    start_ns: int = _NEVER
    end_ns: int = _NEVER
    is_released: bool = False


class Outcome(NamedTuple):
    seed: int
    sequences: dict[str, array[int]]
    """By stream, and then by number."""
    periods: list[Period]
    holds: list[Hold]
    swept_ns: int
    """When the last `retention apply` began."""
    stores: dict[str, Segments | Tables]
    replicas: dict[str, Segments | Tables]
    objects: Iterable[bytes]
    """Every version that the bucket has of the stores that erase."""
    posted: dict[str, set[bytes]]
    """What the `http` follower of each store got."""
    letters: Iterable[bytes]
    receipts: Iterable[bytes]
    receipts_of: str
    public_key: str
    log: bytes


class _Lines(NamedTuple):
    each: Iterable[bytes]

    def lines(self) -> Iterable[bytes]:
        return self.each


def _delivery_of(line: bytes) -> _Delivery:
    record = decode_record(line)
    return record.stream, record.stream_sequence


class _Contents:
    """A small store, in memory."""

    def __init__(self, store: Segments | Tables) -> None:
        self.lines: list[bytes] = []
        others = {}
        for log, line in store.entries():
            if line.startswith(RECORD):
                self.lines.append(line)
            else:
                entry = json.loads(line)
                others[log, entry["log_index"]] = entry
        self.runs = sum("parts" in entry for entry in others.values())
        self.erased = [
            ((each.stream, each.sequence), others.get(each.receipt, {}).get("stored_at_ns", 0))
            for entry in others.values()
            for each in erased_by(entry)
        ]
        """Each with the time of its receipt."""


class Checker:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome, self._findings = outcome, Findings()
        self._lines: dict[str, list[bytes]] = {}
        """Of each store but the bulk one, with the erased records."""
        self._erased: set[_Delivery] = set()
        self._bulk_checksum = 0

    def examine(self) -> Findings:
        for name in MARKED_STORES:
            self._check_store(name)
        self._check_messages()
        if BULK_STORE in self._outcome.replicas:
            self._check_bulk_replica(self._outcome.replicas[BULK_STORE])
        self._check_bucket()
        self._check_letters()
        self._check_receipts()
        if MARK.search(self._outcome.log):
            self._findings.add("misrouted", "the daemon's log has a body")
        return self._findings

    def _check_store(self, name: str) -> None:
        outcome, findings = self._outcome, self._findings
        store, replica = _Contents(outcome.stores[name]), _Contents(outcome.replicas[name])
        if (sorted(store.lines), sorted(store.erased)) != (sorted(replica.lines), sorted(replica.erased)):
            findings.add("not_followed", f"the replica of {name} has other records or tombstones")
        posted = {_delivery_of(line): line for line in outcome.posted.get(name, ())}
        fates: list[tuple[bytes, int | None]] = [(line, None) for line in store.lines]
        for delivery, at_ns in store.erased:
            self._erased.add(delivery)
            if delivery in posted:
                fates.append((posted[delivery], at_ns))
            else:
                findings.add("wrongly_erased", f"{delivery} went from {name} before a follower had it")
        self._lines[name] = [line for line, _ in fates]
        for line in outcome.posted.get(name, set()).symmetric_difference(self._lines[name]):
            findings.add("not_followed", f"{name} and its http follower differ in {_delivery_of(line)}")
        for line, erased_ns in fates:
            self._check_record(name, decode_record(line), erased_ns)
        findings.counts["replicated"] += len(replica.lines) + len(replica.erased)
        findings.counts.update({f"in_{name}": len(fates), "erased": len(store.erased), "runs": store.runs})

    def _check_record(self, store: str, record: Record, erased_ns: int | None) -> None:
        what, mark = f"#{record.stream_sequence} of {record.stream} in {store}", MARK.search(bytes(record.payload))
        if not mark or is_bulk(record.stream, int(mark[1])):
            self._findings.add("misrouted", f"{what} is no marked message")
            return
        message = marked(record.stream, int(mark[1]))
        periods = (each for each in self._outcome.periods if each.start_ns <= record.stored_at_ns <= each.end_ns)
        if store not in {message.markings.store_under(ROUTE_SETS[each.route_set]) for each in periods}:
            self._findings.add("misrouted", f"{what} has {message.markings}")
        self._findings.counts["rerouted"] += store != message.markings.store_under(ROUTE_SETS[0])
        self._check_fate(what, message, record.stored_at_ns, erased_ns)

    def _check_fate(self, what: str, message: Marked, stored_ns: int, erased_ns: int | None) -> None:
        due_ns = stored_ns + message.keep_seconds * 10**9 if message.keep_seconds else _NEVER
        holds = [hold for hold in self._outcome.holds if hold.track == message.track]
        if erased_ns is not None:
            if erased_ns < due_ns:
                self._findings.add("wrongly_erased", f"{what} had not expired")
            elif any(hold.start_ns < erased_ns < hold.end_ns for hold in holds):
                self._findings.add("wrongly_erased", f"{what} was held")
        elif due_ns < self._outcome.swept_ns:
            if all(hold.is_released for hold in holds):
                self._findings.add("not_erased", f"{what} has expired, and no hold covers it")
            else:
                self._findings.counts["held"] += 1

    def _check_messages(self) -> None:
        outcome, findings = self._outcome, self._findings
        for stream, sequences in outcome.sequences.items():
            key = b'"stream":"%b"' % stream.encode()
            lines: Iterable[bytes] = [line for each in self._lines.values() for line in each if key in line]
            if BULK_SUBJECT.startswith(stream.lower()):
                lines = chain(lines, self._bulk_lines())
            # The stream still has each of these messages, so every loss is the daemon's.
            delivered = bytearray([1]) * len(sequences)
            evidence = Evidence(outcome.seed, stream, sequences, delivered, bytearray(), True, MarkedMessages)
            found = check(evidence, _Lines(lines))
            findings.counts.update(found.counts)
            findings.examples += found.examples

    def _check_bulk_replica(self, replica: Segments | Tables) -> None:
        checksum = 0
        for line in replica.lines():
            checksum = crc32(line, checksum)
        if checksum != self._bulk_checksum:
            self._findings.add("not_followed", f"the replica of {BULK_STORE} has other records")
        self._findings.counts["replicated"] += self._findings.counts[f"in_{BULK_STORE}"]

    def _bulk_lines(self) -> Iterator[bytes]:
        key, count = b'"subject":"%b"' % BULK_SUBJECT.encode(), 0
        for _, line in self._outcome.stores[BULK_STORE].entries():
            if line.startswith(RECORD):
                if key not in line:
                    self._findings.add("misrouted", f"{_delivery_of(line)} is in {BULK_STORE}")
                self._bulk_checksum, count = crc32(line, self._bulk_checksum), count + 1
                yield line
            else:
                for each in erased_by(json.loads(line)):
                    self._findings.add("wrongly_erased", f"{each[:2]} in {BULK_STORE} had not expired")
        self._findings.counts[f"in_{BULK_STORE}"] = count

    def _check_bucket(self) -> None:
        for content in self._outcome.objects:
            self._findings.counts["objects"] += 1
            for line in unzstd(io.BytesIO(content)):
                if line.startswith(RECORD) and _delivery_of(line) in self._erased:
                    self._findings.add("not_erased", f"the bucket still has {_delivery_of(line)}")

    def _records(self, store: str, status: str | None = None) -> dict[_Delivery, Record]:
        records = map(decode_record, self._lines[store])
        return {(each.stream, each.stream_sequence): each for each in records if status in (None, each.status)}

    def _check_letters(self) -> None:
        rejected, sent = self._records("default", "quarantined"), set()
        for letter in map(json.loads, self._outcome.letters):
            sent.add(delivery := (letter["stream"], letter["stream_sequence"]))
            if delivery not in rejected:
                self._findings.add("misrouted", f"the DLQ has {delivery}, which default did not reject")
            elif b64decode(letter["payload_base64"]) != rejected[delivery].wire()[2]:
                self._findings.add("altered", f"the letter of {delivery} has another body")
        for delivery in rejected.keys() - sent:
            self._findings.add("not_followed", f"{delivery} has no dead letter")
        self._findings.counts["letters"] = len(sent)

    def _check_receipts(self) -> None:
        records, sent = self._records(self._outcome.receipts_of), set()
        key = Ed25519PublicKey.from_public_bytes(b64decode(self._outcome.public_key.strip().split("+", 2)[2])[1:])
        for message in self._outcome.receipts:
            receipt: dict[str, Any] = json.loads(message)
            sent.add(delivery := (receipt["stream"], receipt["stream_sequence"]))
            try:
                key.verify(b64decode(receipt["signature"]), b"nats_sinks.receipt.v1\n" + message[:-104] + b"}")
            except InvalidSignature:
                self._findings.add("altered", f"the receipt of {delivery} has a wrong signature")
            record, said = records.get(delivery), (receipt["status"], receipt["payload_sha256"])
            if not record or said != (record.status, sha256(record.wire()[2]).hexdigest()):
                self._findings.add("altered", f"the receipt of {delivery} fits no record")
        for delivery in records.keys() - sent:
            self._findings.add("not_followed", f"{delivery} has no receipt")
        self._findings.counts["receipts"] = len(sent)
