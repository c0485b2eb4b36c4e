"""Compares a store with what JetStream confirmed. It imports nothing of the product.

Records are streamed, so memory is about 20 bytes a message.
"""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from campaign.messages import MARK, Messages
from campaign.stored import decode_record

FAILURES = ("lost", "doubled", "altered", "misjudged", "unread")
_EXAMPLES = 5


@dataclass
class Evidence:
    seed: int
    stream: str
    sequences: array[int]
    """By number: the sequence that JetStream confirmed, or 0 for a message that was sent and not confirmed."""
    delivered: bytearray
    """By number: whether a server ever sent it towards a daemon."""
    acked: bytearray
    """By sequence: whether a daemon ever sent an ACK for it."""
    drained: bool
    """Whether the consumer had nothing more to give at the end."""
    kind: type[Messages] = Messages


class Records(Protocol):
    def lines(self) -> Iterable[bytes]: ...


@dataclass
class Findings:
    counts: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)

    def add(self, kind: str, example: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= _EXAMPLES:
            self.examples.append(f"{kind}: {example}")


def check(evidence: Evidence, store: Records) -> Findings:
    findings = Findings()
    stored = _compare(evidence, store.lines(), findings)
    for number, sequence in enumerate(evidence.sequences):
        if sequence and not stored[number]:
            kind, why = _blame(evidence, number, sequence)
            findings.add(kind, f"message {number}, sequence {sequence}, {why}")
    findings.counts["confirmed"] = len(evidence.sequences) - evidence.sequences.count(0)
    return findings


def _compare(evidence: Evidence, lines: Iterable[bytes], findings: Findings) -> array[int]:
    """Returns the sequence that each number is stored under, or 0."""
    messages, stored = evidence.kind(evidence.seed, evidence.stream), array("Q", [0]) * len(evidence.sequences)
    for line in lines:
        findings.counts["records"] += 1
        try:
            record = decode_record(line)
            wire = record.wire()
        except ValueError as error:
            findings.add("altered", f"a record cannot be read: {error}")
            continue
        _, headers, body = wire
        mark, sequence = MARK.search(body) or MARK.search(headers), record.stream_sequence
        if not mark or (number := int(mark[1])) >= len(stored):
            findings.add("altered", f"sequence {sequence} is nothing that was published")
            continue
        if stored[number]:
            findings.add("doubled", f"message {number}, as sequences {stored[number]} and {sequence}")
        elif evidence.sequences[number] not in (0, sequence):
            findings.add("altered", f"message {number} was confirmed as {evidence.sequences[number]}, not {sequence}")
        stored[number] = sequence
        if wire != messages.make(number) or record.stream != evidence.stream:
            findings.add("altered", f"message {number}, sequence {sequence}, has other bytes")
        if record.status != ("quarantined" if messages.is_malformed(number) else "stored"):
            findings.add("misjudged", f"message {number}, sequence {sequence}, is {record.status}")
    return stored


def _blame(evidence: Evidence, number: int, sequence: int) -> tuple[str, str]:
    """A missing message is the cluster's only if no daemon was sent it or ACKed it, and none ever will be."""
    if is_set(evidence.acked, sequence):
        return "lost", "was ACKed"
    if not evidence.drained:
        return "unread", "was still waiting when the run gave up"
    if is_set(evidence.delivered, number):
        return "lost", "was delivered, and never ACKed"
    return "lost_by_cluster", "was never delivered or ACKed"


def is_set(flags: bytearray, at: int) -> bool:
    return at < len(flags) and bool(flags[at])
